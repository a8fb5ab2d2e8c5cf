"""From a request to all that its generation needs. A bad request is refused here."""

from dataclasses import dataclass, replace
from typing import Any

from ...formats.errors import DFlashError
from ...formats.prompts import TaskPrompt, naming_its_line, require_text
from ...formats.target.file import TargetFile
from ..checks import checked_tokens
from ..options import THINKING, Infill, Request, SamplingParams
from ..target.model import LanguageModel
from .chat import ChatPrompt, chat_prompt
from .guide import Rules
from .infill import infill_tokens
from .markers import BREAK, NO_MARKERS
from .prompts import chat_messages, plain_tokens, tokenize, tokens_within_context
from .reply_format import ReplyFormat
from .rules import rules_for
from .thinking import Thinking
from .tools import ToolUse, read_tools


@dataclass(frozen=True)
class Job:
    """A checked request. Any number of sequences can be made from it."""

    prompt: list[int]
    params: SamplingParams
    format: ReplyFormat
    rules: Rules | None
    # `ChatPrompt.turns`, for a draft with a chat template of its own. A raw prompt has none.
    turns: tuple[str, ...] = ()
    # For a recurrent target: about where the user's first and last messages start in `prompt`.
    user_messages: tuple[int, ...] = ()
    # The same for all jobs of one client's request, which together get no more than their share.
    group: object = None


def prepare(target: LanguageModel, request: Request) -> Job:
    """It only reads the target, so any thread may call this at any time."""
    checked_tokens("logit_bias", list(request.logit_bias or ()), target.weights.vocab_size)
    tools = read_tools(request.tools, request.tool_choice, request.parallel_tool_calls)
    subject = _constrained_by(request, tools)
    turns: tuple[str, ...] = ()
    starts: list[int] = []
    if (messages := chat_messages(request)) is not None:
        chat = chat_prompt(target, request, messages, tools)
        prompt, format = tokens_within_context(target, chat.text), _format(chat, subject)
        turns = chat.turns
        if target.recurrent:
            lengths = (len(tokenize(target, text)) for text in chat.texts_before_the_user())
            starts = [min(length, len(prompt)) for length in lengths]
    elif tools.offered:
        raise DFlashError("tools", "a raw prompt cannot tell the model of them", "Pass messages.")
    elif request.continue_final_message:
        raise DFlashError("continue_final_message", "a raw prompt has none", "Pass messages.")
    elif infill := _infill(request):
        prompt, format = infill_tokens(target, infill), ReplyFormat()
    else:
        prompt, format = plain_tokens(target, request.prompt), ReplyFormat()
    return Job(
        prompt, request, format, rules_for(target, request, format, subject), turns, tuple(starts)
    )


def require_thinking_switch(target: TargetFile, raw: bool) -> None:
    """Refuse `--thinking` and `--no-thinking` where a measurement would not depend on them."""
    if raw or not target.template_mentions(THINKING):
        cause = "no chat template with enable_thinking is in use"
        raise DFlashError("--thinking", cause, "Leave the flag out.")


def require_answerable(target: LanguageModel, prompt: TaskPrompt, options: dict[str, Any]) -> int:
    """Refuse a line of a file of prompts, by its number. Returns the length of its prompt."""
    if options.get("raw"):
        require_text(prompt)
    with naming_its_line(prompt):
        return len(prepare(target, Request(prompt.prompt, **options)).prompt)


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


def _infill(request: Request) -> Infill | None:
    if isinstance(request.prompt, Infill):
        return request.prompt
    if request.suffix is None:
        return None
    if not isinstance(request.prompt, str):
        raise DFlashError(
            "suffix", "it needs a prompt that is text", "Pass the text before the gap."
        )
    return Infill(request.prompt, request.suffix)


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
    if thinking.assumed and not thinking.opened and thinking.end not in chat.template.source:
        # A grammar does not invite reasoning that the template says nothing of.
        thinking = Thinking(lead=thinking.lead)
    return replace(format, thinking=thinking, constrained=True)
