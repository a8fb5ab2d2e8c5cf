"""A Hugging Face `tokenizer.json` as GGUF metadata, for the schemes that libllama reproduces."""

import os
from pathlib import Path

from gguf import Keys, TokenType

from .config import Config
from .entries import Entry
from .errors import DFlashError, warn
from .header import DOWNLOAD_AGAIN
from .keys import BOOL, F32, I32, STRING, U32
from .text import read_json, read_text
from .tokenizer_keys import END_TOKENS

Metadata = dict[str, Entry]

MAX_TOKENIZER_BYTES = 64 << 20

_CLEAN_SPACES = "tokenizer.ggml.clean_spaces"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# libllama knows a pre-tokenizer only by name. Keyed by the splitting steps, in order.
_PRE_TOKENIZERS = {
    ("gpt-2",): "gpt-2",
    ("digits", "gpt-2"): "smollm",
    (_WORDS % r"\p{N}",): "qwen2",
    (_WORDS % r"\p{N}{1,3}",): "llama-bpe",
}
_SPECIAL_IDS = {
    "bos": Keys.Tokenizer.BOS_ID,
    "eos": Keys.Tokenizer.EOS_ID,
    "unk": Keys.Tokenizer.UNK_ID,
    "pad": Keys.Tokenizer.PAD_ID,
}
_END_KEYS = (Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
# libllama stops at these by their text, so they need no key.
_KNOWN_ENDS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
ELSEWHERE = "Use a published GGUF of it, or make one with llama.cpp's convert_hf_to_gguf.py."


def read_tokenizer(folder: Path, model_config: Config, vocab_size: int) -> Metadata:
    """Tokens, merges, special ids and chat template, padded to the model's `vocab_size`."""
    path = folder / "tokenizer.json"
    if not os.path.lexists(path):
        raise DFlashError(folder, f"it has no {path.name}", ELSEWHERE)
    file = Config(path, read_json(path, MAX_TOKENIZER_BYTES))
    path = folder / "tokenizer_config.json"
    settings = Config(path, read_json(path) if os.path.lexists(path) else {})
    model = file.section("model")
    if model.text("type", "BPE") != "BPE":
        raise file.error(f"{model.text('type')[:40]} tokenizers are not supported", ELSEWHERE)
    tokens, kinds = _vocabulary(file, vocab_size)
    ids = {token: index for index, token in enumerate(tokens)}
    merges = _merges(model, ids)
    if model.flag("byte_fallback", False):
        metadata = _sentencepiece(file, tokens, kinds, merges)
    else:
        metadata = {
            Keys.Tokenizer.MODEL: Entry.of(STRING, "gpt2"),
            Keys.Tokenizer.PRE: Entry.of(STRING, _pre_tokenizer(file)),
            Keys.Tokenizer.MERGES: Entry.of(STRING, [" ".join(pair) for pair in merges]),
        }
    metadata[Keys.Tokenizer.LIST] = Entry.of(STRING, tokens)
    metadata[Keys.Tokenizer.TOKEN_TYPE] = Entry.of(I32, [int(kind) for kind in kinds])
    metadata[_CLEAN_SPACES] = Entry(BOOL, settings.flag("clean_up_tokenization_spaces", False))
    metadata |= _special_tokens(file, settings, model_config, ids)
    metadata |= _end_tokens(folder, model_config, tokens, metadata.get(Keys.Tokenizer.EOS_ID))
    if template := _chat_template(folder, settings):
        metadata[Keys.Tokenizer.CHAT_TEMPLATE] = Entry.of(STRING, template)
    return metadata


def _steps(file: Config, stage: str, members: str) -> list[Config]:
    """A stage of the tokenizer's pipeline, which is one step or a sequence of them."""
    section = file.section(stage)
    if "type" not in section:
        return []
    return section.objects(members) if members in section else [section]


def _vocabulary(file: Config, size: int) -> tuple[list[str], list[TokenType]]:
    vocab = file.section("model").raw("vocab")
    if not isinstance(vocab, dict) or not vocab:
        raise file.error("it has no vocabulary", DOWNLOAD_AGAIN)
    entries = [(token, index, TokenType.NORMAL) for token, index in vocab.items()]
    for added in file.objects("added_tokens"):
        token = added.text("content")
        control = added.flag("special", False) or (token[:2], token[-2:]) == ("<|", "|>")
        kind = TokenType.CONTROL if control else TokenType.USER_DEFINED
        entries.append((token, added.integer("id", low=0), kind))
    tokens = [f"[PAD{index}]" for index in range(size)]
    kinds = [TokenType.UNUSED] * size
    for token, index, kind in entries:
        if not isinstance(index, int) or not 0 <= index < size:
            cause = f"token {token[:40]!r} lies outside the model's vocabulary of {size}"
            raise file.error(cause, "Check that the tokenizer belongs to this model.")
        tokens[index], kinds[index] = token, kind
    if len(set(tokens)) < size:
        raise file.error("it gives one token two ids", ELSEWHERE)
    return tokens, kinds


def _merges(model: Config, ids: dict[str, int]) -> list[list[str]]:
    listed = model.raw("merges")
    if not isinstance(listed, list) or not listed:
        raise model.error("it has no merges", ELSEWHERE)
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in listed]
    for pair in pairs:
        try:
            left, right = pair
            sound = left + right in ids and " " not in left + right
        except (TypeError, ValueError):
            sound = False
        if not sound:
            raise model.error(f"the merge {str(pair)[:80]} makes no token", ELSEWHERE)
    return pairs


def _pre_tokenizer(file: Config) -> str:
    splits: list[str] = []
    steps = _steps(file, "pre_tokenizer", "pretokenizers")
    for step in steps:
        kind = step.text("type")
        if kind == "Split" and step.text("behavior") == "Isolated":
            splits.append(step.section("pattern").text("Regex", kind))
        elif kind == "Digits" and step.flag("individual_digits", False):
            splits.append("digits")
        elif kind != "ByteLevel" or step.flag("add_prefix_space", True):
            splits.append(kind)
        elif step.flag("use_regex", True):
            splits.append("gpt-2")
    normal = all(step.text("type") == "NFC" for step in _steps(file, "normalizer", "normalizers"))
    if tuple(splits) not in _PRE_TOKENIZERS or steps[-1].text("type") != "ByteLevel" or not normal:
        raise file.error("its way of splitting text is not one that is converted here", ELSEWHERE)
    return _PRE_TOKENIZERS[tuple(splits)]


def _sentencepiece(
    file: Config, tokens: list[str], kinds: list[TokenType], merges: list[list[str]]
) -> Metadata:
    """libllama joins the best-scoring neighbours first, so a merge's rank becomes a score."""
    steps = _steps(file, "normalizer", "normalizers")
    steps += _steps(file, "pre_tokenizer", "pretokenizers")
    by_kind = {step.text("type"): step for step in steps}
    byte_tokens = {f"<0x{byte:02X}>" for byte in range(256)}
    if by_kind.keys() - {"Prepend", "Replace", "Metaspace"} or byte_tokens - set(tokens):
        raise file.error("its SentencePiece variant is not one that is converted here", ELSEWHERE)
    prefix = "Prepend" in by_kind
    if "Metaspace" in by_kind:
        prefix = by_kind["Metaspace"].text("prepend_scheme", "always") != "never"
    unknown = file.section("model").raw("unk_token")
    for index, token in enumerate(tokens):
        if token in byte_tokens or token == unknown:
            kinds[index] = TokenType.UNKNOWN if token == unknown else TokenType.BYTE
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    return {
        Keys.Tokenizer.MODEL: Entry.of(STRING, "llama"),
        Keys.Tokenizer.PRE: Entry.of(STRING, "default"),
        Keys.Tokenizer.SCORES: Entry.of(
            F32, [-float(ranks.get(token, len(merges))) for token in tokens]
        ),
        Keys.Tokenizer.ADD_PREFIX: Entry(BOOL, prefix),
    }


def _special_tokens(file: Config, settings: Config, model: Config, ids: dict[str, int]) -> Metadata:
    metadata: Metadata = {}
    for kind, key in _SPECIAL_IDS.items():
        named = settings.raw(f"{kind}_token")
        named = named.get("content") if isinstance(named, dict) else named
        index = ids.get(named) if isinstance(named, str) else model.raw(f"{kind}_token_id")
        index = index[0] if isinstance(index, list) and index else index
        if type(index) is int and 0 <= index < len(ids):
            metadata[key] = Entry(U32, index)
    # What surrounds a single text: True for a special token, False for the text itself.
    frame = [
        "SpecialToken" in part
        for step in _steps(file, "post_processor", "processors")
        for part in step.objects("single")
    ] or [False]
    metadata[Keys.Tokenizer.ADD_BOS] = Entry(BOOL, settings.flag("add_bos_token", frame[0]))
    if settings.flag("add_eos_token", frame[-1]):
        metadata[Keys.Tokenizer.ADD_EOS] = Entry(BOOL, True)
    return metadata


def _end_tokens(folder: Path, model: Config, tokens: list[str], eos: Entry | None) -> Metadata:
    """transformers stops at every id in the generation config. A GGUF has keys for three."""
    path = folder / "generation_config.json"
    config = model
    try:
        if os.path.lexists(path):
            config = Config(path, read_json(path)).over(model)
    except DFlashError as error:
        warn(f"{path}: {error.cause}, so its end tokens are left out")
    listed = config.raw("eos_token_id")
    ids = [
        index
        for index in (listed if isinstance(listed, list) else [listed])
        if type(index) is int and 0 <= index < len(tokens) and tokens[index] not in _KNOWN_ENDS
    ]
    others = [index for index in dict.fromkeys(ids) if Entry(U32, index) != eos]
    metadata = {key: Entry(U32, index) for key, index in zip(_END_KEYS, others, strict=False)}
    if rest := others[len(_END_KEYS) :]:
        metadata[END_TOKENS] = Entry.of(U32, rest)
        warn(f"{config.path}: of its eos_token_id, only dflash-gguf will stop at {rest[:20]}")
    return metadata


def _chat_template(folder: Path, settings: Config) -> str:
    if os.path.lexists(path := folder / "chat_template.jinja"):
        return read_text(path)
    if not isinstance(settings.raw("chat_template"), list):
        return settings.text("chat_template", "")
    named = {item.text("name"): item.text("template") for item in settings.objects("chat_template")}
    return named.get("default", "")
