"""GGUFs that are no model, with the keys and tensor names that llama.cpp's tools give them."""

from .gguf_edit import Gguf

ARCHITECTURE = "general.architecture"


def with_mtp_head(target):
    """The model at `target` with a prediction layer after its last."""
    file = Gguf.read(target)
    architecture = file.entries[ARCHITECTURE].value
    count = file.entries[f"{architecture}.block_count"].value
    for name, tensor in list(file.tensors.items()):
        if name.startswith(f"blk.{count - 1}."):
            file.tensors[name.replace(f"blk.{count - 1}.", f"blk.{count}.")] = tensor
    file.tensor(f"blk.{count}.nextn.eh_proj.weight", (64, 128))
    for norm in ("enorm", "hnorm", "shared_head_norm"):
        file.tensor(f"blk.{count}.nextn.{norm}.weight", (64,))
    return file.key(".block_count", count + 1).key(".nextn_predict_layers", 1)


def mtp_head(target):
    trunk = [name for name in Gguf.read(target).tensors if name.startswith("blk.")]
    return with_mtp_head(target).drop(*trunk)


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
    "mtp": ("mtp-head", "an MTP", mtp_head),
    "mtp without tables": (
        "mtp-head",
        "an MTP",
        lambda t: mtp_head(t).drop("token_embd.weight", "output.weight"),
    ),
    "assistant": (
        "mtp-head",
        "a Gemma 4 assistant",
        lambda t: _as(t, "gemma4-assistant").key(".nextn_predict_layers", 4),
    ),
    "eagle3": (
        "eagle-head",
        "an EAGLE-3 head",
        lambda t: _as(t, "eagle3").key(".target_layers", [1, 2, 3], "INT32"),
    ),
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
