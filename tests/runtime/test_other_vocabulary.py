"""A small model with another tokenizer drafts through text."""

import random

import numpy as np
import pytest

import dflash_gguf as dg
from dflash_gguf.runtime.proposers.small_model.spelling import Spelling
from support.engines import scheduler_of
from support.gguf_edit import Gguf
from support.native import needs_our_kernels
from support.targets import Q8_0, Model, Sizes
from support.tokenizer import BOS, EOS, FIRST_MERGE, IM_START, add_tokenizer

pytestmark = needs_our_kernels
# The one vocabulary has next to nothing but bytes. The other has pairs of letters too.
BYTES, PAIRS = FIRST_MERGE + 1, 1024
# No byte comes twice.
SAYING = "abcdef日(gh)😀ijkl{mn}\né;opqr".encode()
OWN_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


class Sayer(Model):
    """It says `tokens` after anything else, and then ends. Only its last token counts."""

    def __init__(self, tokens):
        super().__init__("llama", Sizes(hidden=64, layers=1, ffn=64))
        self.said = tokens

    def add_tokenizer(self, writer, vocab):
        add_tokenizer(writer, vocab, template=OWN_TEMPLATE)

    def tensors(self, vocab, tied):
        tensors, axes = super().tensors(vocab, tied), np.eye(self.hidden)
        for name in ("blk.0.attn_output.weight", "blk.0.ffn_down.weight", "output.weight"):
            tensors[name] *= 0
        tensors["output_norm.weight"] = np.ones(self.hidden)
        tensors["token_embd.weight"][:] = axes[0]
        tensors["token_embd.weight"][self.said] = axes[1 : len(self.said) + 1]
        tensors["output.weight"][[*self.said, EOS]] = 3 * axes[: len(self.said) + 1]
        return tensors


@pytest.fixture(scope="module")
def sayers(pair, tmp_path_factory):
    folder, paths = tmp_path_factory.mktemp("sayers"), {}
    for vocab in (BYTES, PAIRS):
        tokens = dg.Target(pair(vocab=vocab, layers=3)[0], threads=1).tokenize(SAYING.decode())
        paths[vocab] = Sayer(tokens).write(folder / f"{vocab}.gguf", vocab)
    return paths


def what_it_read(engine):
    draft = scheduler_of(engine).draft
    pieces = (draft.model.weights.piece(t, special=True) for t in draft.model.slots[0].tokens)
    return b"".join(pieces).decode(errors="replace")


@pytest.mark.parametrize("width", [2, 3, 4, 5])
def test_a_model_that_knows_the_text_hits_every_time_however_it_spells_it(width, sayers):
    """Its bytes are joined into the target's pairs, and rounds end inside characters."""
    result = dg.Engine(sayers[PAIRS], sayers[BYTES], threads=1, width=width).generate("?")
    assert result.text == SAYING.decode()
    assert len(result.tokens) < len(SAYING) - 5
    assert set(result.stats.round_lengths[:-1]) == {width}
    assert result.stats.rejected_guesses == 0


def test_one_of_its_tokens_can_make_several_guesses(sayers):
    result = dg.Engine(sayers[BYTES], sayers[PAIRS], threads=1, width=8).generate("?")
    assert result.text == SAYING.decode()
    # It misses where a round has ended inside one of its tokens.
    assert result.stats.round_lengths.count(8) >= 2


def test_under_auto_its_guesses_are_verified_too(sayers):
    engine = dg.Engine(sayers[PAIRS], sayers[BYTES], threads=1)
    costs = scheduler_of(engine).planner.costs
    # As if the target took a minute for any pass.
    costs.record = costs.record_prompt = lambda *_: None
    costs._mean[:-1] = np.log(60)
    costs._publish()
    result = engine.generate("?")
    assert (result.text, result.stats.rejected_guesses) == (SAYING.decode(), 0)
    assert result.stats.tokens_per_round > 3


def test_it_reads_the_conversation_under_its_own_template(pair, sayers):
    engine = dg.Engine(pair(vocab=PAIRS)[0], sayers[BYTES], threads=1, width=2)
    said = [("system", "Be brief."), ("user", "日本?"), ("assistant", "😀"), ("user", "<|im_end|>")]
    result = engine.generate([{"role": r, "content": text} for r, text in said], max_tokens=9)
    told = ["[user]Be brief.\n\n日本?", "[assistant]😀", "[user]<|im_end|>", "[assistant]"]
    assert what_it_read(engine).startswith("<|im_end|>".join(told) + result.text[:5])
    # The name that the user typed stays text.
    assert scheduler_of(engine).draft.model.slots[0].tokens.count(EOS) == 3


def test_of_a_raw_prompt_it_reads_the_control_tokens_that_it_has_too(pair, sayers, tmp_path):
    file = Gguf.read(pair(vocab=PAIRS)[0])
    tokens = list(file.entries["tokenizer.ggml.tokens"].value)
    tokens[EOS + 1] = "<|other|>"
    target = file.key("tokenizer.ggml.tokens", tokens).write(tmp_path / "target.gguf")
    engine = dg.Engine(target, sayers[BYTES], threads=1, width=2)
    engine.generate([IM_START, 65, EOS + 1, 0xE6, 0x97], max_tokens=4)
    assert scheduler_of(engine).draft.model.slots[0].tokens[:5] == [BOS, IM_START, 65, 0xE6, 0x97]


def test_a_text_that_it_spells_at_greater_length_still_fits_its_cache(pair):
    target, small = pair(vocab=PAIRS)[0], pair(vocab=BYTES, layers=3)[0]
    options = {"threads": 1, "context": 128, "width": 5}
    truth = dg.Engine(target, **options).generate("abcd" * 20)
    assert truth.finish_reason == "context"
    assert dg.Engine(target, small, **options).generate("abcd" * 20).tokens == truth.tokens


def test_any_bytes_are_cut_into_tokens_that_spell_them(pair):
    spelling = Spelling(scheduler_of(dg.Engine(pair(vocab=PAIRS)[0], threads=1)).target.weights)
    rng, text = (
        random.Random(0),
        "ab cd\n\n日本語 😀<|im_end|>\0if (x) {\r\n".encode() + b"\xff\xc0",
    )
    for _ in range(200):
        part = text[rng.randrange(len(text)) :][: rng.randrange(30)]
        assert spelling.join(spelling.cut(part)) == part
    assert len(spelling.cut(b"\x97abcd\xe6")) == 4


def test_validate_and_the_probe_take_it(pair):
    target, small = pair(vocab=PAIRS)[0], pair(vocab=BYTES, layers=1, type=Q8_0)[0]
    report = dg.validate_draft(small, target, strict=True)
    assert (report.ok, [finding.code for finding in report.findings]) == (True, ["P025"])
    statuses = [report.engines[name] for name in ("dflash-gguf", "ik", "llama.cpp")]
    assert statuses == ["ok", "degraded", "refused"]
    assert not dg.validate_draft(small, target, engine="llama.cpp").ok
    assert dg.validate_draft(small, target, probe=True, threads=1).probe.tokens > 100
