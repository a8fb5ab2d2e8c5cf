"""How each kind of draft becomes a proposer."""

from functools import singledispatch

from ...cython_ext.compute import Compute
from ...cython_ext.context import Context
from ...cython_ext.head_context import HeadContext
from ...cython_ext.model import Model
from ...formats.draft.file import DraftFile
from ...formats.target.file import TargetFile
from ...validate.kinds import DFlashDraft, Draft, HeadDraft, SmallModelDraft
from ..checks import RUNNING_FIX, native_errors
from ..options import EngineConfig
from ..proposers.dflash.model import DFlashModel
from ..proposers.dflash.proposer import DFlash
from ..proposers.dflash.weights import load_weights
from ..proposers.heads.assistant import Assistant
from ..proposers.heads.cached import CachedHead
from ..proposers.protocol import Proposer
from ..proposers.small_model.dense import load_small
from ..proposers.small_model.proposer import SmallModel
from ..proposers.small_model.retelling import Retelling
from ..proposers.small_model.text import DraftText, Excerpt
from ..target.model import LanguageModel
from ..target.trial_load import require_loadable

# In tokens: room for the start of a text, for its end and for guesses.
_LEAST_TEXT = 64


@singledispatch
def load_proposer(draft: Draft, target: LanguageModel, config: EngineConfig) -> Proposer:
    """`target` captures the draft's `taps`."""
    raise NotImplementedError(type(draft))


@load_proposer.register
def _dflash(draft: DFlashDraft, target: LanguageModel, config: EngineConfig) -> Proposer:
    model = load_dflash(
        target.compute, draft.file, target.file, target.context, config, target.size
    )
    return DFlash(model, target.context, draft.file.path)


@load_proposer.register
def _small_model(draft: SmallModelDraft, target: LanguageModel, config: EngineConfig) -> Proposer:
    file = draft.file
    size = min(target.size, max(min(config.draft_context, file.context_length), _LEAST_TEXT))
    model = load_small(target.compute, file, config, size)
    with native_errors(file.path, "running it", RUNNING_FIX):
        text: DraftText
        if draft.shares_tokens_with(target.file):
            text = Excerpt(file.vocab_size, target.file.vocab_size, size)
        else:
            text = Retelling(model, target.weights)
        return SmallModel(model, text, target.context)


@load_proposer.register
def _head(draft: HeadDraft, target: LanguageModel, config: EngineConfig) -> Proposer:
    file, taps, compute = draft.file, list(draft.taps(target.file)), target.compute
    require_loadable(target.file, taps, compute.threads, file)
    with native_errors(file.path, "loading the head", "Try --cache-type f16, or --draft none."):
        weights = target.weights
        if not file.inside:
            weights = Model(compute, file.paths, target.gpu_layers, with_head=True)
        # A sliding window needs a second sequence for each slot, as in a target.
        sequences = config.slots * (2 if weights.sliding and config.slots > 1 else 1)
        # libllama can switch one context between layers, but may then give each its own cells.
        contexts = [
            HeadContext(weights, target.context, file.kind, layer, sequences)
            for layer in range(file.trained_steps)
        ]
    return (Assistant if file.kind == "assistant" else CachedHead)(file, contexts, target, taps)


def load_dflash(
    compute: Compute,
    draft: DraftFile,
    target: TargetFile,
    target_context: Context | None,
    config: EngineConfig,
    size: int,
) -> DFlashModel:
    """A draft for texts of `size` tokens, which has run once."""
    with native_errors(draft.path, "loading it", "Check it with `dflash-gguf validate`."):
        weights = load_weights(compute, draft, target, target_context)
        model = DFlashModel(compute, draft.spec, weights, config, size)
        model.warm_up()
    return model
