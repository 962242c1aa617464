"""The order in which a job's logits are made: a tile at a time by the `Driver`, or as `whole_rows`.

Checks of values, ignored rows, supports and shards are handled here, for every op.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from math import inf

import torch
from torch import Tensor

from ragged_ops.checks import require_of_rows
from ragged_ops.vocab.edits import Edits
from ragged_ops.vocab.kernels import Kernels, kernels_for, reduce_by_tiles
from ragged_ops.vocab.logits import ALL, Index, Logits, Rows, spans
from ragged_ops.vocab.projection import gathered, projected, tile_buffer, values_at
from ragged_ops.vocab.reduction import Job, Reduction, ReductionT
from ragged_ops.vocab.shard import VocabShard, gather_agreeing
from ragged_ops.vocab.support import CROWDED, WIDE_FROM, Support, SupportEntries

MIB = 2**20


class Driver:
    """A job on a backend's kernels. A reduction's `run` takes these steps."""

    def __init__(self, kernels: Kernels, job: Job) -> None:
        self.backend = kernels
        self.kernels = kernels_for(kernels, job.reduction, job.sides)
        self.job = job
        self.sides = [_own_columns(side, job.shard) for side in job.sides]
        self.live: Tensor | None = None
        """False for ignored rows. None: there are none."""
        self.keys: Tensor | None = None
        """The entries of the support."""

    def forward(self) -> Tensor:
        """The `data` of the job's finished state."""
        job, support = self.job, self.job.support
        if support is None or not self.backend.may_wait(support.ids) or len(support.ids) <= WIDE_FROM:
            return job.reduction.run(self)
        # Each row's own length decides its way, so that its bits do not depend on the others.
        is_wide = support.lengths() > max(job.vocab_size // CROWDED, WIDE_FROM)
        if not is_wide.any():
            return job.reduction.run(self)
        self.check(with_support=False)
        is_wide = is_wide if self.live is None else is_wide & self.live
        wide, narrow = is_wide.nonzero()[:, 0], (~is_wide).nonzero()[:, 0]
        step = self.over(job.reduction.select(wide), self.masked(wide, [side.select(wide) for side in self.sides]))
        step.job.support = None
        parts = [step.forward()]
        if len(narrow):
            step = self.over(job.reduction.select(narrow), [side.select(narrow) for side in self.sides])
            offsets = torch.nn.functional.pad(support.lengths()[narrow].cumsum(0), (1, 0))
            step.job.support = Support(torch.cat(support.runs(narrow)), offsets)
            parts.append(step.job.reduction.run(step))
        return torch.cat(parts)[torch.cat([wide, narrow]).argsort()]

    def masked(self, rows: Tensor, sides: Sequence[Logits]) -> list[Logits]:
        """Sides with every token outside these rows' supports banned, as by a grammar."""
        assert self.job.support is not None
        allowed = self.job.support.bitmask(self.backend, rows, self.job.vocab_size)
        return [replace(side, edits=(side.edits or Edits()).within(allowed)) for side in sides]

    def over(self, reduction: Reduction, sides: Sequence[Logits]) -> "Driver":
        """A driver for one step of this job: any reduction, over logits that are made from our `sides`."""
        step = copy(self)
        step.job, step.sides = replace(self.job, reduction=reduction, sides=tuple(sides)), list(sides)
        step.kernels, step.live = kernels_for(self.backend, reduction, sides), None
        return step

    def start(self, reduction: ReductionT) -> ReductionT:
        """Check the job's values, and give an empty state."""
        width, dtype = reduction.layout(self.job)
        state = reduction.with_data(torch.zeros(self.job.rows, width, dtype=dtype, device=self.job.device))
        state.clear()
        try:
            self.check()
        except ValueError:
            self.exchange(state, failed=True)  # the other ranks are waiting in it
            raise
        return state

    def check(self, with_support: bool = True) -> None:
        job = self.job
        self.live = job.reduction.live_rows(job.vocab_size, self.backend.may_wait(job.sides[0].x.table))
        for side in job.sides:
            if isinstance(temperature := side.temperature, Tensor):
                valid = (temperature > 0) & (temperature < inf)
                require_of_rows(valid, "temperature must be positive and finite", temperature)
        if job.support and with_support:
            self.keys = job.support.sorted_keys(job.rows, job.vocab_size, self.live)

    def reduce(self, state: Reduction) -> None:
        """One pass over the whole vocabulary."""
        self.fold(state)
        self.exchange(state)

    def fold(self, state: Reduction) -> None:
        """One pass over this rank's columns."""
        if self.keys is not None:
            if kept := self.kept():
                state.fold(kept)
            return
        part, sides, rows = self.without_ignored(state, self.sides)
        if sides[0].adapter is None and sides[-1].adapter is None:
            self.kernels.reduce(part, sides)
        else:
            reduce_by_tiles(self.kernels, part, sides)
        if rows is not None:
            state.data[rows] = part.data

    def exchange(self, state: Reduction, failed: bool = False) -> None:
        """Merge every rank's state, in one collective and in rank order, so that all get the same bits."""
        if self.job.shard is None:
            return
        fields = [each for each in vars(self.job.reduction).values() if isinstance(each, Tensor | int | float)]
        first, *others = gather_agreeing(self.job.shard, state.data, self.sides, fields, self.live, failed)
        state.data.copy_(first)
        for other in others:
            state.merge(other, [side.sharpness for side in self.sides])

    def without_ignored(
        self, state: ReductionT, sides: Sequence[Logits]
    ) -> tuple[ReductionT, Sequence[Logits], Tensor | None]:
        """The state and sides that the kernels work on, and which rows those are (None: all)."""
        if self.live is None:
            return state, sides, None
        if not self.backend.may_wait(self.live):
            return state, [replace(side, live=self.live) for side in sides], None
        rows = self.live.nonzero().flatten()
        return state.select(rows), [side.select(rows) for side in sides], rows

    def kept(self) -> list[SupportEntries]:
        """Each side's entries of the support, unless there are none."""
        job, keys = self.job, self.keys
        if keys is None or job.support is None or not (len(keys) and job.rows and self.sides[0].width):
            return []
        return [SupportEntries(self.backend, side, keys, job.vocab_size) for side in self.sides]

    def single_column(self, ids: Tensor) -> tuple[Logits, Tensor] | None:
        """Logits of width 1 with the bits that a pass gives each row's id, and the ids (of this rank) that they hold.

        None if only a whole pass can give those bits.
        """
        (side,) = self.sides
        exact = side.weight is None or (side.adapter is None and self.backend.exact_dots())
        if self.keys is not None or side.edits is not None or not side.width or not exact:
            return None
        rows = torch.arange(self.job.rows, device=self.job.device)
        columns = (ids - side.start).clamp(0, side.width - 1)
        raw = values_at(self.backend, side, rows, columns)
        raw = raw if side.bias is None else raw + side.bias[columns].to(raw.dtype)
        mask = side.mask and Rows(side.mask.table[side.mask.locate(rows), columns][:, None])
        return replace(side, x=Rows(raw[:, None]), weight=None, bias=None, mask=mask, start=0), columns + side.start


def _own_columns(side: Logits, shard: VocabShard | None) -> Logits:
    """The side in two dimensions, without a shard's padding, and with the mask cut to match."""
    if shard is None and side.mask is None and side.x.table.ndim == 2:
        return side
    side = replace(side, x=side.x.flat(), mask=side.mask and side.mask.flat())
    if shard is None:
        return side
    mask = side.mask and side.mask.select(ALL, slice(shard.start, None))
    return replace(side, mask=mask, start=shard.start).select(ALL, slice(shard.num_tokens))


@dataclass(slots=True)
class Block:
    rows: Index
    """Which of the job's rows these are."""
    place: slice
    """Where they lie among the rows that are not ignored."""
    inputs: Sequence[Logits]
    """Each side's recipe, with its hidden states in hand."""
    logits: Sequence[Logits]
    """The same, projected. The next block overwrites them."""


def even_spans(total: int, most: int) -> list[slice]:
    """As few spans as `most` allows, of one size: a short last one would read the whole weight for little."""
    return spans(total, -(-total // max(-(-total // max(most, 1)), 1)))


def widest(job: Job) -> int:
    """The most columns that any rank holds. Sizes follow from it, so that all ranks take the same steps."""
    return max(job.shard.sizes) if job.shard else job.vocab_size


def whole_rows(driver: Driver, state: Reduction, memory: float) -> Iterator[Block]:
    """The rows of a job that has just started, in blocks whose logits take at most `memory` bytes, or one row."""
    driver.exchange(state)  # it shows that the ranks agree, which projected logits cannot
    if driver.keys is not None:  # a support's logits are few, and are never projected whole
        yield Block(ALL, ALL, driver.sides, driver.sides)
        return
    kernels, (_, sides, live) = driver.kernels, driver.without_ignored(state, driver.sides)
    count = sides[0].x.count
    row_bytes = widest(driver.job) * sum(side.dtype.itemsize for side in sides if side.weight is not None)
    places = even_spans(count, int(memory // row_bytes) if row_bytes else count)
    buffers = [tile_buffer(kernels.matmuls, side, places[0].stop, side.width, side.dtype) for side in sides if places]
    for place in places:
        inputs, logits = [gathered(side.select(place)) for side in sides], []
        for side, buffer in zip(inputs, buffers, strict=True):
            if buffer is not None:
                at_once = driver.backend.projects and side.adapter is None  # such a kernel tiles for itself
                for columns in spans(side.width, side.width if at_once else kernels.tile_shape([side], False)[1]):
                    projected(kernels.matmuls, side.select(ALL, columns), buffer[:, columns])
                side = replace(side, x=Rows(buffer[: side.x.count, : side.width]), weight=None, adapter=None)
            logits.append(side)
        yield Block(place if live is None else live[place], place, inputs, logits)
