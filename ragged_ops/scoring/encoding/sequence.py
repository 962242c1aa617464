"""A sequence of token ids, and the masks that say which are padding, which are scored, and where sequences start."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, pairwise
from reprlib import repr as brief
from typing import Any

from ragged_ops.scoring.layouts.example import Example
from ragged_ops.scoring.records import RecordError

MAX_TEXT = 4_000_000
IGNORED_LABEL = -100


@dataclass(frozen=True)
class Tokens:
    """A sequence to score."""

    ids: list[int]
    scored: Sequence[int]
    """The positions of the scored tokens, ascending. Never 0: nothing predicts the first token."""
    flags: tuple[str, ...] = ()
    """Each is set to true in the record's scores."""
    breaks: tuple[int, ...] = ()
    """Where `ids` starts afresh, if it holds several sequences end to end."""
    spaces_start: int | None = None
    """The first token that holds any of a text prompt's trailing spaces."""

    def sequences(self) -> list["Tokens"]:
        if not self.breaks:
            return [self]
        return [
            Tokens(self.ids[start:end], [position - start for position in self.scored if start <= position < end])
            for start, end in pairwise((0, *self.breaks, len(self.ids)))
        ]


def real_tokens(example: Example) -> list[bool]:
    """Which of the ids that are given, the prompt's and then the completion's, are not padding."""
    parts = [len(part) for part in (example.prompt, example.completion) if isinstance(part, tuple)]
    first, size = parts[0], sum(parts)
    if example.length is not None and example.length > size:
        raise RecordError(f"length is {example.length}, but there are only {size} token ids")
    real = [example.length is None or position < example.length for position in range(size)]
    prompt_mask = example.prompt_mask if isinstance(example.prompt, tuple) else None
    for name, mask, sizes in (
        ("attention_mask", example.attention_mask, {first, size}),
        ("prompt_mask", prompt_mask, {first}),
    ):
        if mask is not None:
            if len(mask) not in sizes or any(value not in (0, 1) for value in mask):
                counts = " or ".join(map(str, sorted(sizes)))
                raise RecordError(f"{name} must be a 0 or a 1 for each of {counts} token ids, not {brief(mask)}")
            real[: len(mask)] = [kept and bool(value) for kept, value in zip(real, mask, strict=False)]
    return real


def by_position(example: Example, name: str, values: list[Any], size: int, tail: int) -> dict[int, Any]:
    """A list that covers a sequence of `size` tokens or its completion, padded or not, by position in the sequence.

    `tail` is the completion's length, unless the example gives it.
    """
    has_ids = isinstance(example.completion, tuple)
    real = real_tokens(example) if has_ids and isinstance(example.prompt, tuple | None) else [True] * size
    if has_own_ids := has_ids and example.prompt is not None:
        tail = len(example.completion)
    elif has_ids and example.prompt_length is not None:
        tail = size - example.prompt_length
    if len(values) == len(real) or (len(values) == tail and has_own_ids):
        values = list(compress(values, real[len(real) - len(values) :]))
    elif len(values) not in (size, tail):
        raise RecordError(f"{name} has {len(values)} values, for a completion of {tail} tokens in {size}")
    return dict(enumerate(values, size - len(values)))


def kept_positions(example: Example, ids: list[int], start: int) -> list[int]:
    """Those from `start` on that `loss_mask` keeps. It holds 0 and 1, or is labels: each token's id, or -100."""
    if example.loss_mask is None:
        return list(range(start, len(ids)))
    mask = by_position(example, "loss_mask", example.loss_mask, len(ids), len(ids))
    if all(value in (0, 1) for value in mask.values()):
        return [position for position, value in mask.items() if value and position >= start]
    for position, value in mask.items():
        if value not in (IGNORED_LABEL, ids[position]):
            raise RecordError(f"loss_mask must hold 0 and 1, or each token's own id and -100; got {brief(value)}")
    return [position for position, value in mask.items() if value != IGNORED_LABEL and position >= start]


def breaks_of(example: Example, size: int) -> tuple[int, ...]:
    """Where a row that holds several sequences starts afresh, by its `seq_lengths` or `position_ids`."""
    if (lengths := example.seq_lengths) is not None:
        if sum(lengths) != size or any(length < 1 for length in lengths):
            raise RecordError(f"seq_lengths must be positive and add up to the {size} tokens, not {brief(lengths)}")
        return tuple(accumulate(lengths[:-1]))
    if example.position_ids is None:
        return ()
    positions = by_position(example, "position_ids", example.position_ids, size, size)
    counted = 0
    for index in range(size):
        if positions.get(index) not in (0, counted):
            raise RecordError(f"position_ids must count from 0 in each sequence, not {brief([*positions.values()])}")
        counted = positions[index] + 1
    return tuple(index for index in range(1, size) if positions[index] == 0)
