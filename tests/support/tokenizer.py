"""The byte-level BPE tokenizer and ChatML template of the generated targets.

Ids 0 to 255 are the bytes themselves, the special tokens follow, and the rest are runs of letters.
"""

import itertools
import re
import string

from gguf import TokenType
from gguf.vocab import bytes_to_unicode

BOS, IM_START, EOS, MASK, THINK, END_THINK = range(256, 262)
SPECIALS = (b"<|endoftext|>", b"<|im_start|>", b"<|im_end|>", b"<|mask|>", b"<think>", b"</think>")
FIRST_MERGE = 256 + len(SPECIALS)
CONTROL = re.compile(r"<\|[^<>]+>|<[^<>]+\|>")

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}"
    "<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    "{% endif %}"
)


def pieces(vocab):
    """The bytes of each token, by id."""
    letters = string.ascii_lowercase
    runs = (
        "".join(run).encode()
        for length in itertools.count(1)
        for run in itertools.product(" " + letters, *[letters] * length)
    )
    singles = [bytes([byte]) for byte in range(256)]
    return [*singles, *SPECIALS, *itertools.islice(runs, vocab - FIRST_MERGE)]


def is_text(token):
    """Whether a token is printable ASCII that no template uses."""
    return 32 <= token < 127 or token >= FIRST_MERGE


def add_tokenizer(writer, vocab, extra=(), template=CHAT_TEMPLATE, kinds=None):
    """The last tokens are the texts in `extra`. Those like `<|this|>` are control tokens, unless
    `kinds` gives their type."""
    alphabet, usual = bytes_to_unicode(), vocab - len(extra)
    texts = [*pieces(usual), *map(str.encode, extra)]
    tokens = ["".join(alphabet[byte] for byte in text) for text in texts]
    types = [TokenType.NORMAL] * usual
    types += [TokenType.CONTROL if CONTROL.fullmatch(t) else TokenType.NORMAL for t in extra]
    for text, kind in (kinds or {}).items():
        if text in extra:
            types[usual + extra.index(text)], tokens[usual + extra.index(text)] = kind, text
    types[BOS:THINK] = [TokenType.CONTROL] * (THINK - BOS)
    types[THINK] = types[END_THINK] = TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([f"{token[:-1]} {token[-1]}" for token in tokens[FIRST_MERGE:usual]])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)
