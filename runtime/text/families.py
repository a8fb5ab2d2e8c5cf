"""How each family of models marks reasoning and tool calls. Its chat template gives it away."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from . import call_syntax
from .call_syntax import Reader

# gpt-oss writes a reply as messages: START assistant CHANNEL name MESSAGE text END.
START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
FINAL = f"{CHANNEL}final{MESSAGE}"


@dataclass(frozen=True)
class Family:
    """The defaults are for an unknown one, which is asked for calls in bare JSON."""

    # What its templates contain.
    signs: tuple[str, ...] = ()
    think: tuple[str, str] = ("<think>", "</think>")
    # What encloses a call. Without these, a call is the whole answer.
    call: tuple[str, str] = ("", "")
    read_calls: Reader = call_syntax.read_json
    # For templates that leave earlier calls out.
    write_call: Callable[[str, object], str] = call_syntax.write_json
    arguments_key: str = "arguments"
    parallel_calls: bool = False
    # Other text of special tokens that its replies are read by.
    others: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        """All that a reply's parser has to see."""
        return (*self.think, *self.call, *self.others)

    def in_json(self) -> "Family":
        """With the syntax of a constrained call, since a schema can only bind JSON."""
        if self.read_calls is call_syntax.read_json:
            return self
        return replace(self, call=("", ""), read_calls=call_syntax.read_json)


UNKNOWN = Family()
GPT_OSS = Family(
    signs=(CHANNEL, MESSAGE),
    think=(f"{CHANNEL}analysis{MESSAGE}", END),
    others=(START, "<|constrain|>"),
)
_GEMMA_4 = Family(
    signs=("<|tool_call>",),
    think=("<|channel>thought", "<channel|>"),
    call=("<|tool_call>", "<tool_call|>"),
    read_calls=call_syntax.read_gemma,
    parallel_calls=True,
    others=(call_syntax.GEMMA_QUOTE,),
)
_QWEN_3 = Family(
    signs=("<tool_call>", '"arguments"'), call=("<tool_call>", "</tool_call>"), parallel_calls=True
)
_QWEN_3_CODER = replace(
    _QWEN_3, signs=("<tool_call>", "<function="), read_calls=call_syntax.read_xml
)
_LFM_2 = Family(
    signs=("List of tools: ", "<|im_start|>"),
    call=("<|tool_call_start|>", "<|tool_call_end|>"),
    read_calls=call_syntax.read_python,
    write_call=call_syntax.write_python,
    parallel_calls=True,
)
_LLAMA_3 = Family(signs=("<|start_header_id|>", "ipython"), arguments_key="parameters")
_FAMILIES = (GPT_OSS, _GEMMA_4, _QWEN_3_CODER, _QWEN_3, _LFM_2, _LLAMA_3)


def family_of(template: str) -> Family:
    """The first family whose signs are all in a chat template."""
    return next((f for f in _FAMILIES if all(sign in template for sign in f.signs)), UNKNOWN)
