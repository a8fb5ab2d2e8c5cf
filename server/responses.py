"""`/v1/responses`, without stored state."""

from functools import cached_property

from ..runtime.text.messages import text_of
from .blocks import Block, Blocks
from .errors import ApiError, ListOf
from .exchange import Ask, event
from .fields import Body, Fields, Json, ResponseFormat

# For each kind of block, how the names of its events start.
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class Item(Fields):
    type: str = "message"
    role: str = "user"
    content: str | ListOf[Json] = ""
    summary: ListOf[Json] = []
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str | Json = ""
    output: str | ListOf[Json] | Json = ""


class Namespace(Fields):
    """A group of functions, in which Codex sends those of each MCP server."""

    name: str
    description: str = ""
    tools: ListOf[Json] = []


class Reasoning(Fields):
    effort: str | None = None


class Text(Fields):
    format: ResponseFormat = ResponseFormat()


class ResponsesBody(Body):
    input: ListOf[Item] | str
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: ListOf[Json] = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    previous_response_id: str = ""
    conversation: str | Json = ""


class Responses(Blocks[ResponsesBody]):
    """Tools and items that only OpenAI's own servers could run are left out."""

    body_type = ResponsesBody
    id_prefix = "resp_"
    _sent = 0

    def ask(self) -> Ask:
        body = self.body
        items = [Item(content=body.input)] if isinstance(body.input, str) else body.input
        refers = any(item.type == "item_reference" for item in items)
        if body.previous_response_id or body.conversation or refers:
            raise ApiError(
                400, "input: no response is stored to refer to. Send all of it.", "input"
            )
        if body.instructions:
            items = [Item(role="system", content=body.instructions), *items]
        options = {
            "max_tokens": body.max_output_tokens,
            "tools": self._functions() or None,
            "tool_choice": body.tool_choice,
            "json_schema": body.text.format.to_schema(),
            "parallel_tool_calls": body.parallel_tool_calls,
            "reasoning_effort": body.reasoning.effort,
        }
        return self._ask([_messages(items)], options)

    def whole(self) -> Json:
        result = self.results[0]
        prompt, answer = result.stats.prompt_tokens, len(result.tokens)
        cached = result.stats.cached_tokens
        reasoning = self.generations[0].output.reasoning_tokens
        complete = result.finish_reason == "stop"
        return self._response("completed" if complete else "incomplete") | {
            "output": [self._item(block, _final_status(block)) for block in self.blocks],
            "incomplete_details": None if complete else {"reason": "max_output_tokens"},
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {
                    "cached_tokens": cached,
                    "cache_write_tokens": prompt - cached,
                },
                "output_tokens": answer,
                "output_tokens_details": {"reasoning_tokens": reasoning},
                "total_tokens": prompt + answer,
            },
        }

    def opening(self) -> str:
        created = self._event("response.created", response=self._response("in_progress"))
        return created + self.keep_alive()

    def keep_alive(self) -> str:
        return self._event("response.in_progress", response=self._response("in_progress"))

    def closing(self) -> str:
        response = self.whole()
        return self._event(f"response.{response['status']}", response=response)

    def failure(self, error: ApiError) -> str:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        details = {"error": {"code": code, "message": error.message}}
        return self._event("response.failed", response=self._response("failed") | details)

    def _start(self, block: Block) -> str:
        item = self._item(block, "in_progress")
        added = self._event("response.output_item.added", output_index=block.index, item=item)
        return added + self._part_event("added", block)

    def _delta(self, block: Block, text: str) -> str:
        return self._event(f"{_EVENTS[block.kind]}.delta", **_place(block), delta=text, logprobs=[])

    def _stop(self, block: Block) -> str:
        item = self._item(block, _final_status(block))
        done: Json = {"text": block.text, "logprobs": []}
        if block.call:
            done = {"name": item["name"], "arguments": block.text}
        return (
            self._event(f"{_EVENTS[block.kind]}.done", **_place(block), **done)
            + self._part_event("done", block)
            + self._event("response.output_item.done", output_index=block.index, item=item)
        )

    def _part_event(self, stage: str, block: Block) -> str:
        if block.call:
            return ""
        return self._event(f"response.content_part.{stage}", **_place(block), part=_part(block))

    def _event(self, kind: str, **fields: object) -> str:
        self._sent += 1
        return event({"type": kind, "sequence_number": self._sent - 1, **fields}, kind)

    def _functions(self) -> list[Json]:
        """The model knows one from a namespace by both names, and is told what that is for."""
        functions = _of_type("function", self.body.tools)
        for name, (group, tool) in self._namespaced.items():
            # Once, since a long one times many functions would fill memory.
            opening = group.description if tool is group.tools[0] else ""
            description = f"{opening} {tool.get('description') or ''}".strip()
            functions.append(tool | {"name": name, "description": description})
        return functions

    @cached_property
    def _namespaced(self) -> dict[str, tuple[Namespace, Json]]:
        groups = map(Namespace.model_validate, _of_type("namespace", self.body.tools))
        return {
            _full_name(group.name, tool.get("name")): (group, tool)
            for group in groups
            for tool in _of_type("function", group.tools)
        }

    def _item(self, block: Block, status: str) -> Json:
        item = _item(block, status)
        if block.call and block.call.name in self._namespaced:
            group, tool = self._namespaced[block.call.name]
            item |= {"namespace": group.name, "name": tool.get("name")}
        return item

    def _response(self, status: str) -> Json:
        body = self.body
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.name,
            "status": status,
            "error": None,
            "output": [],
            "tools": _of_type("function", body.tools) + _of_type("namespace", body.tools),
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
        }


def _of_type(kind: str, tools: list[Json]) -> list[Json]:
    return [tool for tool in tools if tool.get("type") == kind]


def _full_name(namespace: str, name: object) -> str:
    return f"{namespace}__{name}" if namespace else str(name)


def _messages(items: list[Item]) -> list[Json]:
    """The reasoning, text and calls of one turn become one message."""
    messages: list[Json] = []
    for item in items:
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": item.content})
        elif item.type in ("message", "reasoning", "function_call"):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "tool_calls": []})
            _add_to_turn(messages[-1], item)
    return messages


def _add_to_turn(message: Json, item: Item) -> None:
    if item.type == "function_call":
        function = {"name": _full_name(item.namespace, item.name), "arguments": item.arguments}
        message["tool_calls"].append({"id": item.call_id, "function": function})
    elif item.type == "reasoning":
        earlier = message.get("reasoning", "")
        message["reasoning"] = earlier + text_of("input", item.content or item.summary)
    else:
        message["content"] += text_of("input", item.content)


def _final_status(block: Block) -> str:
    return "incomplete" if block.cut_off else "completed"


def _place(block: Block) -> Json:
    return {"item_id": block.id, "output_index": block.index, "content_index": 0}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _item(block: Block, status: str) -> Json:
    item: Json = {"id": block.id, "status": status}
    if call := block.call:
        function = {"call_id": call.id, "name": call.name, "arguments": block.text}
        return item | {"type": "function_call"} | function
    item["content"] = [_part(block)] if block.text else []
    if block.kind == "reasoning":
        return item | {"type": "reasoning", "summary": []}
    return item | {"type": "message", "role": "assistant"}
