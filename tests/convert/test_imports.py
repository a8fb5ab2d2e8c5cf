import subprocess
import sys


def test_of_the_native_modules_converting_loads_only_the_quantiser():
    program = "import sys, dflash_gguf.convert.encode; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    native = [name for name in modules if name.startswith("dflash_gguf.cython_ext.")]
    assert native == ["dflash_gguf.cython_ext.quantize"]
