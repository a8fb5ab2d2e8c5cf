"""The tokenizer that a GGUF header carries."""

import re
import unicodedata
from dataclasses import dataclass
from itertools import groupby

from gguf import TokenType

from .entries import Array, Entry
from .header import Header
from .keys import I32, OWN, STRING, U32, KeyReader

MODEL = "tokenizer.ggml.model"
TOKENS = "tokenizer.ggml.tokens"
MERGES = "tokenizer.ggml.merges"
MASK = "tokenizer.ggml.mask_token_id"
NFC = "tokenizer.ggml.normalizer.nfc"
PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"
# libllama's BPE over whole lines, with a mark for each space and a token for each byte.
MARKED_SPACES = "sarvam-moe"
END_TOKENS = OWN + "end_token_ids"
CHAT_TEMPLATE = "tokenizer.chat_template"
# Left as they are: a stroke that would join the `>` that ends a token, a Kelvin sign that could
# complete one's name, and long runs of marks, which take Python quadratic time to order.
_NOT_NORMALISED = re.compile(r"((?<=[\w|]>)\u0338|\u212a|[^\w\x00-\x7f]{64})")
_RESERVED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNUSED)


@dataclass(frozen=True)
class Vocabulary:
    """What engines compare between a draft's tokenizer and its target's."""

    kind: str
    pre_tokenizer: str | None
    tokens: Array
    mask_token_id: int | None
    # The ids put before and after every prompt; None where nothing is added.
    added_bos: int | None
    added_eos: int | None
    nfc: bool

    def normalised(self, text: str) -> str:
        """`text` in NFC if the tokenizer asks for that, which libllama's BPE does not do itself."""
        if not self.nfc or text.isascii():
            return text
        pieces = _NOT_NORMALISED.split(text)
        pieces[::2] = [unicodedata.normalize("NFC", piece) for piece in pieces[::2]]
        return "".join(pieces)


def read_vocabulary(keys: KeyReader) -> Vocabulary | None:
    """None where the file has no token list."""
    tokens = keys.array(TOKENS, STRING)
    if not tokens:
        return None
    keys.require(MODEL)
    kind = keys.text(MODEL) or ""
    if kind == "gpt2":
        keys.require(MERGES)
    keys.array(MERGES, STRING)

    def added(name: str) -> int | None:
        token = keys.count(f"tokenizer.ggml.{name}_token_id", least=0)
        return token if keys.flag(f"tokenizer.ggml.add_{name}_token") else None

    pre = keys.text("tokenizer.ggml.pre")
    if pre == MARKED_SPACES and PREPEND_SCHEME in keys:
        # A SentencePiece vocabulary that we stored as a BPE still pairs with its usual form.
        kind = "llama"
    mask, nfc = keys.count(MASK, least=0), bool(keys.flag(NFC))
    return Vocabulary(kind, pre, tokens, mask, added("bos"), added("eos"), nfc)


def tokenizer_entries(header: Header) -> dict[str, Entry]:
    """The tokenizer and chat templates of `header`, to copy into another file."""
    return {key: entry for key, entry in header.entries.items() if key.startswith("tokenizer.")}


def reserved_runs(header: Header) -> list[list[int]]:
    """The control, added and padding tokens, in runs of neighbours of one type."""
    types = KeyReader(header, "").array("tokenizer.ggml.token_type", I32, U32) or ()
    runs = groupby(enumerate(types), key=lambda pair: pair[1])
    return [[token for token, _ in run] for kind, run in runs if kind in _RESERVED]
