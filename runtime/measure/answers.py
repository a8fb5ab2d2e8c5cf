"""The target's answers that the live probe judges a draft by."""

from ...formats.errors import DFlashError
from ...formats.target.file import TargetFile
from ...formats.target.head import HeadFile
from ..checks import native_errors
from ..loading.load import load_alone
from ..options import THINKING, EngineConfig, Progress, Request
from ..target.model import LanguageModel
from ..text.job import prepare
from .replay import Recording, record
from .sample_prompts import PROMPTS

PROBE_FIX = "Validate it without --probe."
# Mostly what drafts are good at, since a slip can only show where there is something to lose.
# The later batches are answered only while some variant is undecided, or to compare drafts.
BATCHES = (
    (*PROMPTS["code"][:3], *PROMPTS["arithmetic"][:3], *PROMPTS["explanation"][:2]),
    (*PROMPTS["code"][3:], *PROMPTS["arithmetic"][3:]),
    (*PROMPTS["summary"], *PROMPTS["advice"], *PROMPTS["writing"]),
)
_TOKENS = 80
# Only a small gain is still undecided by then, and it takes more text to show.
_LATER_TOKENS = 240
_CONTEXT = 2048
# At first a block starts only this often, which settles all but the closest variants.
SPARSE = 4
_LEAST_BLOCKS = 24


class Answers:
    """A loaded target that captures `layers`, and its answers so far. Every draft gets the same."""

    def __init__(
        self,
        target: TargetFile,
        layers: list[int],
        threads: int | None,
        progress: Progress,
        head: HeadFile | None = None,
    ) -> None:
        self.config = EngineConfig(
            context=max(2, min(_CONTEXT, target.context_length)), threads=threads
        )
        # The state that a head reads is not recorded.
        self.layers, self._progress = [layer for layer in layers if layer >= -1], progress
        self.target = load_alone(target, self.config, layers, head)
        self.batch_count = len(BATCHES)
        self._batches: dict[int, list[Recording]] = {}

    def batch(self, index: int) -> list[Recording]:
        """The answers to one of `BATCHES`, recorded when they are first needed."""
        if index not in self._batches:
            self._batches[index] = record_batch(self.target, self.layers, index, self._progress)
        return self._batches[index]

    def all(self) -> list[Recording]:
        """Those to every batch."""
        return [text for index in range(self.batch_count) for text in self.batch(index)]


def record_batch(
    target: LanguageModel, layers: list[int], batch: int, progress: Progress
) -> list[Recording]:
    """The answers to those prompts of one of `BATCHES` that fit the context."""
    file, texts = target.file, []
    # Most drafts are trained on answers without thinking.
    options = {THINKING: False} if file.template_mentions(THINKING) else None
    for done, prompt in enumerate(BATCHES[batch], 1):
        request = Request(prompt, raw=file.chat_template is None, template_options=options)
        try:
            job = prepare(target, request)
        except DFlashError as error:
            if error.subject != "prompt":
                raise
        else:
            limit = min(_LATER_TOKENS if batch else _TOKENS, target.size - len(job.prompt))
            with native_errors(file.path, "running it", PROBE_FIX):
                texts.append(record(target, layers, job, limit))
        progress(done, len(BATCHES[batch]))
    if not batch and sum(len(text.anchors(SPARSE)) for text in texts) < _LEAST_BLOCKS:
        cause = "its answers to the built-in prompts are too short to judge a draft by"
        raise DFlashError(file.path, cause, "Try `dflash-gguf bench` on your own.")
    return texts
