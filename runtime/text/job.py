"""From a request to all that its generation needs. A bad request is refused here."""

from dataclasses import dataclass, replace

from ...cython_ext.sampler import Sampler
from ...formats.errors import DFlashError
from ..checks import checked_tokens, native_errors
from ..options import Request, SamplingParams, ServerParams
from ..target.model import LanguageModel
from .constraint import Constraint, compile_constraint
from .families import FINAL, GPT_OSS, family_of
from .grammars import reply_grammar
from .prompts import chat_messages, plain_tokens, render, tokens_within_context
from .quoting import control_names, quoted
from .reply import ReplyFormat
from .tools import ToolUse, read_tools


@dataclass(frozen=True)
class Job:
    """A checked request. Any number of sequences can be made from it."""

    prompt: list[int]
    params: SamplingParams
    server_params: ServerParams
    format: ReplyFormat
    constraint: Constraint | None


def prepare(
    target: LanguageModel, request: Request, server_params: ServerParams | None = None
) -> Job:
    """It only reads the target, so any thread may call this at any time."""
    extra = server_params or ServerParams()
    checked_tokens("logit_bias", list(request.logit_bias or ()), target.weights.vocab_size)
    tools = read_tools(request.tools, request.tool_choice, extra.parallel_tool_calls)
    subject = _constrained_by(request, tools, extra)
    if (messages := chat_messages(request)) is not None:
        text = render(target, messages, request.template_options, tools.offered)
        format = _reply_format(target.file.chat_template or "", text, tools, subject)
        if extra.prefill:
            text, format = _prefilled(text, format, quoted(extra.prefill, control_names(target)))
        prompt = tokens_within_context(target, text)
    elif tools.offered:
        raise DFlashError("tools", "a raw prompt cannot tell the model of them", "Pass messages.")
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
    return Job(prompt, request, extra, format, constraint)


def _constrained_by(request: Request, tools: ToolUse, extra: ServerParams) -> str | None:
    """The option that gives the answer its form."""
    names = ("grammar", "json_schema", "regex")
    given = [name for name in names if getattr(request, name) is not None]
    if tools.required:
        given = ["tools", *(name for name in given if name == "grammar")]
    if extra.prefill and given:
        given.append("a last message from the assistant")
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
