"""Anthropic's `/v1/messages`."""

from typing import Literal

from ..runtime.options import THINKING
from ..runtime.results import Result
from ..runtime.text.messages import text_of
from .blocks import Block, Blocks
from .errors import ApiError, ListOf
from .exchange import Ask, event
from .fields import Body, Fields, Json, ResponseFormat, Stops

# Claude Code opens its system prompt with a line that changes with each request.
_BILLING_LINE = "x-anthropic-billing-header:"
# For each kind of block, the type of its deltas and their key.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Part(Fields):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: str | ListOf[Json] | Json = ""
    is_error: bool = False


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: ListOf[Part] | str


class Tool(Fields):
    name: str = ""
    description: str = ""
    input_schema: Json | None = None
    strict: bool = False


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def to_options(self) -> Json:
        """The library's options that it stands for."""
        named = {"auto": "auto", "none": "none", "any": "required", "tool": {"name": self.name}}
        single = self.disable_parallel_tool_use
        parallel = None if single is None else not single
        return {"tool_choice": named[self.type], "parallel_tool_calls": parallel}


class Thinking(Fields):
    type: str = ""
    budget_tokens: int | None = None


class OutputConfig(Fields):
    format: ResponseFormat = ResponseFormat()
    effort: str | None = None


class MessagesBody(Body):
    messages: ListOf[Message]
    system: ListOf[Part] | str = ""
    stop_sequences: Stops | None = None
    tools: ListOf[Tool] = []
    tool_choice: ToolChoice | None = None
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    # The beta's name for `output_config.format`.
    output_format: ResponseFormat | None = None


class Messages(Blocks[MessagesBody]):
    """Tools without a schema are left out: only Anthropic's own servers know them."""

    body_type = MessagesBody
    id_prefix = "msg_"

    def ask(self) -> Ask:
        body = self.body
        messages = [turn for message in body.messages for turn in _turns(message)]
        if system := "\n".join(filter(None, map(_instructions, _parts(body.system)))):
            messages.insert(0, {"role": "system", "content": system})
        last = messages[-1] if messages else {}
        unfinished = last.get("role") == "assistant" and not last["tool_calls"]
        tools = [
            tool.model_dump(exclude={"input_schema"}) | {"parameters": tool.input_schema}
            for tool in body.tools
            if tool.input_schema is not None
        ]
        options: Json = {
            "stop": body.stop_sequences,
            "tools": tools or None,
            "json_schema": (body.output_format or body.output_config.format).to_schema(),
            "continue_final_message": unfinished,
            "reasoning_effort": body.output_config.effort,
            "reasoning_budget": body.thinking.budget_tokens,
        }
        if body.tool_choice:
            options |= body.tool_choice.to_options()
        if body.thinking.type == "disabled":
            options["reasoning_effort"] = "none"
        ask = self._ask([messages], options)
        if body.thinking.type not in ("", "disabled"):
            ask.template_options = {THINKING: True} | ask.template_options
        return ask

    def whole(self) -> Json:
        content = [_content(block) for block in self.blocks]
        return self._message(content, _usage(self.results[0])) | self._why_it_stopped()

    def opening(self) -> str:
        # How much of the prompt was cached is known only later.
        usage = {"input_tokens": len(self.generations[0].prompt), "output_tokens": 0}
        return _event("message_start", message=self._message([], usage))

    def keep_alive(self) -> str:
        return _event("ping")

    def closing(self) -> str:
        delta = _event("message_delta", delta=self._why_it_stopped(), usage=_usage(self.results[0]))
        return delta + _event("message_stop")

    def failure(self, error: ApiError) -> str:
        return event(error.for_anthropic(), "error")

    def _start(self, block: Block) -> str:
        content = _content(block)
        if block.call:
            content["input"] = {}
        return _event("content_block_start", index=block.index, content_block=content)

    def _delta(self, block: Block, text: str) -> str:
        kind, key = _DELTAS[block.kind]
        return _event("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def _stop(self, block: Block) -> str:
        return _event("content_block_stop", index=block.index)

    def _message(self, content: list[Json], usage: Json) -> Json:
        names = {"id": self.id, "type": "message", "role": "assistant", "model": self.name}
        return names | {"content": content, "usage": usage, "stop_reason": None}

    def _why_it_stopped(self) -> Json:
        result, string = self.results[0], self.generations[0].output.stop_string
        if result.finish_reason == "context":
            reason = "model_context_window_exceeded"
        elif result.finish_reason != "stop":
            reason = "max_tokens"
        elif string:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if result.tool_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": string}


def _parts(content: list[Part] | str) -> list[Part]:
    return [Part(type="text", text=content)] if isinstance(content, str) else content


def _instructions(part: Part) -> str:
    """Without the line that would keep any of the prompt from being reused."""
    return part.text.partition("\n")[2] if part.text.startswith(_BILLING_LINE) else part.text


def _turns(message: Message) -> list[Json]:
    """In OpenAI's form, where each result of a tool is a message."""
    parts = _parts(message.content)
    if any(part.type in ("image", "document") for part in parts):
        raise ApiError(400, "messages: a part of its content is not text. Send only text.")
    results = [
        {"role": "tool", "tool_call_id": part.tool_use_id, "content": _result(part)}
        for part in parts
        if part.type == "tool_result"
    ]
    turn = {
        "role": message.role,
        "content": "\n".join(part.text for part in parts if part.type == "text"),
        "reasoning": "".join(part.thinking for part in parts) or None,
        "tool_calls": [
            {"id": part.id, "function": {"name": part.name, "arguments": part.input}}
            for part in parts
            if part.type == "tool_use"
        ],
    }
    return [*results, turn] if turn["content"] or not results else [*results]


def _result(part: Part) -> object:
    """Templates have no place for `is_error`, so the text says it."""
    if not part.is_error:
        return part.content
    return f"Error: {text_of('messages', part.content, from_tool=True)}"


def _content(block: Block) -> Json:
    if call := block.call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _usage(result: Result) -> Json:
    cached = result.stats.cached_tokens
    return {
        "input_tokens": result.stats.prompt_tokens - cached,
        "cache_read_input_tokens": cached,
        "output_tokens": len(result.tokens),
    }


def _event(kind: str, **fields: object) -> str:
    return event({"type": kind, **fields}, kind)
