"""Answers prompts in forks of one engine, each of which is killed or runs out of disk as it writes.

Usage: TARGET DRAFT FOLDER. Each line of input is a JSON list: a fate, a number and the prompts.
Each line of output is one too: the fork's exit code, and the answers that it finished.
"""

import json
import os
import resource
import signal
import sys
import warnings
from multiprocessing import Pipe

import dflash_gguf as dg
from dflash_gguf.runtime.core.prompt_cache import folder


def kill_after(allowed):
    """In the middle of whichever file holds that byte."""
    write = folder._write

    def write_or_die(path, *parts):
        nonlocal allowed
        data = b"".join(parts)
        write(path, data[:allowed])
        if (allowed := allowed - len(data)) <= 0:
            os.kill(os.getpid(), signal.SIGKILL)

    folder._write = write_or_die


def main():
    warnings.simplefilter("ignore")
    target, draft, path = sys.argv[1:]
    engine = dg.Engine(target, draft, threads=1, prompt_cache=path, prompt_cache_size=0.004)
    for line in sys.stdin:
        fate, number, prompts = json.loads(line)
        ours, theirs = Pipe()
        if not (child := os.fork()):
            if fate == "killed":
                kill_after(number)
            elif fate == "full":
                resource.setrlimit(resource.RLIMIT_FSIZE, (number, number))
            for prompt in prompts:
                theirs.send(engine.generate(prompt, max_tokens=12, ignore_eos=True).tokens)
            engine.close()
            os._exit(0)
        code, answers = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), []
        while ours.poll():
            answers.append(ours.recv())
        print(json.dumps([code, answers]), flush=True)


if __name__ == "__main__":
    main()
