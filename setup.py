"""Maps the top-level folders under `dflash_gguf` and builds the Cython modules."""

import os
import shutil
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("cython_ext")
FOLDERS = ("formats", "cython_ext", "validate", "convert", "runtime", "server", "cli")
# Plain C that a module links in, by module name.
C_SOURCES = {"kernels": sorted(NATIVE.glob("csrc/**/*.c"))}
# libllama throws; only C++ can turn that into a Python exception.
CATCHES_EXCEPTIONS = {"context", "model", "sampler", "tokenizer"}
# The modules with loops to vectorise. The rest build in half the time without -O3.
HOT = {"kernels", "quantize", "ring"}
DEBUG = bool(os.environ.get("DFLASH_GGUF_DEBUG"))
RUNTIME = os.environ.get("DFLASH_GGUF_RUNTIME") != "0"


def package_dirs() -> dict[str, str]:
    """Import name to folder, for `api` and every package under the other folders."""
    found = (init.parent for name in FOLDERS for init in sorted(Path(name).rglob("__init__.py")))
    return {"dflash_gguf": "api"} | {
        ".".join(("dflash_gguf", *folder.parts)): folder.as_posix() for folder in found
    }


def extension(source: Path) -> Extension:
    """One Cython module, linked against the libraries that llama-cpp-python loads itself."""
    origin = "@loader_path" if sys.platform == "darwin" else "$ORIGIN"
    optimise = ["-O1", "-g1"] if DEBUG else ["-O3" if source.stem in HOT else "-O1", "-g0"]
    return Extension(
        f"dflash_gguf.cython_ext.{source.stem}",
        [path.as_posix() for path in (source, *C_SOURCES.get(source.stem, ()))],
        depends=[path.as_posix() for path in NATIVE.glob("csrc/**/*.h")],
        language="c++" if source.stem in CATCHES_EXCEPTIONS else "c",
        include_dirs=[str(NATIVE / "csrc")],
        libraries=["llama", "ggml", "ggml-base"],
        # A row must round alike in every kernel variant, so the compiler may not fuse at will.
        extra_compile_args=[*optimise, "-ffp-contract=off"],
        extra_link_args=[f"-Wl,-rpath,{origin}/../../llama_cpp/lib"],
    )


class BuildExt(build_ext):
    """Only this needs the `build` group, which pip installs after it has first run this file."""

    def build_extensions(self) -> None:
        from Cython.Build import cythonize

        # Cython finds `.pxd` files by import name, so they are staged under that name.
        stage = Path(self.build_temp, "pxd")
        package = stage / "dflash_gguf" / "cython_ext"
        package.mkdir(parents=True, exist_ok=True)
        for folder in (package, package.parent):
            (folder / "__init__.py").touch()
        for declarations in NATIVE.glob("*.pxd"):
            shutil.copy2(declarations, package)
        translated = cythonize(
            self.extensions,
            build_dir=self.build_temp,
            include_path=[str(stage)],
            compiler_directives={"language_level": 3, "boundscheck": DEBUG, "cdivision": True},
        )
        llama = distribution("llama-cpp-python")
        for module, done in zip(self.extensions, translated, strict=True):
            module.sources = done.sources
            module.include_dirs.append(str(llama.locate_file("include")))
            module.library_dirs.append(str(llama.locate_file("llama_cpp/lib")))
        self.parallel = os.cpu_count()
        super().build_extensions()


if __name__ == "__main__":
    if RUNTIME and sys.platform == "win32":
        sys.exit(
            "The runtime does not build on Windows. Use WSL, or set DFLASH_GGUF_RUNTIME=0 "
            "to install convert, validate and inspect alone."
        )
    groups = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["dependency-groups"]
    # The kernels take longest, so they start first.
    modules = sorted(NATIVE.glob("*.pyx"), key=lambda path: (path.stem not in C_SOURCES, path))
    setup(
        install_requires=groups["light"] + (groups["runtime"] if RUNTIME else []),
        setup_requires=groups["build"] if RUNTIME else [],
        packages=list(package_dirs()),
        package_dir=package_dirs(),
        package_data={"": ["py.typed", "*.pyi", "data/*", "data/*/*"]},
        include_package_data=False,
        ext_modules=[extension(source) for source in modules if RUNTIME],
        cmdclass={"build_ext": BuildExt},
    )
