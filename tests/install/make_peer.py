"""`make_peer.py BINDINGS` lets the tests import llama-cpp-python without compiling llama.cpp again.

BINDINGS is a copy of its package. It gets a copy of our libraries under llama.cpp's own sonames,
and goes on the path after site-packages, so an installed llama-cpp-python comes first.
"""

import re
import sys
import sysconfig
from pathlib import Path

from dflash_gguf.cython_ext import LIBLLAMA


def with_usual_names(data):
    """Padded, so that nothing moves in a library."""
    return re.sub(rb"libdflash-([\w-]+\.so)", lambda name: b"lib%s.1\0\0\0\0\0" % name[1], data)


bindings = Path(sys.argv[1]).absolute()
folder = bindings / "lib"
folder.mkdir()
for ours in LIBLLAMA.parent.glob("libdflash-*"):
    name = with_usual_names(ours.name.encode()).rstrip(b"\0").decode()
    (folder / name).write_bytes(with_usual_names(ours.read_bytes()))
    (folder / ours.name.replace("dflash-", "")).symlink_to(name)
Path(sysconfig.get_path("purelib"), "peer.pth").write_text(f"{bindings.parent}\n")
