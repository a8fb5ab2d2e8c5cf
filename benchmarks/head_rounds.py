"""Train a tiny Qwen3.5 with its MTP head, and hold our round lengths against llama-server's.

It needs what `make test` installs.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import peers
from interleave import print_table
from rounds import HEADER, compare

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.toy_head import toy_text, train_toy
from support.upstream_converter import convert_all

FLAGS = "--spec-type draft-mtp --spec-draft-n-max {guesses} --spec-draft-p-min 0"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", help="the command of llama.cpp's llama-server")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--prompts", type=int, default=12)
    args = parser.parse_args()
    peer = peers.Peer("llama.cpp", args.llama_server, FLAGS)
    prompts = [toy_text(seed, 3)[: 20 + 3 * seed] for seed in range(1, args.prompts + 1)]
    with tempfile.TemporaryDirectory() as folder:
        [job] = train_toy(args.steps).write(Path(folder))
        convert_all(job)
        print_table(HEADER, [compare(job[1], job[1], peer, width, prompts) for width in (2, 4, 6)])


if __name__ == "__main__":
    main()
