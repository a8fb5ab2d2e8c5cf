"""What each engine makes of a target, whatever the draft's file is like."""

from collections.abc import Iterable, Iterator

from ..formats.draft.dialects.lucebox import scales_like_gemma
from ..formats.draft.spec import DraftSpec
from ..formats.gguf.header import TensorInfo
from ..formats.target.file import TargetFile
from .findings import BUUN, IK, LLAMA_CPP, LUCEBOX, Reason

# The pinned ggml's types that each fork lacks, or numbers otherwise.
_MISSING_TYPES = {
    IK: ("TQ1_0", "TQ2_0", "NVFP4", "Q2_0", "F8_E4M3"),
    BUUN: ("Q2_0", "F8_E4M3"),
    LUCEBOX: ("Q2_0", "F8_E4M3"),
}
# lucebox's back ends that take a draft, by target architecture, and the mask id built into each.
_LUCEBOX_MASKS = {"qwen35": 248070, "qwen35moe": 248070, "gemma4": 4, "laguna": 12}
_LUCEBOX_WITHOUT_DRAFT = ("qwen3", "deepseek4")
_LUCEBOX_WINDOW = 2048
_LUCEBOX_QWEN_CAPTURES = 5
_LUCEBOX_LAGUNA_LAYERS = 40


def target_reasons(engine: str, spec: DraftSpec, target: TargetFile | None) -> Iterator[Reason]:
    """Why `engine` would refuse this pair, or compute something else."""
    if engine == LUCEBOX:
        yield from _lucebox_reasons(spec, target)
    if target is None:
        return
    if engine == LLAMA_CPP:
        if not target.has_layer_taps:
            yield "refused", f"it cannot capture the layers of a {target.architecture} target"
        elif target.layer_count - 1 in spec.target_layer_ids and not target.has_last_layer_tap:
            yield "refused", f"it cannot capture the last layer of a {target.architecture} target"
    yield from model_reasons(engine, target, "target")


def model_reasons(engine: str, model: TargetFile, role: str) -> Iterator[Reason]:
    """Why `engine` would not load an ordinary model."""
    if engine in (IK, BUUN, LUCEBOX) and model.has_fused_gates:
        yield "refused", f"it does not load a {role} with fused attn_qkv_gate tensors"
    if engine in (IK, BUUN) and model.head.scale:
        yield "refused", f"it does not load a {role} whose head has a scale"
    yield from type_reasons(engine, model.tensors.values(), role)


def type_reasons(engine: str, tensors: Iterable[TensorInfo], owner: str) -> Iterator[Reason]:
    """A refusal for each type among `tensors` that `engine` lacks."""
    used = {tensor.type.name for tensor in tensors}
    for name in _MISSING_TYPES.get(engine, ()):
        if name in used:
            yield "refused", f"it lacks the {owner}'s tensor type {name}"


def _lucebox_reasons(spec: DraftSpec, target: TargetFile | None) -> Iterator[Reason]:
    masks = set(_LUCEBOX_MASKS.values())
    if target and target.architecture in _LUCEBOX_WITHOUT_DRAFT:
        yield "refused", f"it ignores the draft for a {target.architecture} target"
    elif target and target.architecture not in _LUCEBOX_MASKS:
        yield "refused", f"it does not start on a {target.architecture} target"
    elif target:
        masks = {_LUCEBOX_MASKS[target.architecture]}
        yield from (("refused", text) for text in _lucebox_refusals(spec, target))
        yield from (("degraded", text) for text in _lucebox_departures(spec, target))
    if spec.mask_token_id not in masks:
        yield "degraded", f"it uses a built-in mask id, not {spec.mask_token_id}"


def _lucebox_refusals(spec: DraftSpec, target: TargetFile) -> Iterator[str]:
    is_qwen = target.architecture.startswith("qwen")
    if len(target.paths) > 1:
        yield "it does not load a split target"
    if target.architecture != "gemma4" and target.head.name == target.embedding.name:
        yield f"it does not load a {target.architecture} target with a tied head"
    if is_qwen and target.has_prediction_layers:
        yield "it does not load a target with an MTP layer; llama.cpp's converter has --no-mtp"
    if is_qwen and len(spec.target_layer_ids) != _LUCEBOX_QWEN_CAPTURES:
        yield f"it captures {_LUCEBOX_QWEN_CAPTURES} layers, not {len(spec.target_layer_ids)}"
    if target.architecture == "laguna" and target.layer_count > _LUCEBOX_LAGUNA_LAYERS:
        yield f"it does not load a laguna target of over {_LUCEBOX_LAGUNA_LAYERS} layers"


def _lucebox_departures(spec: DraftSpec, target: TargetFile) -> Iterator[str]:
    if (built_in := _lucebox_layers(spec, target)) != spec.target_layer_ids:
        yield f"it captures layers {built_in}, not {spec.target_layer_ids}"
    if target.architecture in ("gemma4", "laguna"):
        *others, last = (layer.window for layer in spec.layers)
        if set(others) - {_LUCEBOX_WINDOW} or last not in (None, _LUCEBOX_WINDOW):
            yield f"it forces a window of {_LUCEBOX_WINDOW} on every layer but a full last one"
    if (target.architecture == "gemma4") != scales_like_gemma(spec):
        yield "it scales the embedding for a gemma4 target, and for no other"


def _lucebox_layers(spec: DraftSpec, target: TargetFile) -> tuple[int, ...]:
    """The layers that lucebox captures. Only for Laguna are they the file's."""
    depth, gaps = target.layer_count, len(spec.target_layer_ids) - 1
    if target.architecture == "laguna":
        return spec.target_layer_ids
    if target.architecture != "gemma4":
        return tuple(1 + k * ((depth - 2) // 4) for k in range(_LUCEBOX_QWEN_CAPTURES))
    if not gaps:  # It divides by zero.
        return ()
    # The authors' even spread, but C++ rounds a half up where Python rounds it to even.
    return tuple(1 + (2 * k * (depth - 4) + gaps) // (2 * gaps) for k in range(gaps + 1))
