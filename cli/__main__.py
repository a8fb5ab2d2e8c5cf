"""`python -m dflash_gguf.cli`."""

from .main import main

main(prog_name="dflash-gguf")
