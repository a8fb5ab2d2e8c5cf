"""A Hugging Face tokenizer as GGUF metadata, with which libllama gives transformers' ids."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from gguf import Keys, TokenType

from ..errors import DFlashError
from ..gguf.entries import Entry
from ..gguf.header import DOWNLOAD_AGAIN
from ..gguf.keys import BOOL, I32, STRING, U32
from ..text import read_json
from .added_tokens import AddedToken, named_tokens, read_added_tokens, read_settings
from .chat_templates import read_templates, template_entries
from .config import Config
from .generation_config import KNOWN_ENDS, generation_entries, read_generation_config, token_ids
from .other_checkpoints import ELSEWHERE
from .tokenizer_splitting import BYTE_TOKENS, is_sentencepiece, splitting_entries, steps_of

MAX_TOKENIZER_BYTES = 64 << 20

_CLEAN_SPACES = "tokenizer.ggml.clean_spaces"
_SPECIAL_IDS = {
    "bos_token": Keys.Tokenizer.BOS_ID,
    "eos_token": Keys.Tokenizer.EOS_ID,
    "unk_token": Keys.Tokenizer.UNK_ID,
    "pad_token": Keys.Tokenizer.PAD_ID,
}
_MARKER = re.compile(r"<\|[^<>]*\|>")


def read_tokenizer(folder: Path, model_config: Config, vocab_size: int) -> dict[str, Entry]:
    """Tokens, merges, special ids and chat templates, padded to the model's `vocab_size`."""
    path = folder / "tokenizer.json"
    if not os.path.lexists(path):
        raise DFlashError(folder, f"it has no {path.name}", ELSEWHERE)
    file = Config(path, read_json(path, MAX_TOKENIZER_BYTES))
    settings = read_settings(folder, model_config)
    vocab = _base_vocabulary(file)
    added = read_added_tokens(file, settings, vocab, vocab_size)
    templates = read_templates(folder, settings)
    tokens, kinds = _vocabulary(file, vocab, added, vocab_size, templates.values())
    generation = read_generation_config(folder, model_config)

    named = {name: token.text for name, token in named_tokens(settings).items()}
    special = _special_ids(named, tokens, model_config, generation)
    before, after = _frame(file, special["eos_token"], vocab_size)
    if before is not None:
        special["bos_token"] = before
    # Engines give a template only these two, and make one up where the file has none.
    unnamed = {"bos_token": "", "eos_token": ""}
    given = {name: tokens[index] for name, index in special.items() if name in unnamed}
    variables = {name: text for name, text in (unnamed | named).items() if given.get(name) != text}
    return {
        **splitting_entries(file, settings, tokens, added),
        Keys.Tokenizer.LIST: Entry.of(STRING, tokens),
        Keys.Tokenizer.TOKEN_TYPE: Entry.of(I32, [int(kind) for kind in kinds]),
        # transformers ignores clean_up_tokenization_spaces for a BPE.
        _CLEAN_SPACES: Entry(BOOL, False),
        **{key: Entry(U32, special[name]) for name, key in _SPECIAL_IDS.items() if name in special},
        Keys.Tokenizer.ADD_BOS: Entry(BOOL, before is not None),
        **({Keys.Tokenizer.ADD_EOS: Entry(BOOL, True)} if after else {}),
        **generation_entries(generation, tokens, special["eos_token"]),
        **template_entries(templates, variables),
    }


def _base_vocabulary(file: Config) -> dict[str, int]:
    model = file.section("model")
    if model.text("type", "BPE") != "BPE":
        raise file.error(f"{model.text('type')[:40]} tokenizers are not supported", ELSEWHERE)
    vocab = model.raw("vocab")
    if not isinstance(vocab, dict) or {type(index) for index in vocab.values()} != {int}:
        raise file.error("it has no vocabulary", DOWNLOAD_AGAIN)
    return vocab


def _vocabulary(
    file: Config,
    vocab: Mapping[str, int],
    added: Mapping[int, AddedToken],
    size: int,
    templates: Collection[str],
) -> tuple[list[str], list[TokenType]]:
    ids = {**vocab, **{token.text: index for index, token in added.items()}}
    tokens = [f"[PAD{index}]" for index in range(size)]
    kinds = [TokenType.UNUSED] * size
    for token, index in ids.items():
        if not 0 <= index < size:
            cause = f"token {token[:40]!r} lies outside the model's vocabulary of {size}"
            raise file.error(cause, "Check that the tokenizer belongs to this model.")
        if kinds[index] != TokenType.UNUSED:
            raise file.error(f"it gives two tokens the id {index}", ELSEWHERE)
        tokens[index], kinds[index] = token, TokenType.NORMAL
    if len(set(tokens)) < size:
        raise file.error("it gives one token two ids", ELSEWHERE)
    # A control token is left out of an answer, and a client's message cannot spell it. So the
    # markers of a chat are control tokens even where the tokenizer does not call them special.
    markers = {marker for template in templates for marker in _MARKER.findall(template)}
    for index, entry in added.items():
        is_control = entry.special or entry.text in markers
        kinds[index] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    if is_sentencepiece(file):
        for token in BYTE_TOKENS & ids.keys():
            kinds[ids[token]] = TokenType.BYTE
        if (unknown := file.section("model").text("unk_token", "")) in ids:
            kinds[ids[unknown]] = TokenType.UNKNOWN
    return tokens, kinds


def _special_ids(
    named: Mapping[str, str], tokens: list[str], model: Config, generation: Config
) -> dict[str, int]:
    """By the tokenizer's names, or else by the model's ids."""
    ids = {token: index for index, token in enumerate(tokens)}
    special = {}
    for name in _SPECIAL_IDS:
        stated = token_ids(generation if name == "eos_token" else model, f"{name}_id", len(ids))
        if name in named and named[name] in ids:
            special[name] = ids[named[name]]
        elif stated:
            special[name] = stated[0]
    if "eos_token" not in special:
        # libllama would end each answer at token 11, which is a comma in most vocabularies.
        stand_ins = [ids[token] for token in (*KNOWN_ENDS, f"[PAD{len(ids) - 1}]") if token in ids]
        if not stand_ins:
            raise model.error("no file names the token that ends a text", "Add eos_token_id.")
        special["eos_token"] = stand_ins[0]
    return special


def _frame(file: Config, eos: int, size: int) -> tuple[int | None, bool]:
    """The token that goes before a text, and whether `eos` goes after it.

    Only the post-processor decides. transformers ignores `add_bos_token` beside this file.
    """
    before: list[int] = []
    after: list[int] = []
    for step in steps_of(file, "post_processor", "processors"):
        if (kind := step.text("type")) not in ("ByteLevel", "TemplateProcessing"):
            raise file.error(f"its post-processor, {kind[:40]}, is not converted here", ELSEWHERE)
        side = before
        for part in step.objects("single"):
            if "SpecialToken" in part:
                name = part.section("SpecialToken").text("id")
                side += token_ids(step.section("special_tokens").section(name), "ids", size)
            else:
                side = after
    if len(before) > 1 or after not in ([], [eos]):
        cause = "its post-processor puts more around a text than one token before and EOS after"
        raise file.error(cause, ELSEWHERE)
    return next(iter(before), None), bool(after)
