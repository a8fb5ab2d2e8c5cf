"""How a `tokenizer.json` turns text into tokens, as the keys that make libllama do the same."""

from collections.abc import Collection, Mapping
from itertools import pairwise

from gguf import Keys

from ..errors import DFlashError
from ..gguf.entries import Entry
from ..gguf.keys import BOOL, F32, STRING
from ..gguf.tokenizer_keys import MARKED_SPACES, NFC, PREPEND_SCHEME
from .added_tokens import AddedToken, tokenizer_class
from .config import Config
from .other_checkpoints import ELSEWHERE

Merges = list[tuple[str, str]]

BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))

_SPACE = "\u2581"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN, _LLAMA3 = (_WORDS % r"\p{N}",), (_WORDS % r"\p{N}{1,3}",)
# libllama knows a pre-tokenizer only by name. Keyed by the splitting steps, in order.
_PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    ("gpt-2",): "gpt-2",
    ("digits", "gpt-2"): "smollm",
    _QWEN: "qwen2",
    _LLAMA3: "dbrx",
}
# Merging a token's text anew takes steps in the square of its length.
_MOST_MERGE_STEPS = 30_000_000


def steps_of(file: Config, stage: str, members: str) -> list[Config]:
    """A stage of the tokenizer's pipeline, which is one step or a sequence of them."""
    section = file.section(stage)
    if "type" not in section:
        return []
    return section.objects(members) if members in section else [section]


def is_sentencepiece(file: Config) -> bool:
    """Whether its tokens are text with marks for spaces, and not bytes."""
    kinds = [step.text("type") for step in steps_of(file, "pre_tokenizer", "pretokenizers")]
    return file.section("model").flag("byte_fallback", False) and "ByteLevel" not in kinds


def splitting_entries(
    file: Config, settings: Config, tokens: list[str], added: Mapping[int, AddedToken]
) -> dict[str, Entry]:
    """The kind of tokenizer with its merges. One that libllama would not reproduce is refused."""
    model = file.section("model")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.raw(key):
            raise file.error(f"its BPE has a {key}, which a GGUF cannot hold", ELSEWHERE)
    for key in ("split_special_tokens", "fast_tokenizer_files"):
        if settings.raw(key):
            raise settings.error(f"it sets {key}, which is not converted here", ELSEWHERE)
    for token in added.values():
        for key in ("lstrip", "rstrip", "single_word"):
            if token.entry.flag(key, False):
                raise _unheld(token, key)
    merges = _merges(model, set(tokens))
    read = _sentencepiece if is_sentencepiece(file) else _byte_level
    return read(file, settings, tokens, added.values(), merges)


def _unheld(token: AddedToken, key: str) -> DFlashError:
    cause = f"the token {token.text[:40]!r} has {key} set, which a GGUF cannot hold"
    fix = f"If the model does as well without, set {key} to false in each of its tokenizer's files."
    return token.entry.error(cause, fix)


def _merges(model: Config, tokens: Collection[str]) -> Merges:
    listed = model.raw("merges")
    if not isinstance(listed, list) or not listed:
        raise model.error("it has no merges", ELSEWHERE)
    pairs = []
    for merge in listed:
        try:
            left, right = merge.split(" ") if isinstance(merge, str) else merge
            sound = left + right in tokens and " " not in left + right
        except (TypeError, ValueError):
            sound = False
        if not sound:
            raise model.error(f"the merge {str(merge)[:80]} makes no token", ELSEWHERE)
        pairs.append((left, right))
    # Of a merge that is listed twice, transformers takes the last rank and libllama the first.
    return list(dict.fromkeys(reversed(pairs)))[::-1]


def _bpe(pre_tokenizer: str, merges: Merges) -> dict[str, Entry]:
    return {
        Keys.Tokenizer.MODEL: Entry.of(STRING, "gpt2"),
        Keys.Tokenizer.PRE: Entry.of(STRING, pre_tokenizer),
        Keys.Tokenizer.MERGES: Entry.of(STRING, [" ".join(pair) for pair in merges]),
    }


def _byte_level(
    file: Config, settings: Config, _: list[str], added: Collection[AddedToken], merges: Merges
) -> dict[str, Entry]:
    splits, named = _splits(file), tokenizer_class(settings)
    normalizers = {step.text("type") for step in steps_of(file, "normalizer", "normalizers")}
    whole_words = file.section("model").flag("ignore_merges", False)
    if named == "Qwen2Tokenizer":  # This class takes only the vocabulary from the file.
        splits, normalizers, whole_words = _QWEN, {"NFC"}, False
    if splits not in _PRE_TOKENIZERS or normalizers - {"NFC"}:
        raise file.error("its way of splitting text is not one that is converted here", ELSEWHERE)
    if named in ("Qwen2Tokenizer", "GPT2Tokenizer") and settings.flag("add_prefix_space", False):
        raise settings.error("it sets add_prefix_space, which is not converted here", ELSEWHERE)
    name = _PRE_TOKENIZERS[splits]
    if whole_words and splits == _LLAMA3:
        name = "llama-bpe"
    elif whole_words:
        _require_reachable(file, added, merges)
    return _bpe(name, merges) | ({NFC: Entry(BOOL, True)} if normalizers else {})


def _splits(file: Config) -> tuple[str, ...]:
    """A key of `_PRE_TOKENIZERS`, if the file splits text in one of those ways."""
    steps = steps_of(file, "pre_tokenizer", "pretokenizers")
    if not steps or steps[-1].text("type") != "ByteLevel":
        return ()
    splits = []
    for step in steps[:-1]:
        kind, behaviour = step.text("type"), step.raw("behavior")
        # The known patterns match all of a text, so removing the rest removes nothing.
        keeps_all = behaviour == "Isolated" or (behaviour == "Removed" and step.raw("invert"))
        if kind == "Split" and keeps_all:
            splits.append(step.section("pattern").text("Regex", kind))
        else:
            splits.append("digits" if step.flag("individual_digits", False) else kind)
    if steps[-1].flag("add_prefix_space", True):
        return ()
    return (*splits, "gpt-2") if steps[-1].flag("use_regex", True) else tuple(splits)


def _require_reachable(file: Config, added: Collection[AddedToken], merges: Merges) -> None:
    """`ignore_merges` takes a word whole if it is a token. The merges must come to the same."""
    ranks = {pair: rank for rank, pair in enumerate(merges)}

    def is_reached(token: str) -> bool:
        parts = list(token)
        while found := [(ranks[p], at) for at, p in enumerate(pairwise(parts)) if p in ranks]:
            at = min(found)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        return len(parts) <= 1

    vocab = set(file.section("model").section("vocab").names()) - {token.text for token in added}
    if sum(len(token) ** 2 for token in vocab) > _MOST_MERGE_STEPS or not all(
        map(is_reached, vocab)
    ):
        cause = "it relies on ignore_merges, which libllama has only with other ways of splitting"
        raise file.error(cause, ELSEWHERE)


def _sentencepiece(
    file: Config, settings: Config, tokens: list[str], added: Collection[AddedToken], merges: Merges
) -> dict[str, Entry]:
    if tokenizer_class(settings) != "LlamaTokenizer":
        scheme = _prefix_scheme(file, added, merges)
    elif settings.flag("add_prefix_space", True):
        # This class takes only the vocabulary from the file.
        scheme = "legacy" if settings.flag("legacy", False) else "first"
    else:
        scheme = "never"
    # libllama's BPE never joins a line break to other text.
    joins_lines = any("\n" in left + right and (left + right).strip("\n") for left, right in merges)
    if scheme is None or BYTE_TOKENS - set(tokens) or (scheme == "first" and joins_lines):
        raise file.error("its SentencePiece variant is not one that is converted here", ELSEWHERE)
    if scheme == "first":
        # libllama's own SentencePiece would put a space after every special token too.
        return _bpe(MARKED_SPACES, merges) | {PREPEND_SCHEME: Entry.of(STRING, scheme)}
    # It joins the best-scoring neighbours first, so a merge's rank becomes a score.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    return {
        Keys.Tokenizer.MODEL: Entry.of(STRING, "llama"),
        Keys.Tokenizer.PRE: Entry.of(STRING, "default"),
        Keys.Tokenizer.SCORES: Entry.of(F32, scores),
        Keys.Tokenizer.ADD_PREFIX: Entry(BOOL, scheme == "legacy"),
    }


def _prefix_scheme(file: Config, added: Collection[AddedToken], merges: Merges) -> str | None:
    """Where a space goes before text: `never`, only `first`, or also after each added token."""
    steps = steps_of(file, "normalizer", "normalizers")
    steps += steps_of(file, "pre_tokenizer", "pretokenizers")
    by_kind = {step.text("type"): step for step in steps}
    marks = {"Prepend": "prepend", "Replace": "content", "Metaspace": "replacement"}
    if (
        len(by_kind) < len(steps)
        or any(step.raw(marks.get(kind, "")) != _SPACE for kind, step in by_kind.items())
        or file.section("model").flag("ignore_merges", False)
    ):
        return None
    if step := by_kind.get("Metaspace"):
        spans_words = any(right.startswith(_SPACE) for _, right in merges)
        if len(steps) > 1 or (step.flag("split", True) and spans_words):
            return None
        usual = "always" if step.flag("add_prefix_space", True) else "never"
        # libllama has no `always`, which adds no space where there is one.
        return {"first": "first", "never": "never"}.get(step.text("prepend_scheme", usual))
    if "Replace" not in by_kind or by_kind["Replace"].raw("pattern") != {"String": " "}:
        return None
    if "Prepend" not in by_kind:
        return "never"
    for token in added:
        if token.normalized:  # It would be found only after a space, and swallow that.
            raise _unheld(token, "normalized")
    return "legacy"
