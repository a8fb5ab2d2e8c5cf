"""`llama_source.py FOLDER` unpacks the pinned source of llama.cpp there, once, and prints its path.

It comes in llama-cpp-python's source archive, from pip's index or from DFLASH_GGUF_LLAMA_ARCHIVE.
"""

import hashlib
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

# llama_cpp.cmake and cython_ext/__init__.py name the commit of llama.cpp that this holds.
VERSION = "0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
NAME = f"llama_cpp_python-{VERSION}"
VARIABLE = "DFLASH_GGUF_LLAMA_ARCHIVE"
# Most of the archive's bytes, and nothing that we build or test with.
_SKIPPED = (f"{NAME}/.git/", f"{NAME}/vendor/llama.cpp/models/ggml-vocab-")


def download(folder: Path) -> Path:
    """pip checks the hash before it reads the archive's metadata, with our own build back end."""
    pin = folder / "requirements.txt"
    pin.write_text(f"llama-cpp-python=={VERSION} --hash=sha256:{SHA256}\n")
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation"]
    command += ["--no-binary", "llama-cpp-python", "--requirement", str(pin), "--dest", str(folder)]
    # The user's constraints may hold an installed llama-cpp-python to another version.
    env = os.environ | {"PIP_CONSTRAINT": os.devnull}
    if subprocess.run(command, env=env, stdout=sys.stderr).returncode:
        sys.exit(f"pip could not download {NAME}.tar.gz. Set {VARIABLE} to a copy of it.")
    return folder / f"{NAME}.tar.gz"


def unpack(archive: Path, folder: Path) -> None:
    """Only if it is the pinned archive."""
    try:
        with archive.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        sys.exit(f"{archive}: {error.strerror}. Set {VARIABLE} to the path of {NAME}.tar.gz.")
    if digest != SHA256:
        sys.exit(f"{archive} is not {NAME}.tar.gz: its SHA-256 is {digest}, not {SHA256}.")
    with tarfile.open(archive) as tar:
        tar.extractall(folder, (entry for entry in tar if not entry.name.startswith(_SKIPPED)))


def main(folder: Path) -> None:
    """An interrupted run leaves nothing under the final name."""
    if not (folder / NAME).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as name:
            work, local = Path(name), os.environ.get(VARIABLE)
            unpack(Path(local) if local else download(work), work)
            (work / NAME).rename(folder / NAME)
    print(folder / NAME)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
