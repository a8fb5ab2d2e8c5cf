"""GGUFs that are no model, with the keys and tensor names that llama.cpp's tools give them."""

from .gguf_edit import Gguf

ARCHITECTURE = "general.architecture"


def _as(target, architecture):
    """`target` under another architecture's name."""
    file = Gguf.read(target)
    old = file.entries[ARCHITECTURE].value + "."
    file.entries = {k.replace(old, f"{architecture}.", 1): v for k, v in file.entries.items()}
    return file.key(ARCHITECTURE, architecture)


def _bare(architecture, tensor):
    return Gguf().key(ARCHITECTURE, architecture).tensor(tensor, (4, 64))


# By name: the role that `inspect` gives it, the words that errors call it by, and its maker.
OTHERS = {
    "a fork's mtp": ("mtp-head", "an MTP head in a fork's", lambda t: _as(t, "gemma4_mtp")),
    "a fork's eagle": ("eagle-head", "an EAGLE head in a fork's", lambda t: _as(t, "eagle")),
    "mmproj": ("mmproj", "a multimodal projector", lambda _: _bare("clip", "mm.0.weight")),
    "lora": (
        "lora",
        "a LoRA adapter",
        lambda _: _bare("llama", "blk.0.attn_q.weight.lora_a").key("general.type", "adapter"),
    ),
    "control vector": (
        "control-vector",
        "a control vector",
        lambda _: _bare("controlvector", "direction.1"),
    ),
    "imatrix": (
        "imatrix",
        "an importance matrix",
        lambda _: Gguf().key("general.type", "imatrix").tensor("output.weight.in_sum2", (64,)),
    ),
    "vocab": ("vocabulary", "a vocabulary", lambda t: Gguf(Gguf.read(t).entries)),
    "ple": (
        "per-layer-embedding",
        "a model's per-layer embedding",
        lambda _: _bare("gemma4", "per_layer_token_embd.weight"),
    ),
}
