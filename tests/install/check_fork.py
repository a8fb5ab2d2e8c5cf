"""`check_fork.py TARGET`: a forked child generates, though another libgomp was loaded before ours.

torch loads its own for the whole process, and ggml's threads then come from that one.
"""

import ctypes
import os
import signal
import sys

import dflash_gguf as dg

ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)
engine = dg.Engine(sys.argv[1], threads=2)
text = engine.generate("Hi", max_tokens=4).text
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(engine.generate("Hi", max_tokens=4).text != text)
assert os.waitpid(child, 0)[1] == 0
