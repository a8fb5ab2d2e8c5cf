"""The Lark grammars of a reply: all of a constrained one, or only its calls once they begin."""

from ..options import SamplingParams, as_schema
from .call_grammar import CallGrammar
from .lark import Lark, regex
from .reply_format import ReplyFormat
from .schemas import unwrapped


def calls_grammar(format: ReplyFormat) -> str:
    """From where the calls begin. It leaves a model as much of its own way as it can."""
    assert format.calls
    lark = Lark(format.markers, indent=16)
    calls = CallGrammar(lark, format, any_order=True)
    return lark.grammar(calls.one_of(format.calls.alternatives))


def reply_grammar(params: SamplingParams, format: ReplyFormat, whole: bool) -> tuple[str, str]:
    """For `json_schema`, `regex` or a required tool. Also the end of the prompt that it starts in.

    With `whole`, the way to a call is the parser's own. Else calls stand where an answer would.
    """
    lark, calls, prefix = Lark(format.markers), format.calls, ""
    answers, replies = [], []
    if not format.tools.required:
        if params.json_schema is not None:
            # With fixed spacing more tokens are forced.
            answers.append(lark.json(unwrapped(as_schema(params.json_schema)), lenient=False))
        else:
            answers.append(lark.rule(regex(params.regex or "")))
    if calls:
        grammar = CallGrammar(lark, format)
        if whole and not calls.by_convention:
            prefix = calls.required.prefix
            replies.append(grammar.one_of([[calls.required.root]]))
        else:
            answers.append(grammar.one_of(calls.alternatives))
    if answers:
        start = f"{lark.text(prefix)} {_before_answer(lark, format)}"
        replies.append(f"{start} ({' | '.join(answers)})")
    return lark.grammar(" | ".join(replies)), prefix


def _before_answer(lark: Lark, format: ReplyFormat) -> str:
    thinking = format.thinking
    if thinking.opening is None:
        return lark.text(thinking.lead)
    reasoning = f"{lark.until(format.reasoning_ends)} {lark.text(thinking.closing.lstrip())}"
    if thinking.opened:
        return reasoning
    reasoned = f"{lark.text(thinking.opening.rstrip())} {reasoning}"
    return f"({reasoned} | {lark.text(thinking.lead)})" if thinking.lead else f"({reasoned})?"
