"""From a request to all that its generation needs. A bad request is refused here."""

from contextlib import suppress
from dataclasses import dataclass, replace

from ...cython_ext.sampler import Sampler
from ...formats.errors import DFlashError
from ..checks import checked_tokens, native_errors
from ..options import Request, SamplingParams
from ..target.model import LanguageModel
from .chat import ChatPrompt, chat_prompt
from .constraint import Constraint, compile_constraint
from .gbnf import refuse_left_recursion
from .grammars import calls_grammar, reply_grammar
from .guide import Rules
from .markers import BREAK, NO_MARKERS
from .prompts import chat_messages, plain_tokens, tokenize, tokens_within_context
from .reply_format import ReplyFormat
from .thinking import Thinking
from .tools import ToolUse, read_tools

# What a schema with values of the wrong types, or one nested very deeply, raises on the way.
_BAD_SCHEMA = (ValueError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Job:
    """A checked request. Any number of sequences can be made from it."""

    prompt: list[int]
    params: SamplingParams
    format: ReplyFormat
    rules: Rules | None
    # The same for all jobs of one client's request, which together get no more than their share.
    group: object = None


def prepare(target: LanguageModel, request: Request) -> Job:
    """It only reads the target, so any thread may call this at any time."""
    checked_tokens("logit_bias", list(request.logit_bias or ()), target.weights.vocab_size)
    tools = read_tools(request.tools, request.tool_choice, request.parallel_tool_calls)
    subject = _constrained_by(request, tools)
    if (messages := chat_messages(request)) is not None:
        chat = chat_prompt(target, request, messages, tools)
        prompt, format = tokens_within_context(target, chat.text), _format(chat, subject)
    elif tools.offered:
        raise DFlashError("tools", "a raw prompt cannot tell the model of them", "Pass messages.")
    elif request.continue_final_message:
        raise DFlashError("continue_final_message", "a raw prompt has none", "Pass messages.")
    else:
        prompt, format = plain_tokens(target, request.prompt), ReplyFormat()
    return Job(prompt, request, format, _rules(target, request, format, subject))


def full_prompt(target: LanguageModel, request: Request) -> tuple[str, list[int]]:
    """The prompt that the model would read, as text and as tokens, whether or not it fits."""
    if (messages := chat_messages(request)) is not None:
        tools = read_tools(request.tools, request.tool_choice, request.parallel_tool_calls)
        text = chat_prompt(target, request, messages, tools).text
        return text.replace(BREAK, ""), tokenize(target, text)
    if isinstance(request.prompt, str):
        return request.prompt, tokenize(target, request.prompt)
    tokens = checked_tokens("prompt", request.prompt, target.weights.vocab_size)
    if not tokens:
        raise DFlashError("prompt", "it is empty", "Give some text.")
    pieces = (target.weights.piece(token, special=True) for token in tokens)
    return b"".join(pieces).decode(errors="replace"), tokens


def _constrained_by(request: Request, tools: ToolUse) -> str | None:
    """The option that gives the answer its form."""
    names = ("grammar", "json_schema", "regex")
    given = [name for name in names if getattr(request, name) is not None]
    if tools.required:
        given = ["tools", *(name for name in given if name == "grammar")]
    if len(given) > 1:
        raise DFlashError(given[0], f"it cannot go with {given[1]}", "Leave one of them out.")
    return given[0] if given else None


def _format(chat: ChatPrompt, subject: str | None) -> ReplyFormat:
    format = chat.reply_format()
    if not subject:
        return format
    if format.prefill:
        cause = "it cannot go with a last message from the assistant"
        raise DFlashError(subject, cause, "Leave one of them out.")
    if subject == "grammar":
        # GBNF binds from the first token, so there is reasoning only if it spells some out.
        thinking = Thinking("<think>", "</think>", ("</think>",), assumed=True)
        calls = format.calls if format.calls and not format.thinking.opened else None
        return replace(format, parser=None, thinking=thinking, calls=calls, markers=NO_MARKERS)
    thinking = format.thinking
    if thinking.assumed and not thinking.opened and thinking.ends[0] not in chat.template.source:
        # A grammar does not invite reasoning that the template says nothing of.
        thinking = Thinking(lead=thinking.lead)
    return replace(format, thinking=thinking, constrained=True)


def _rules(
    target: LanguageModel, request: Request, format: ReplyFormat, subject: str | None
) -> Rules | None:
    budget = request.reasoning_budget if format.thinking.opening is not None else None
    if subject == "grammar":
        refuse_left_recursion(request.grammar or "")
        with native_errors("grammar", "parsing it", "Give GBNF with a rule named root."):
            Sampler(target.weights, request, 0, [], 0)
        return None
    if subject:
        return Rules(whole=_whole_constraint(target, request, format, subject), budget=budget)
    if format.calls:
        return Rules(calls=_calls_constraint(target, format), budget=budget)
    return None if budget is None else Rules(budget=budget)


def _whole_constraint(
    target: LanguageModel, request: Request, format: ReplyFormat, subject: str
) -> Constraint:
    def compiled(whole: bool) -> tuple[Constraint, str]:
        with native_errors(subject, "reading it", "Correct it.", *_BAD_SCHEMA):
            lark, prefix = reply_grammar(request, format, whole)
        return compile_constraint(target, subject, lark), prefix

    constraint, prefix = compiled(whole=True)
    # Where a parser lets free text overlap the end of the prompt, the lexer cannot follow it.
    return constraint.after(prefix, format.markers) or compiled(whole=False)[0]


def _calls_constraint(target: LanguageModel, format: ReplyFormat) -> Constraint | None:
    """The model may never call a tool, so a schema that cannot be enforced is no error."""
    for loose in (False, True):
        with suppress(DFlashError, *_BAD_SCHEMA):
            # A model that writes a good call keeps its own tokens.
            return compile_constraint(
                target, "tools", calls_grammar(format, loose), any_tokens=True
            )
    return None
