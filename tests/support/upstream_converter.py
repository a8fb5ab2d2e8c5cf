"""llama.cpp's own converter. It knows only published tokenizers, so it is given the tests' one."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

CONVERTER = Path(sys.prefix, "share", "converter")


def convert_all(*jobs):
    """Each job is a checkpoint's folder, the GGUF to write, and further flags.

    They share one child process, which has the converter's own `gguf` package.
    """
    lines = [[folder, "--outtype", "f32", "--outfile", out, *flags] for folder, out, *flags in jobs]
    paths = [CONVERTER / "gguf-py", CONVERTER, Path(__file__).parent.parent]
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, json.dumps(lines, default=str)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr[-3000:]


def _convert(arguments):
    import convert_hf_to_gguf as converter

    from .tokenizer import add_tokenizer

    def with_our_tokenizer(*name, **options):
        class Model(model_class(*name, **options)):
            model_arch = model_class(*name, **options).model_arch

            def set_vocab(self):
                add_tokenizer(self.gguf_writer, self.hparams["vocab_size"])

        return Model

    model_class = converter.get_model_class
    with (
        mock.patch.object(converter, "get_model_class", with_our_tokenizer),
        mock.patch.object(sys, "argv", ["convert", *arguments]),
    ):
        converter.main()


if __name__ == "__main__":
    for line in json.loads(sys.argv[1]):
        _convert(line)
