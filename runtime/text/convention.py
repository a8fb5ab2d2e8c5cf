"""Tool calls for a template that has no syntax for them: JSON inside `<tool_call>`."""

import json
from collections.abc import Sequence

from .chat_template import ChatTemplate, Json

# The chat layer derives the convention's parser from this.
TEMPLATE = ChatTemplate(
    """\
{%- for tool in tools %}{{ tool | tojson }}{% endfor %}
{%- for message in messages %}
  {{- "<|" + message.role + "|>" + (message.content or "") }}
  {%- for call in message.tool_calls %}
    {{- "\\n" if message.content or not loop.first }}
    {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson }}{{ "}\\n</tool_call>" }}
  {%- endfor %}
  {{- "<|end|>" }}
{%- endfor %}
{{- "<|assistant|>" if add_generation_prompt }}""",
    "tools",
)
HOW_TO_CALL = """To call a function, write its name and arguments like this:
<tool_call>
{"name": <function>, "arguments": <object>}
</tool_call>"""
# LFM2's first templates list tools and write no calls, though the chat layer reads its syntax.
_PYTHON_CALLS = "<|tool_call_start|>[{}]<|tool_call_end|>"


def tool_list(declarations: Sequence[Json]) -> str:
    """For a template that does not list them."""
    lines = (json.dumps(tool["function"], ensure_ascii=False) for tool in declarations)
    return "\n".join(["You can call these functions:", *lines])


def written_calls(calls: Sequence[Json], as_python: bool) -> str:
    """Earlier calls, for a template that would leave them out."""
    functions = [call["function"] for call in calls]
    if as_python:
        return _PYTHON_CALLS.format(", ".join(map(_python_call, functions)))
    texts = (json.dumps(function, ensure_ascii=False) for function in functions)
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts)


def written_result(text: str) -> str:
    """For a template that has no role for it."""
    return f"<tool_response>\n{text}\n</tool_response>"


def _python_call(function: Json) -> str:
    arguments = (f"{name}={value!r}" for name, value in function["arguments"].items())
    return f"{function['name']}({', '.join(arguments)})"
