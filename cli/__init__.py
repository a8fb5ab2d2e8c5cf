"""The `dflash-gguf` command."""
