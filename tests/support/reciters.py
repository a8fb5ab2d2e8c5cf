"""Every real chat template, the turns that it writes, and targets that recite such a turn."""

# ruff: noqa: RUF001

import re
import sys
from pathlib import Path

import numpy as np
from gguf import TokenType

from dflash_gguf.runtime.text.chat_template import ChatTemplate

from .targets import Model, Sizes
from .tokenizer import add_tokenizer, pieces

FOLDER = Path(sys.prefix, "share", "chat-templates")
# Those for speech and translation take no ordinary conversation.
ALL_TEMPLATES = sorted(
    path.stem for path in FOLDER.glob("*.jinja") if not re.search("tts|ASR|translate", path.stem)
)
BOS, EOS = "<|endoftext|>", "<|im_end|>"
# What real vocabularies have tokens for. The control tokens have no text.
_CONTROL = r"<[^<>\s]*[|｜][^<>\s]*>(?<!DSML｜invoke>)|\[/?[A-Z_]{4,}\]"
_ADDED = r"</?(?:think|tool_calls?|tool_response|arg_key|arg_value|TOOLCALL)>|｜DSML｜"
_MARKERS = re.compile(f"({_ADDED}|(?!</?｜DSML){_CONTROL})")
_TURN_ENDS = (
    *(EOS, "<|call|>", "<|return|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|tool_response>"),
    *("<turn|>", "<|end_of_text|>", "<|END_OF_TURN_TOKEN|>", "<|assistant_end|>", "<|role_end|>"),
    *("<｜end▁of▁sentence｜>", "<end_of_sentence>", "[e~[", "<|ifm|im_end|>", "<|end_of_msg|>"),
    *("<seed:eos>", "<SPECIAL_12>", "<sep>", "</assistant>", "<|content_model_end_sampling|>"),
    *(
        "<｜hy_eos:opensource｜>",
        "<|calls|>",
        "<|START_OF_TURN_TOKEN|>",
        "\n<|end|>",
        "<end_of_turn>",
    ),
)
_VOCAB = 448
# A reciter sees this many tokens, and tells this many kinds of token apart.
_REACH, _AXES = 6, 64


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


def written_turn(source, messages, turn, tools, **variables):
    """The prompt after `messages`, and what the template writes after that for `turn`."""
    template = ChatTemplate(source, "template", BOS, EOS)
    request = {"messages": messages, "tools": tools, "variables": variables}
    prompt = template.render(request)["prompt"]
    request |= {"messages": [*messages, turn], "answer_follows": False}
    texts = prompt, template.render(request)["prompt"]
    opening, reply = (text.rpartition(messages[-1]["content"])[2] for text in texts)
    if reply.startswith(opening):
        reply = reply.removeprefix(opening)
    else:
        # It leaves the reasoning out of earlier turns, or starts it in another way.
        reply = reply.removeprefix(opening.partition("<think")[0].partition("Here are my")[0])
        reply = re.sub(r"^<think>\s*" if "</think" not in opening else r".*</think.*?>", "", reply)
        reply = "</think>" * (opening.rstrip().endswith("<think>") > ("</think>" in reply)) + reply
    # Command R+ ends every conversation with a system turn.
    reply = reply.removeprefix("<|END_OF_TURN_TOKEN|><|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>")
    reply = min((reply.partition(end)[0] for end in _TURN_ENDS), key=len)
    return prompt, reply.rstrip().removesuffix("<|message_sep|>")


def as_tokens(text):
    """Each marker, and each text between two."""
    return [part for part in _MARKERS.split(text) if part]


def write_reciter(path, source, prompt, reply):
    """A target that says the tokens of `reply` after `prompt`, and ends. Tokens may repeat."""
    return _Reciter(source, prompt, [*reply, EOS]).write(path, _VOCAB, context=8192)


class _Reciter(Model):
    """Each head copies the token at one distance back, and the output maps those to the next."""

    def __init__(self, source, prompt, reply):
        hidden = _REACH * _AXES
        super().__init__("llama", Sizes(hidden, 1, 32, _REACH, _REACH, _AXES))
        self.source, self.prompt, self.reply = source, prompt, reply
        self.markers = dict.fromkeys(_MARKERS.findall(source + prompt + "".join(reply)))
        texts = dict.fromkeys([*reply, *self.markers])
        self.extra = [text for text in texts if text.encode() not in set(pieces(300))]

    def add_tokenizer(self, writer, vocab):
        kinds = {
            text: TokenType.USER_DEFINED if re.fullmatch(_ADDED, text) else TokenType.CONTROL
            for text in self.markers
        }
        add_tokenizer(writer, vocab, self.extra, self.source, kinds)

    def tensors(self, vocab, tied):
        texts = [*pieces(vocab - len(self.extra)), *map(str.encode, self.extra)]
        tensors = {name: 0 * value for name, value in super().tensors(vocab, tied).items()}
        # Axis 0 is constant, and axis 1 stands for all that the reply does not say.
        axis = {text: 2 + index for index, text in enumerate(dict.fromkeys(self.reply))}
        tensors["token_embd.weight"][:, :2] = 1
        for text, index in axis.items():
            tensors["token_embd.weight"][texts.index(text.encode()), [1, index]] = 0, 1
        tensors["blk.0.attn_norm.weight"][:] = np.sqrt(2 / self.hidden)
        angles = 10000.0 ** (-np.arange(0, _AXES, 2) / _AXES)
        for distance in range(1, _REACH):
            head = slice(distance * _AXES, (distance + 1) * _AXES)
            turned = np.stack([np.cos(angles * distance), np.sin(angles * distance)], 1)
            tensors["blk.0.attn_k.weight"][head, 0] = 12 * turned.ravel()
            tensors["blk.0.attn_q.weight"][head, 0] = np.tile([12, 0], _AXES // 2)
            tensors["blk.0.attn_v.weight"][head, :_AXES] = np.eye(_AXES)
            tensors["blk.0.attn_output.weight"][head, head] = np.eye(_AXES)
        parts = (part if part in self.markers else list(part) for part in as_tokens(self.prompt))
        before = [text for part in parts for text in ([part] if isinstance(part, str) else part)]
        text = [axis.get(token, 1) for token in [*before[-_REACH:], *self.reply]]
        seen = np.zeros((len(self.reply), self.hidden))
        for row, distance in np.ndindex(len(self.reply), _REACH):
            seen[row, distance * _AXES + text[row + _REACH - 1 - distance]] = 1
        wanted = np.zeros((len(self.reply), vocab))
        wanted[range(len(self.reply)), [texts.index(text.encode()) for text in self.reply]] = 9
        tensors["output.weight"] = np.linalg.lstsq(seen, wanted)[0].T.copy()
        tensors["output_norm.weight"][:] = np.sqrt(2 * _REACH / self.hidden)
        return tensors
