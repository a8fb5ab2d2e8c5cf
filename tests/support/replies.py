"""Rendering a conversation and reading a reply, with no model or with a steered one."""

import json
import random
import re

import dflash_gguf as dg
from dflash_gguf.runtime.options import Request, SamplingParams
from dflash_gguf.runtime.output import OutputBuilder
from dflash_gguf.runtime.sequence import Sequence
from dflash_gguf.runtime.text.chat import apply_template
from dflash_gguf.runtime.text.chat_template import ChatTemplate
from dflash_gguf.runtime.text.job import prepare
from dflash_gguf.runtime.text.reply import ReplyReader
from dflash_gguf.runtime.text.tools import read_tools

from .engines import scheduler_of
from .reciters import BOS, EOS, source_of

QUESTION = [{"role": "user", "content": "Is it warm?"}]


def template_of(name):
    return ChatTemplate(source_of(name), name, BOS, EOS)


def rendered(template, messages=QUESTION, tools=None, **options):
    return apply_template(
        template, SamplingParams(**options), messages, read_tools(tools, None, True)
    )


def calling(*arguments, **more):
    """A question, a call for each of `arguments`, and their results."""
    calls = [dg.ToolCall(f"id{i}", "get_weather", a).to_dict() for i, a in enumerate(arguments)]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": f"sun{c['id']}"} for c in calls]
    turn = {"role": "assistant", "content": None, "tool_calls": calls, **more}
    return [*QUESTION, turn, *results]


def read(format, pieces):
    """The reasoning, the content and the calls."""
    reader = ReplyReader(format)
    for piece in pieces:
        reader.feed(piece)
    reader.finish()
    parts = reader.take()
    calls = [(call.name, call.arguments) for call in parts.tool_calls]
    json.dumps(calls, allow_nan=False)
    return parts.reasoning, parts.content, calls


def read_however_cut(format, text):
    """The parts of `text`, which must be the same whole, by characters, and in random pieces."""
    rng = random.Random(0)
    cuts = sorted(rng.sample(range(len(text)), len(text) // 5))
    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    whole = read(format, [text])
    assert read(format, pieces) == whole
    assert read(format, re.findall(".", text, re.S)) == whole
    return whole


def steered(engine, reply, messages=QUESTION, **options):
    """The result if the model said `reply` in its usual tokens. The guide must allow each."""
    target = scheduler_of(engine).target
    job = prepare(target, Request(messages, **options))
    sequence = Sequence(target.weights, job, 1, target.size, 1)
    for token in [*target.weights.tokenize(reply.encode(), midway=True), target.weights.eos]:
        mask = sequence.guide.mask() if sequence.guide else None
        said = b"".join(target.weights.piece(t, True) for t in sequence.tokens[len(job.prompt) :])
        if target.weights.ends_text(token):
            token = target.weights.eos
        assert mask is None or mask[token // 8] >> token % 8 & 1, f"masked after {said} in {reply}"
        sequence.tokens.append(token)
        if token == target.weights.eos:
            break
    sequence.commit()
    output = OutputBuilder(sequence, job.format)
    output.add(sequence.updates.pop(), target.weights)
    return output.close().result
