"""The rows of a pass that are not a matter of price: prompt chunks, fixed widths and filler."""

from dataclasses import dataclass

from ..batch import Batch, Entry
from ..proposers.protocol import Guesses
from ..sequence import Sequence
from ..target.model import Segment
from .candidates import Sources


@dataclass(frozen=True)
class PassLimits:
    """What a pass of the target can hold."""

    # Rows in all, if any reads a prompt, and if none does.
    chunk: int
    outputs: int
    # Of one sequence under `auto`.
    guesses: int
    # A recurrent target rolls back only a pass in which all sequences have as many rows.
    equal_lengths: bool


def prompt_entries(sequences: list[Sequence], rows: int) -> Batch:
    """The next chunks of these prompts in their order, `rows` rows at most."""
    entries: Batch = []
    for sequence in sequences:
        assert sequence.slot
        start = len(sequence.slot.tokens)
        stops = [length for length in sequence.slot.save_at if length > start]
        end = min(start + rows, len(sequence.tokens), *stops)
        if end > start:
            outputs = end - start if sequence.scoring else 1
            segment = Segment(sequence.slot, sequence.tokens[start:end], outputs)
            entries.append(Entry(sequence, segment, is_prompt=True))
            rows -= end - start
    return entries


def fixed_chain(sequence: Sequence, guesses: Guesses | None, width: int) -> list[int]:
    """The plain algorithm: the anchor, then the likeliest guess after each row."""
    path: tuple[int, ...] = ()
    sources = Sources(guesses or (lambda _: []), None, width - 1, sequence.guide)
    while len(path) < sources.max_guesses and (candidates := sources.candidates(path)):
        path += (candidates[0][0],)
    return [sequence.tokens[-1], *path]


def verify_entries(chains: dict[Sequence, list[int]], limits: PassLimits) -> Batch:
    """An entry for each anchor with its guesses. With `equal_lengths` they are cut or filled."""
    longest = max(map(len, chains.values()), default=0)
    length = min(
        [
            longest,
            limits.outputs // max(len(chains), 1),
            *(sequence.free_cells for sequence in chains),
        ]
    )
    entries = []
    for sequence, tokens in chains.items():
        assert sequence.slot
        filler = 0
        if limits.equal_lengths:
            filler = max(length - len(tokens), 0)
            tokens = tokens[:length] + tokens[:1] * filler
        entries.append(Entry(sequence, Segment(sequence.slot, tokens, len(tokens)), filler=filler))
    return entries
