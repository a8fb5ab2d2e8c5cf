"""From a request's messages to the text of its prompt."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ...formats.errors import DFlashError, warn
from ..checks import check_json
from ..options import THINKING, Messages, SamplingParams
from ..target.model import LanguageModel, LoadedModel
from .chat_template import ChatTemplate, Json
from .fitting import fitted
from .markers import NO_MARKERS, Markers, markers_of
from .messages import Message, checked_messages, text_of
from .reply_format import ReplyFormat, reply_format
from .tools import ToolUse
from .traits import traits_of, without_thinking

# What neither a template nor our quoting changes.
_PLAIN_WORDS = re.compile(r"\w[\w ,.?]{0,199}(?<! )")


@dataclass(frozen=True)
class ChatPrompt:
    """A `request` that `template` has `rendered`. `prefill` is the start of the answer."""

    template: ChatTemplate
    request: Json
    rendered: Json
    tools: ToolUse
    markers: Markers
    prefill: str
    messages: list[Message]

    @property
    def turns(self) -> tuple[str, ...]:
        """What is said to the model and by it in turn, and lastly how its answer begins."""
        turns: list[list[str]] = [[]]
        for message in self.messages:
            if (message["role"] == "assistant") == (len(turns) % 2 == 1):
                turns.append([])
            turns[-1].append(message["content"])
        if len(turns) % 2 == 0:
            turns.append([])
        return (*("\n\n".join(texts) for texts in turns), self.prefill)

    @property
    def text(self) -> str:
        """None of the caller's text in it is a marker."""
        prompt = str(self.rendered["prompt"])
        if self.prefill:
            prompt += self._lead + self.markers.quoted(self.prefill)
        return self.markers.with_needed_breaks(prompt)

    def texts_before_the_user(self) -> list[str]:
        """`text` up to the first words of the user's first message, and of the last, if found."""
        text, at, starts = self.text, 0, []
        for message in self.messages:
            content = message["content"].strip()
            words = _PLAIN_WORDS.search(content)
            if words and (found := text.find(words[0], at)) >= 0:
                at = found + len(content) - words.start()
                starts += [found] * (message["role"] == "user")
        return [text[:start] for start in starts[:1] + starts[-1:]]

    def reply_format(self) -> ReplyFormat:
        """That of what follows `text`."""
        format = self._format
        if self.prefill:
            return replace(format, prefill=self._lead + format.markers.masked(self.prefill))
        return format

    @cached_property
    def _format(self) -> ReplyFormat:
        return reply_format(self.template, self.request, self.rendered, self.tools, self.markers)

    @property
    def _lead(self) -> str:
        thinking = self._format.thinking
        return thinking.closing if thinking.opened else thinking.lead


def chat_prompt(
    target: LanguageModel, params: SamplingParams, messages: Messages, tools: ToolUse
) -> ChatPrompt:
    """Through the target's own template."""
    file = target.file
    source = (tools.offered and file.tool_template) or file.chat_template
    if not source:
        raise DFlashError(file.path, "it has no chat template", "Pass the prompt raw (--raw).")
    template = template_of(target, source)
    prompt = apply_template(template, params, messages, tools, markers_of(target))
    for name in params.template_options or ():
        if name not in source:
            warn(f"{file.path}: its chat template has no option {name}, so that has no effect")
    return prompt


def template_of(model: LoadedModel, source: str) -> ChatTemplate:
    """The template `source`, with the names of the model's first and last tokens."""
    weights = model.weights
    bos, eos = (
        weights.piece(token, special=True).decode(errors="replace") if token >= 0 else ""
        for token in (weights.bos, weights.eos)
    )
    return ChatTemplate(source, model.file.path, bos, eos)


def apply_template(
    template: ChatTemplate,
    params: SamplingParams,
    messages: Messages,
    tools: ToolUse,
    markers: Markers = NO_MARKERS,
) -> ChatPrompt:
    """The names of `markers` stay text wherever the caller's data has them."""
    prefill = ""
    if params.continue_final_message:
        messages, prefill = messages[:-1], _unfinished_answer(messages[-1])
    turns, options = checked_messages(messages), _checked_options(params.template_options)
    traits = traits_of(template)
    variables = traits.effort_variables(params.reasoning_effort) if params.reasoning_effort else {}
    variables |= markers.quoted(options)
    if THINKING in template.source and THINKING not in variables:
        if traits.thinks is None:
            template = without_thinking(template)
        else:
            variables[THINKING] = traits.thinks

    def apply(spell_out: bool) -> ChatPrompt:
        request = fitted(turns, tools.offered, traits, markers.quoted, spell_out)
        request["variables"] = variables
        rendered = template.render(request)
        return ChatPrompt(template, request, rendered, tools, markers, prefill, turns)

    try:
        return apply(spell_out=False)
    except DFlashError:
        if not tools.offered:
            raise
        # Some templates fail on any but the plainest schemas.
        return apply(spell_out=True)


def _unfinished_answer(last: object) -> str:
    if not isinstance(last, Mapping) or last.get("role") != "assistant" or last.get("tool_calls"):
        cause = "the last message is not text from the assistant"
        raise DFlashError("continue_final_message", cause, "End with the start of an answer.")
    return text_of("messages", last.get("content") or "")


def _checked_options(options: object) -> Json:
    subject, fix = "template options", 'Pass a dict such as {"enable_thinking": False}.'
    if options is None:
        return {}
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise DFlashError(subject, "expected a dict with string keys", fix)
    if "messages" in options:
        raise DFlashError(subject, "an option cannot be named messages", fix)
    check_json(subject, dict(options), fix)
    return dict(options)
