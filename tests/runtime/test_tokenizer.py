"""Long texts get the tokens that libllama gives them in one call, and no text overflows a stack."""

import base64
import ctypes
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import llama_cpp
import pytest

import dflash_gguf as dg
from dflash_gguf.cython_ext.compute import Compute
from dflash_gguf.cython_ext.model import Model
from support.checkpoints import refused
from support.gguf_edit import Gguf
from support.tokenizer import EOS, IM_START, pieces

# Those with a kind of regular expression that the others lack.
PRE_TOKENIZERS = (
    "gpt-2 gpt-4o tekken-num3 deepseek-v3 deepseek-llm default superbpe exaone-moe bloom"
)
PAIRS = ("77", "==", "ĠĠ", "ĠĊ", "ĊĊ")


@pytest.fixture
def small_stack():
    """Runs a function in a thread with a quarter of the usual stack."""
    usual = threading.stack_size(2 << 20)
    with ThreadPoolExecutor(1) as pool:
        yield lambda work, *arguments: pool.submit(work, *arguments).result()
    threading.stack_size(usual)


def with_tokenizer(name, pair, folder):
    """A target whose last tokens are `PAIRS`, so that a misplaced cut in their runs shows."""
    file = Gguf.read(pair()[0])
    tokens, merges = (list(file.entries[f"tokenizer.ggml.{x}"].value) for x in ("tokens", "merges"))
    if name == "sentencepiece":
        words = [piece.decode().replace(" ", "▁") for piece in pieces(len(tokens))[256:]]
        tokens = [f"<0x{byte:02X}>" for byte in range(256)] + words[:-1] + ["▁"]
        file.key("tokenizer.ggml.model", "llama").drop("tokenizer.ggml.merges")
        kinds = [6] * 256 + list(file.entries["tokenizer.ggml.token_type"].value)[256:]
        file.key("tokenizer.ggml.token_type", kinds, "INT32")
    else:
        tokens[-len(PAIRS) :], merges[-len(PAIRS) :] = PAIRS, map(" ".join, PAIRS)
        file.key("tokenizer.ggml.pre", name).key("tokenizer.ggml.merges", merges)
    return file.key("tokenizer.ggml.tokens", tokens).write(folder / "target.gguf")


def in_one_call(path, texts):
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), params)
    vocab = llama_cpp.llama_model_get_vocab(model)
    for text in texts:
        out = (ctypes.c_int32 * (2 * len(text)))()
        yield out[: llama_cpp.llama_tokenize(vocab, text, len(text), out, len(out), False, True)]
    llama_cpp.llama_model_free(model)


def ordinary_texts():
    rng = random.Random(0)
    words = ["天气", "很好。", "สวัสดี", "🦙", "привет ", "1234567", "été"]
    turns = ["<|im_start|>", "<|im_end|>", "<think>", "<|endoftext|>", "\n", " a b", "Hello"]
    return [
        Path(__file__).read_bytes(),
        base64.b64encode(rng.randbytes(4000)),
        *("".join(rng.choices(parts, k=1200)).encode() for parts in (words, turns, turns[:2])),
        "".join(rng.choice(" =7a\n") * rng.randrange(300) + " x" for _ in range(40)).encode(),
    ]


@pytest.mark.parametrize("name", [*PRE_TOKENIZERS.split(), "sentencepiece"])
def test_ordinary_text_keeps_its_tokens(name, pair, tmp_path):
    path, texts = with_tokenizer(name, pair, tmp_path), ordinary_texts()
    model = Model(Compute(1, None), [path], 0)
    assert [model.tokenize(text) for text in texts] == list(in_one_call(path, texts))


@pytest.mark.parametrize("name", PRE_TOKENIZERS.split())
def test_a_long_run_loses_no_character(name, pair, tmp_path, small_stack):
    model = Model(Compute(1, None), [with_tokenizer(name, pair, tmp_path)], 0)
    for run in (" ", "A", "7", "=", "é", "a ", " \n", "\n/"):
        text = f"x{run * (12_000 // len(run))}x".encode()
        assert b"".join(map(model.piece, small_stack(model.tokenize, text))) == text


def test_a_long_run_in_a_constraint(pair, tmp_path, small_stack):
    engine = dg.Engine(with_tokenizer("default", pair, tmp_path), threads=1, width=1)
    result = small_stack(lambda: engine.generate("Hi", raw=True, regex="!{12000}", max_tokens=2))
    assert result.text == "!!"


def test_a_long_chat_log_keeps_its_special_tokens(engine):
    """In one call, libllama would take minutes."""
    assert engine.tokenize("<|im_start|><|im_end|>" * 100_000) == [IM_START, EOS] * 100_000


def test_a_tokenizer_that_aborts_on_blanks_is_refused_at_load(pair, tmp_path):
    with refused("aborts"):
        dg.Engine(with_tokenizer("whitespace", pair, tmp_path), threads=1)


def test_a_character_with_no_token_is_refused(pair, tmp_path):
    engine = dg.Engine(with_tokenizer("soprano", pair, tmp_path), threads=1)
    with refused("^prompt: .*no token for"):
        engine.generate("a b", raw=True)
    with suppress(dg.DFlashError):
        engine.generate([300], regex="a b c", max_tokens=4)
    assert len(engine.generate("ab", raw=True, max_tokens=2).tokens) == 2
