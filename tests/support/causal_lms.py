"""Tiny Llama and Qwen3 checkpoints, saved by transformers, with tokenizers of each kind."""

import json

import torch
import transformers
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from .targets import HIDDEN, LAYERS, VOCAB

TEXT = (
    "The river's 12345 stones weren't counted in 2024; they're there, THEY'LL stay.\n\n"
    "def double(x):\n    return x * 2  # 100%\nDéjà vu, naïve café: 日本語 🙂 the other 345 then\n"
)
TEMPLATE = "{% for m in messages %}<|start|>{{ m.content }}<|end|>{% endfor %}"

_SPECIALS = ["<|start|>", "<|end|>"]
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _split(digits):
    words = pre_tokenizers.Split(Regex(_SPLIT.replace("DIGITS", digits)), "isolated")
    return [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]


_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
BYTE_LEVEL = {
    "gpt-2": [_BYTES],
    "smollm": [pre_tokenizers.Digits(individual_digits=True), _BYTES],
    "qwen2": _split(r"\p{N}"),
    "llama-bpe": _split(r"\p{N}{1,3}"),
}


def train_tokenizer(kind):
    """`kind` is a key of `BYTE_LEVEL`, or `sentencepiece`."""
    if kind == "sentencepiece":
        tokenizer = _sentencepiece()
    else:
        tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "llama-bpe"))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(BYTE_LEVEL[kind])
        if kind == "qwen2":
            tokenizer.normalizer = normalizers.NFC()
        _train(tokenizer, TEXT, _SPECIALS, pre_tokenizers.ByteLevel.alphabet())
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    if kind in ("llama-bpe", "sentencepiece"):
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<|start|> $A", special_tokens=[("<|start|>", 0)]
        )
    return tokenizer


def write_causal_lm(folder, family="Llama", tokenizer="smollm", **config):
    """Save a seeded model in `folder`, and return it."""
    sizes = {"hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "vocab_size": VOCAB}
    sizes |= {"intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings = getattr(transformers, f"{family}Config")(**sizes | {"head_dim": 32} | config)
    model = getattr(transformers, f"{family}ForCausalLM")(settings).eval()
    generator = torch.Generator().manual_seed(0)
    for name, values in model.named_parameters():
        values.data.normal_(1.0 if "norm" in name else 0.0, 0.15, generator=generator)
    model.save_pretrained(folder)
    train_tokenizer(tokenizer).save(str(folder / "tokenizer.json"))
    named = {
        "bos_token": _SPECIALS[0],
        "eos_token": {"__type": "AddedToken", "content": _SPECIALS[1]},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(named | {"chat_template": TEMPLATE}))
    return model


def _train(tokenizer, text, specials, alphabet=()):
    options = {"special_tokens": specials, "initial_alphabet": list(alphabet)}
    trainer = trainers.BpeTrainer(vocab_size=360, show_progress=False, **options)
    tokenizer.train_from_iterator([text], trainer)


def _sentencepiece():
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    _train(learner, TEXT.partition("\n")[0], [*_SPECIALS, "<unk>", *byte_tokens])
    learnt = json.loads(learner.to_str())["model"]
    merges = [tuple(pair) for pair in learnt["merges"]]
    tokenizer = Tokenizer(
        models.BPE(learnt["vocab"], merges, unk_token="<unk>", byte_fallback=True)
    )
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.add_special_tokens(_SPECIALS)
    return tokenizer
