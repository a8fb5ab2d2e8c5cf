"""A converted tokenizer in libllama, beside the one that transformers loads from the folder."""

import json
import shutil
from functools import cache

import pytest
from llama_cpp import Llama
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import dflash_gguf as dg
from dflash_gguf.convert import convert_model
from dflash_gguf.formats.target.file import read_target
from support.causal_lms import BYTE_LEVEL, TEMPLATE, TEXT, train_tokenizer, write_causal_lm
from support.checkpoints import DROP, edit_config, edit_json, refused

FILE, SETTINGS = "tokenizer.json", "tokenizer_config.json"
TEXTS = [TEXT + "<|end|>", " the<|end|>the <|start|> the<think>  12\n", "<|new|>a <|other|> zzz ke"]
FIRST = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}


@cache
def trained(kind):
    return train_tokenizer(kind).to_str()


def size(kind):
    """How many tokens it has without the last added one, `<think>`."""
    return len(json.loads(trained(kind))["model"]["vocab"])


def added(text, special=False, **options):
    flags = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
    return {"content": text, "special": special, **flags, **options}


def listed(index, token):
    return {SETTINGS: {"added_tokens_decoder": {str(index): token}}}


def framed(*parts):
    """A post-processor that puts tokens, by id, around the text, which is None."""
    single = [
        {"Sequence": {"id": "A", "type_id": 0}}
        if part is None
        else {"SpecialToken": {"id": str(part), "type_id": 0}}
        for part in parts
    ]
    ids = {str(i): {"id": str(i), "ids": [i], "tokens": [str(i)]} for i in parts if i is not None}
    step = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": ids}
    return {FILE: {"post_processor": step}}


def with_word(kind, ignore_merges):
    """`zzz` is a token that no merge makes."""
    model = {"vocab": {"Ġzzz": size(kind)}, "ignore_merges": ignore_merges}
    return {FILE: {"model": model, "added_tokens": json.loads(trained(kind))["added_tokens"][:2]}}


NEXT = size("smollm") + 1
# Name: the kind of tokenizer, and edits to its files.
CARRIED = {
    **{kind: (kind, {}) for kind in [*BYTE_LEVEL, "sentencepiece"]},
    "a token only in the settings": ("smollm", listed(NEXT, added("<|new|>", True))),
    "a marker that is not special": ("smollm", listed(NEXT, added("<|new|>"))),
    "a token made special later": ("smollm", listed(NEXT - 1, added("<think>", True))),
    "added_tokens.json": ("smollm", {"added_tokens.json": {"<|new|>": NEXT, "zzz": NEXT + 1}}),
    "special_tokens_map.json": (
        "smollm",
        {
            "special_tokens_map.json": {
                "eos_token": "<|new|>",
                "pad_token": {"content": "<|other|>"},
            }
        },
    ),
    "a map that the newer layout hides": (
        "smollm",
        listed(1, added("<|end|>", True)) | {"special_tokens_map.json": {"eos_token": "<|new|>"}},
    ),
    "tokens that are only named": (
        "smollm",
        {SETTINGS: {"additional_special_tokens": ["<|other|>"], "image_token": "<|new|>"}},
    ),
    "add_bos_token without a post-processor": ("smollm", {SETTINGS: {"add_bos_token": True}}),
    "add_bos_token against one": ("llama-bpe", {SETTINGS: {"add_bos_token": False}}),
    "another token than BOS first": ("smollm", framed(7, None)),
    "EOS last": ("smollm", framed(0, None, 1)),
    "ignore_merges": ("llama-bpe", with_word("llama-bpe", True)),
    "Llama 3's splitting without it": ("llama-bpe", with_word("llama-bpe", False)),
    "ignore_merges that changes nothing": ("qwen2", {FILE: {"model": {"ignore_merges": True}}}),
    "Qwen's class": ("gpt-2", {SETTINGS: {"tokenizer_class": "Qwen2TokenizerFast"}}),
    "clean_up_tokenization_spaces": ("gpt-2", {SETTINGS: {"clean_up_tokenization_spaces": True}}),
    "a space only first": ("sentencepiece", {FILE: {"normalizer": None, "pre_tokenizer": FIRST}}),
    "no space first": (
        "sentencepiece",
        {FILE: {"normalizer": None, "pre_tokenizer": FIRST | {"prepend_scheme": "never"}}},
    ),
    "Llama's class": ("sentencepiece", {SETTINGS: {"tokenizer_class": "LlamaTokenizer"}}),
    "a class in the model's config": (
        "sentencepiece",
        {"config.json": {"tokenizer_class": "LlamaTokenizer"}},
    ),
    "Llama's class without a space": (
        "sentencepiece",
        {SETTINGS: {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}},
    ),
}
REFUSED = {
    "splitting text": (
        "smollm",
        {FILE: {"pre_tokenizer": {"pretokenizers": [{"type": "Digits"}]}}},
    ),
    "way of splitting": ("qwen2", {FILE: {"normalizer": {"type": "Lowercase"}}}),
    "Unigram tokenizers": ("smollm", {FILE: {"model": {"type": "Unigram"}}}),
    "makes no token": ("smollm", {FILE: {"model": {"merges": ["zz qq"]}}}),
    "outside the model's": (
        "smollm",
        {FILE: {"model": {"vocab": {"<|end|>": 9999}}, "added_tokens": []}},
    ),
    "two tokens the id 5": ("smollm", {FILE: {"model": {"vocab": {"zzz": 5}}, "added_tokens": []}}),
    "dropout": ("smollm", {FILE: {"model": {"dropout": 0.1}}}),
    "end_of_word_suffix": ("smollm", {FILE: {"model": {"end_of_word_suffix": "</w>"}}}),
    "relies on ignore_merges": ("qwen2", with_word("qwen2", True)),
    "lstrip": ("smollm", listed(NEXT, added("<|new|>", lstrip=True))),
    "rstrip": ("smollm", listed(1, added("<|end|>", True, rstrip=True))),
    "single_word": ("smollm", listed(NEXT, added("zzz", single_word=True))),
    "normalized": ("sentencepiece", listed(1, added("<|end|>", True, normalized=True))),
    f"the id 1, and transformers {NEXT}": ("smollm", listed(1, added("<|new|>", True))),
    f"the id 500, and transformers {NEXT}": ("smollm", listed(500, added("<|new|>", True))),
    "class CodeLlama": ("sentencepiece", {SETTINGS: {"tokenizer_class": "CodeLlamaTokenizer"}}),
    "split_special_tokens": ("smollm", {SETTINGS: {"split_special_tokens": True}}),
    "add_prefix_space": (
        "gpt-2",
        {SETTINGS: {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}},
    ),
    "puts more around": ("smollm", framed(0, 7, None)),
    "and EOS after": ("smollm", framed(None, 7)),
    "RobertaProcessing": ("smollm", {FILE: {"post_processor": {"type": "RobertaProcessing"}}}),
    "SentencePiece variant": (
        "sentencepiece",
        {FILE: {"normalizer": None, "pre_tokenizer": FIRST | {"prepend_scheme": "always"}}},
    ),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    write_causal_lm(folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "tiny")


def edited(folder, kind, edits):
    (folder / FILE).write_text(trained(kind), encoding="utf-8")
    for name, changes in edits.items():
        edit_json(folder / name, **changes)
    return folder


def assert_same_tokens(folder, out):
    llama = Llama(str(convert_model(folder, output=out)), vocab_only=True, verbose=False)
    reference = AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert llama.tokenize(text.encode(), special=True) == reference.encode(text)
    assert llama.token_eos() == reference.eos_token_id
    for token in reference.added_tokens_decoder:
        shown = reference.decode([token], skip_special_tokens=True)
        # libllama always shows this one, for gpt-oss's sake.
        assert llama.detokenize([token]).decode() == shown or token == 0
    return llama


@pytest.mark.parametrize("name", CARRIED)
def test_libllama_tokenizes_as_transformers_does(folder, out, name):
    llama = assert_same_tokens(edited(folder, *CARRIED[name]), out)
    text = "the , Déjà 🙂 n't\n"
    tokens = llama.tokenize(text.encode(), add_bos=False)
    assert llama.detokenize(tokens).decode().lstrip(" ") == text


@pytest.mark.parametrize("message", REFUSED)
def test_a_tokenizer_that_libllama_would_get_wrong_is_refused(folder, out, message):
    with refused(message):
        convert_model(edited(folder, *REFUSED[message]), output=out)


def test_a_merge_that_is_listed_twice_has_its_last_rank(folder, out):
    merges = json.loads(trained("smollm"))["model"]["merges"]
    assert_same_tokens(
        edited(folder, "smollm", {FILE: {"model": {"merges": merges + merges[:9]}}}), out
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("smollm", {"tokenizer_class": "GPT2Tokenizer"}),
        ("sentencepiece", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
    ],
)
def test_the_file_wins_where_a_class_forgets_how_the_model_was_trained(folder, out, kind, settings):
    edited(folder, kind, {SETTINGS: settings})
    llama = Llama(str(convert_model(folder, output=out)), vocab_only=True, verbose=False)
    reference = Tokenizer.from_str(trained(kind))
    for text in TEXTS:
        assert llama.tokenize(text.encode(), special=True) == reference.encode(text).ids


def test_sentencepiece_as_a_bpe_pairs_with_files_of_its_usual_form(folder, source, out):
    usual = convert_model(edited(folder, "sentencepiece", {}), output=out.with_name("usual.gguf"))
    draft = convert_model(source, usual, out.with_name("made-for-usual.gguf"))
    target = convert_model(edited(folder, *CARRIED["Llama's class"]), output=out)
    with dg.Engine(target, threads=1) as engine:
        expected = engine.generate("the river", max_tokens=4).tokens
    for other in (usual, draft):
        with dg.Engine(target, other, threads=1) as engine:
            assert engine.generate("the river", max_tokens=4).tokens == expected


def test_a_login_in_the_settings_is_not_written(folder, out):
    edit_json(folder / SETTINGS, use_auth_token="a-secret")
    assert b"a-secret" not in convert_model(folder, output=out).read_bytes()


def test_a_folders_name_does_not_change_the_tokens(folder, out):
    assert_same_tokens(folder.rename(folder.with_name("Delphi-3b")), out)


def test_without_an_end_token_no_ordinary_one_ends_an_answer(folder, out):
    edit_json(folder / SETTINGS, eos_token=DROP)
    (edit_config(folder, eos_token_id=DROP) / "generation_config.json").unlink()
    llama = Llama(str(convert_model(folder, output=out)), vocab_only=True, verbose=False)
    assert llama.token_eos() >= NEXT


def test_a_marker_of_the_chat_is_a_control_token_though_not_special(folder, out):
    edited(folder, "smollm", listed(NEXT, added("<|new|>")))
    edit_json(folder / SETTINGS, chat_template="<|new|>" + TEMPLATE)
    llama = Llama(str(convert_model(folder, output=out)), vocab_only=True, verbose=False)
    assert NEXT not in llama.tokenize(b"<|new|>", special=False)


SPEAKING = "\n {{ bos_token }}|{{ pad_token }}|{{ messages[0].content }}{{ eos_token }}"
TEMPLATES = {
    "in the settings": ({"chat_template": SPEAKING}, {}),
    "with no BOS": ({"chat_template": SPEAKING, "bos_token": None}, {}),
    "with another named token": ({"chat_template": SPEAKING, "pad_token": '<"é\\>'}, {}),
    "in a list": ({"chat_template": [{"name": "default", "template": SPEAKING}]}, {}),
    "in a file": ({}, {"chat_template.jinja": SPEAKING, "chat_template.json": "{}"}),
    "in a folder": ({}, {"additional_chat_templates/default.jinja": SPEAKING}),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_is_rendered_as_in_transformers(folder, out, name):
    settings, files = TEMPLATES[name]
    edit_json(folder / SETTINGS, **settings)
    (folder / "additional_chat_templates").mkdir()
    for file, text in files.items():
        (folder / file).write_text(text)
    messages = [{"role": "user", "content": "the river"}]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages)["input_ids"]
    with dg.Engine(convert_model(folder, output=out), threads=1) as engine:
        assert engine.tokenize(messages) == expected


def test_named_templates_are_kept_under_llama_cpps_keys(folder, out):
    named = {"default": TEMPLATE, "tool_use": "{{ tools }}"}
    edit_json(
        folder / SETTINGS, chat_template=[{"name": k, "template": v} for k, v in named.items()]
    )
    metadata = read_target(convert_model(folder, output=out)).header.metadata
    assert metadata["tokenizer.chat_template"] == TEMPLATE
    assert metadata["tokenizer.chat_template.tool_use"] == named["tool_use"]
    assert list(metadata["tokenizer.chat_templates"]) == ["tool_use"]


def test_a_template_file_may_have_a_byte_order_mark(folder, out):
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb")
    assert read_target(convert_model(folder, output=out)).chat_template == "a\nb"


@pytest.mark.parametrize("kind", ["qwen2", "smollm"])
def test_decomposed_text_is_normalised_as_in_transformers(folder, out, kind):
    text = "De\u0301ja\u0300 vu<|end|>\u0338"
    expected = AutoTokenizer.from_pretrained(edited(folder, kind, {})).encode(text)
    vocabulary = read_target(convert_model(folder, output=out)).vocabulary
    with dg.Engine(out, threads=1) as engine:
        assert engine.tokenize(text) == expected
    marks = "\u0301\u0316" * 64
    assert vocabulary.normalised(marks) == marks


def test_a_qwen3_that_names_no_class_gets_qwens(tmp_path):
    write_causal_lm(tmp_path / "qwen3", "Qwen3", tokenizer="gpt-2")
    converted = convert_model(tmp_path / "qwen3", output=tmp_path / "qwen3.gguf")
    expected = AutoTokenizer.from_pretrained(tmp_path / "qwen3").encode(TEXT)
    assert dg.Target(converted, threads=1).tokenize(TEXT) == expected
