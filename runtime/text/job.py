"""From a request to all that its generation needs. A bad request is refused here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...cython_ext.sampler import Sampler
from ...formats.errors import DFlashError
from ..checks import check_type, checked_tokens, native_errors
from ..options import THINKING, Messages, Request, SamplingParams
from ..target.model import LanguageModel
from .constraint import Constraint, compile_constraint
from .families import FINAL, GPT_OSS, family_of
from .grammars import reply_grammar
from .messages import text_of
from .prompts import chat_messages, plain_tokens, render, tokenize, tokens_within_context
from .quoting import BREAK, control_names, quoted
from .reply import ReplyFormat
from .tools import ToolUse, read_tools


@dataclass(frozen=True)
class Job:
    """A checked request. Any number of sequences can be made from it."""

    prompt: list[int]
    params: SamplingParams
    format: ReplyFormat
    constraint: Constraint | None
    # The same for all jobs of one client's request, which together get no more than their share.
    group: object = None


def prepare(target: LanguageModel, request: Request) -> Job:
    """It only reads the target, so any thread may call this at any time."""
    checked_tokens("logit_bias", list(request.logit_bias or ()), target.weights.vocab_size)
    tools = read_tools(request.tools, request.tool_choice, request.parallel_tool_calls)
    subject = _constrained_by(request, tools)
    if (messages := chat_messages(request)) is not None:
        text, format = _chat_prompt(target, request, messages, tools, subject)
        prompt = tokens_within_context(target, text)
    elif tools.offered:
        raise DFlashError("tools", "a raw prompt cannot tell the model of them", "Pass messages.")
    elif request.continue_final_message:
        raise DFlashError("continue_final_message", "a raw prompt has none", "Pass messages.")
    else:
        prompt, format = plain_tokens(target, request.prompt), ReplyFormat()
    constraint = None
    if subject == "grammar":
        with native_errors("grammar", "parsing it", "Give GBNF with a rule named root."):
            Sampler(target.weights, request, 0, [], 0)
    elif subject:
        with native_errors(subject, "reading it", "Correct it.", ValueError, RecursionError):
            lark = reply_grammar(target.weights, request, format)
        constraint = compile_constraint(target, subject, lark)
    return Job(prompt, request, format, constraint)


def full_prompt(target: LanguageModel, request: Request) -> tuple[str, list[int]]:
    """The prompt that the model would read, as text and as tokens, whether or not it fits."""
    if (messages := chat_messages(request)) is not None:
        tools = read_tools(request.tools, request.tool_choice, request.parallel_tool_calls)
        text, _ = _chat_prompt(target, request, messages, tools, _constrained_by(request, tools))
        return text.replace(BREAK, ""), tokenize(target, text)
    if isinstance(request.prompt, str):
        return request.prompt, tokenize(target, request.prompt)
    tokens = checked_tokens("prompt", request.prompt, target.weights.vocab_size)
    if not tokens:
        raise DFlashError("prompt", "it is empty", "Give some text.")
    pieces = (target.weights.piece(token, special=True) for token in tokens)
    return b"".join(pieces).decode(errors="replace"), tokens


def _chat_prompt(
    target: LanguageModel, request: Request, messages: Messages, tools: ToolUse, subject: str | None
) -> tuple[str, ReplyFormat]:
    prefill = ""
    if request.continue_final_message:
        messages, prefill = messages[:-1], _unfinished_answer(messages[-1])
    if prefill and subject:
        cause = "it cannot go with a last message from the assistant"
        raise DFlashError(subject, cause, "Leave one of them out.")
    text = render(target, messages, _template_variables(target, request), tools.offered)
    format = _reply_format(target.file.chat_template or "", text, tools, subject)
    if prefill:
        return _prefilled(text, format, quoted(prefill, control_names(target)))
    return text, format


def _unfinished_answer(last: object) -> str:
    if not isinstance(last, Mapping) or last.get("role") != "assistant" or last.get("tool_calls"):
        cause = "the last message is not text from the assistant"
        raise DFlashError("continue_final_message", cause, "End with the start of an answer.")
    return text_of("messages", last.get("content") or "")


def _template_variables(target: LanguageModel, request: Request) -> Mapping[str, object] | None:
    """The request's own, after those of its effort that the template knows."""
    if (effort := request.reasoning_effort) is None:
        return request.template_options
    own = {} if request.template_options is None else request.template_options
    check_type("template options", own, Mapping, 'a dict such as {"enable_thinking": False}')
    implied: dict[str, object] = {THINKING: effort != "none"}
    if effort in ("low", "medium", "high"):
        implied["reasoning_effort"] = effort
    mentions = target.file.template_mentions
    return {name: value for name, value in implied.items() if mentions(name)} | dict(own)


def _constrained_by(request: Request, tools: ToolUse) -> str | None:
    """The option that gives the answer its form."""
    names = ("grammar", "json_schema", "regex")
    given = [name for name in names if getattr(request, name) is not None]
    if tools.required:
        given = ["tools", *(name for name in given if name == "grammar")]
    if len(given) > 1:
        raise DFlashError(given[0], f"it cannot go with {given[1]}", "Leave one of them out.")
    return given[0] if given else None


def _reply_format(template: str, prompt: str, tools: ToolUse, subject: str | None) -> ReplyFormat:
    family, end = family_of(template), prompt.rstrip()
    opening, closing = family.think
    if subject == "grammar":
        # GBNF binds from the first token, so there is reasoning only if it spells some out.
        return ReplyFormat(family, tools, may_reason=family is not GPT_OSS)
    # A model may reason though its template says nothing of it. A grammar does not invite that.
    may_reason = not subject or family is GPT_OSS or closing in template
    blank_line = f"{closing}\n\n" in template.replace("\\n", "\n")
    return ReplyFormat(
        family.in_json() if subject else family,
        tools,
        may_reason=may_reason and not end.endswith(closing),
        in_reasoning=end.endswith(opening),
        gap="\n\n" if blank_line else "",
        constrained=bool(subject),
    )


def _prefilled(prompt: str, format: ReplyFormat, prefill: str) -> tuple[str, ReplyFormat]:
    """The prompt with the start of the answer, and the format of the rest."""
    if format.family is GPT_OSS:
        prompt += FINAL
    elif format.in_reasoning:
        prompt += format.family.think[1] + format.gap
    return prompt + prefill, replace(format, may_reason=False, in_reasoning=False)
