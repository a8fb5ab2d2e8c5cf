"""What reading and guiding a long reply costs, as a share of the time to decode it.

The reply is a text file, given token by token. Decoding is timed on a short answer, where it is
fastest, so the shares are upper bounds.
"""

import argparse
import json
import time
from pathlib import Path

from dflash_gguf.runtime.engine_core import EngineCore
from dflash_gguf.runtime.options import EngineArgs, Request
from dflash_gguf.runtime.output import OutputBuilder
from dflash_gguf.runtime.sequence import Sequence
from dflash_gguf.runtime.text.job import prepare

TOOLS = [{"name": "write", "parameters": {"properties": {"text": {"type": "string"}}}}]
CALL = '<tool_call>\n{"name": "write", "arguments": {"text": '


def seconds_for(engine: EngineCore, reply: str, count: int) -> tuple[float, float]:
    """The time in the reply's reader, with its child process, and the time in its guide."""
    model = engine.target.weights
    job = prepare(engine.target, Request("Go on.", tools=TOOLS))
    sequence = Sequence(model, job, 1, 2 * count, 1)
    output, reading, guiding = OutputBuilder(sequence, job.format), 0.0, 0.0
    tokens = model.tokenize(reply.encode())[:count]
    assert len(tokens) == count and sequence.guide, "the text is too short"
    for token in tokens:
        started = time.perf_counter()
        sequence.guide.forced()
        sequence.guide.mask()
        guided = time.perf_counter()
        sequence.tokens.append(token)
        sequence.commit()
        output.add(sequence.updates.pop(), model)
        guiding, reading = guiding + guided - started, reading + time.perf_counter() - guided
    started = time.perf_counter()
    output.close()
    return reading + time.perf_counter() - started, guiding


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--chat-template-file", type=Path)
    parser.add_argument("--tokens", type=int, default=30_000)
    args = parser.parse_args()
    text = args.text.read_text()
    replies = {
        "content": text,
        "reasoning": "<think>" + text,
        "one call": CALL + json.dumps(text, ensure_ascii=False),
        "broken calls": "<tool_call>\n{oops}\n</tool_call>\n" * args.tokens,
    }
    with EngineCore(EngineArgs(args.target, chat_template_file=args.chat_template_file)) as engine:
        for name, reply in replies.items():
            plain = engine.generate(Request("Tell a story.", width=1, max_tokens=48, min_tokens=48))
            decoding = args.tokens / plain.stats.decode_tokens_per_second
            reading, guiding = seconds_for(engine, reply, args.tokens)
            print(
                f"{name:13} of {decoding:.0f} s, reading {reading:.2f} s ({reading / decoding:.2%})"
                f" and guiding {guiding:.2f} s ({guiding / decoding:.2%})"
            )


if __name__ == "__main__":
    main()
