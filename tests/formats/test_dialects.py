from dataclasses import replace
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_gguf.formats.draft.dialects import DIALECTS, Provenance
from dflash_gguf.formats.draft.file import read_draft
from dflash_gguf.formats.draft.inventory import tensor_shapes
from dflash_gguf.formats.draft.spec import DraftSpec, Layer, Markov, Rope, Selector, Yarn
from dflash_gguf.formats.errors import DFlashError
from dflash_gguf.formats.gguf.faults import Defect
from dflash_gguf.formats.gguf.header import parse_header
from support.defects import PLAIN
from support.drafts import FEATURES
from support.gguf_edit import Gguf, Tensor, draft_gguf
from support.sound import open_draft
from support.targets import write_target

reals = st.floats(1e-7, 1e8) | st.sampled_from([1.0, 0.5, 1e-6, 1e6])
factors = st.just(1.0) | reals
optional_reals = st.none() | reals
sizes = st.integers(1, 64)
yarns = st.builds(Yarn, st.integers(1, 1 << 20), reals, reals, reals, st.booleans())
ropes = st.builds(Rope, st.sampled_from([2, 16, 32]), st.floats(2, 1e9), factors, st.none() | yarns)
markovs = st.builds(
    Markov,
    sizes,
    st.sampled_from(["vanilla", "gated", "rnn"]),
    st.sampled_from(["none", "hidden", "hidden+markov"]),
)
specs = st.builds(
    DraftSpec,
    hidden_size=st.sampled_from([16, 64, 2816]),
    ffn_size=sizes,
    head_count=st.sampled_from([4, 8]),
    kv_head_count=st.sampled_from([1, 4]),
    head_size=st.sampled_from([32, 128]),
    vocab_size=st.integers(100, 300_000),
    context_length=st.integers(1, 1 << 24),
    rms_eps=reals,
    block_size=st.integers(2, 64),
    mask_token_id=st.integers(0, 99),
    target_layer_ids=st.lists(st.integers(-1, 99), min_size=1, max_size=12).map(tuple),
    layers=st.lists(st.builds(Layer, st.none() | sizes, st.booleans()), min_size=1, max_size=4).map(
        tuple
    ),
    rope=ropes,
    sliding_rope=st.none() | ropes,
    rope_sections=st.sampled_from([(), (16, 0, 0, 0)]),
    backbone_theta=optional_reals,
    activation=st.sampled_from(["silu", "gelu", "gelu_tanh"]),
    attention_bias=st.booleans(),
    sinks=st.booleans(),
    attention_scale=optional_reals,
    value_scale=factors,
    embedding_scale=factors | st.sampled_from([8.0, 2816**0.5]),
    logit_scale=factors,
    softcap=optional_reals,
    own_embedding=st.booleans(),
    own_head=st.booleans(),
    draft_vocab_size=st.none() | st.integers(64, 99),
    sample_from_anchor=st.booleans(),
    laguna=st.booleans(),
    selector=st.none() | st.builds(Selector, sizes, st.sampled_from([1, 16]), sizes, sizes),
    markov=st.none() | markovs,
    rope_factors=st.booleans(),
    unrotated_layers=st.sampled_from([(), (0,)]),
    post_norms=st.booleans(),
    layer_scales=st.booleans(),
    after_final_norm=st.booleans(),
).filter(lambda spec: spec.sliding_rope != spec.rope)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("dialects") / "target.gguf")


@pytest.fixture
def reread(tmp_path):
    return lambda file: open_draft(file.write(tmp_path / "draft.gguf"))


def as_others_write(file):
    return file.drop(*[key for key in file.entries if key.startswith("dflash_gguf.")])


@settings(derandomize=True, max_examples=120, deadline=None, database=None)
@given(specs, st.builds(Provenance, st.text(), st.text(), st.none() | st.text()))
def test_spec_to_dialect_to_spec_loses_nothing(spec, provenance):
    for dialect in DIALECTS.values():
        names, shapes = dialect.tensor_names(spec), tensor_shapes(spec)
        tensors = {names[role]: Tensor(shape, Type.F32, b"") for role, shape in shapes.items()}
        data = Gguf(dialect.metadata(spec, provenance, None), tensors).to_bytes()
        header = parse_header(lambda at, n, data=data: data[at : at + n], len(data), Path("d"))
        draft = read_draft(header)
        assert (draft.spec, draft.dialect, draft.provenance) == (spec, dialect.name, provenance)
        assert {role: tensor.name for role, tensor in draft.tensors.items()} == names
        assert not {Defect.KEY_TYPE, Defect.KEY_VALUE, Defect.SHAPE} & {
            f.defect for f in draft.faults
        }


@pytest.mark.parametrize(
    ("dialect", "keys", "names"),
    [
        (
            "llama.cpp",
            {
                "dflash.block_size": 8,
                "dflash.target_layers": (1, 3),
                "tokenizer.ggml.mask_token_id": 259,
            },
            ("fc", "enc.output_norm", "blk.1.ffn_norm"),
        ),
        (
            "llama.cpp-early",
            {"dflash.target_layer_ids": (1, 3), "dflash.mask_token_id": 259},
            ("fc", "hidden_norm", "blk.1.ffn_norm"),
        ),
        (
            "ik",
            {
                "dflash-draft.dflash.block_size": 8,
                "dflash-draft.dflash.target_layer_ids": (0, 2),
                "dflash-draft.dflash.mask_token_id": 259,
                "dflash-draft.dflash.n_target_features": 128,
            },
            ("dflash_fc", "dflash_hidden_norm", "blk.1.post_attention_norm"),
        ),
        (
            "lucebox",
            {"qwen35-dflash-draft.dflash.n_target_layers": 2, "tokenizer.ggml.tokens": None},
            ("dflash.fc", "dflash.hidden_norm", "blk.1.ffn_norm"),
        ),
    ],
)
def test_files_hold_what_the_engines_look_for(dialect, keys, names, target, reread):
    draft = reread(draft_gguf(target, dialect=dialect))
    stored = {key: draft.header.metadata.get(key) for key in keys}
    assert {key: getattr(value, "items", value) for key, value in stored.items()} == keys
    roles = ("fc", "feature_norm", "layers.1.ffn_norm")
    assert [draft.tensors[role].name for role in roles] == [f"{name}.weight" for name in names]


@pytest.mark.parametrize(
    ("dialect", "flag", "causal"),
    [
        ("llama.cpp", None, [True, False]),
        ("llama.cpp", False, [False, False]),
        ("llama.cpp", True, [True, True]),
        ("ik", False, [True, False]),
        ("ik", True, [True, True]),
        ("lucebox", None, [True, False]),
    ],
)
def test_causality_of_others_files(dialect, flag, causal, target, reread):
    file = as_others_write(draft_gguf(target, "sliding_and_full", dialect)).drop(
        ".attention.causal"
    )
    if flag is not None:
        file.key(".attention.causal", flag)
    assert [layer.causal for layer in reread(file).spec.layers] == causal


def test_defaults_of_others_files(target, reread):
    assert reread(as_others_write(draft_gguf(target, dialect="buun"))).dialect == "ik"
    assert reread(draft_gguf(target, "dspark").drop(".sample_from_anchor")).spec.sample_from_anchor
    tied = reread(as_others_write(draft_gguf(target, "own_embedding", "ik")))
    assert tied.tensors["head"] is tied.tensors["embedding"]
    gemma = draft_gguf(target, replace(PLAIN, embedding_scale=8.0), "lucebox")
    assert reread(gemma.drop(".embedding_scale")).spec.embedding_scale == 8
    yarn = draft_gguf(target, "yarn_attention_factor").drop(".rope.scaling.yarn_attn_factor")
    assert reread(yarn).spec.rope.yarn.attention_factor == pytest.approx(1.5)
    bare = draft_gguf(target, "yarn").drop(
        *(f".rope.scaling.yarn_{k}" for k in ("beta_fast", "truncate"))
    )
    assert reread(bare).spec == FEATURES["yarn"].spec


def test_an_edited_standard_key_wins_over_ours(target, reread):
    file = draft_gguf(target, replace(PLAIN, rope=Rope(32, 1234.56789012)))
    assert reread(file).spec.rope.theta == 1234.56789012
    assert reread(file.key(".rope.freq_base", 1e4)).spec.rope.theta == 1e4


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda g: g.key("dflash_gguf.format_version", 3), "Upgrade dflash-gguf"),
        (lambda g: g.key("general.architecture", "qwen3"), "qwen3 draft is in an unsupported"),
        (lambda g: g.key("general.architecture", "dspark"), "unsupported dialect"),
        (lambda g: g.drop(".target_layers", "enc.output_norm.weight"), "none of the known"),
        (lambda g: g.key(".attention.kv_lora_rank", 512), "MLA backbone"),
        (lambda g: g.tensor("log_snr_fc1.weight", (64, 128)), "log-SNR.*does not implement"),
        (lambda g: g.drop("fc.weight"), "fc.weight is missing.*dflash-gguf validate"),
    ],
)
def test_open_draft_refuses_by_name(edit, message, target, reread):
    with pytest.raises(DFlashError, match=message):
        reread(edit(draft_gguf(target)))
