"""Runs a job on a backend's kernels: checks of values, ignored rows, supports and shards are handled here, once."""

from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from ragged_ops.checks import require
from ragged_ops.vocab.divergence import Divergence
from ragged_ops.vocab.job import Job
from ragged_ops.vocab.kernels import Kernels
from ragged_ops.vocab.logits import ALL, Gradients, Logits, Rows
from ragged_ops.vocab.parallel import VocabShard, all_reduce, gather_agreeing
from ragged_ops.vocab.stats import PICKED, State, Stats
from ragged_ops.vocab.support import Kept, differentiate_kept, raw_logits
from ragged_ops.vocab.unembedded import Unembedded

FEW_TARGETS = 64
"""Up to here, Python checks targets sooner than PyTorch can dispatch."""


class Driver:
    """One forward or backward of a job."""

    def __init__(self, kernels: Kernels, job: Job) -> None:
        self.kernels, self.job = kernels, job
        self.sides = [_own_columns(side, job.shard) for side in job.sides]
        self.live: Tensor | None = None
        """False for ignored rows. None: there are none."""
        self.keys: Tensor | None = None

    def forward(self) -> Tensor:
        """The `data` of the job's finished state."""
        job = self.job
        if job.kind == "unembed":
            return self._unembed()
        state = self._state(None)
        try:
            self._check_values()
        except ValueError:
            if job.shard:
                self._exchange(state, job.shard, failed=True)  # the other ranks are waiting in it
            raise
        assert isinstance(state, Stats | Divergence)
        if isinstance(state, Stats) and "rank" in job.outputs:
            state.pivot = self._target_logits(state)
        self._reduce(state)
        if job.shard:
            self._exchange(state, job.shard)
        if isinstance(state, Stats) and self.live is not None:
            state.ignore(~self.live)
        return state.data

    def backward(self, data: Tensor, upstream: Tensor, wanted: list[bool]) -> list[Tensor]:
        """The wanted gradients among each side's x, weight and bias, in that order."""
        job, shard = self.job, self.job.shard
        self._check_values()
        if shard and job.gather:
            upstream = upstream[:, shard.start : shard.start + shard.num_tokens]
        state, sides, rows = self._state(data), self.sides, None
        if self.keys is None:
            state, sides, rows = self._without_ignored(state)
            upstream = upstream if rows is None else upstream[rows]
        results, grads = [], []
        for number, side in enumerate(job.sides):
            whole, views = self._allocate(side, wanted[3 * number : 3 * number + 3], rows)
            results.append(whole)
            grads.append(views)
        if self.keys is None:
            self.kernels.differentiate(state, upstream, sides, grads)
        elif kept := self._kept():
            differentiate_kept(state, upstream, kept, grads)

        hidden = [
            (Rows(whole[0].view(-1, whole[0].shape[-1]), side.x.index), grad.x.table)
            for side, whole, grad in zip(job.sides, results, grads, strict=True)
            if side.weight is not None and whole[0] is not None and grad.x is not None
        ]
        if shard and shard.reduce_hidden_grad and hidden:
            all_reduce(shard, [total for _, total in hidden])
        for destination, total in hidden:
            (destination if rows is None else destination.select(rows)).write(total)
        return [grad for whole in results for grad in whole if grad is not None]

    def _check_values(self) -> None:
        job, vocab_size = self.job, self.job.vocab_size
        for side in job.sides:
            if isinstance(temperature := side.temperature, Tensor):
                require((temperature > 0) & (temperature < inf), "temperature must be positive and finite", temperature)
        if (targets := job.targets) is not None and not self._all_plain(targets):
            self.live = targets != job.ignore_index
            valid = ~self.live | ((targets >= 0) & (targets < vocab_size))
            require(valid, f"targets must lie in [0, {vocab_size}) or equal ignore_index ({job.ignore_index})", targets)
        if (ids := job.score_ids) is not None:
            valid = (ids >= -1) & (ids < vocab_size)
            valid = valid if self.live is None else valid | ~self.live[:, None]
            require(valid, f"score_ids must lie in [0, {vocab_size}) or be -1", ids)
        if job.support:
            self.keys = job.support.keys(job.rows, vocab_size, self.live)

    def _all_plain(self, targets: Tensor) -> bool:
        """Whether every target is known to be a token, and none ignored."""
        if not self.kernels.may_wait(targets):
            return False
        values = targets.tolist() if targets.shape[0] <= FEW_TARGETS else [int(end) for end in targets.aminmax()]
        low, high = min(values, default=0), max(values, default=0)
        return bool(low >= 0 and high < self.job.vocab_size and not low <= self.job.ignore_index <= high)

    def _state(self, data: Tensor | None) -> State:
        """The job's state around `data`, or empty."""
        job = self.job
        if job.kind == "unembed":
            assert data is not None
            return Unembedded(data, self.sides[0].start)
        if job.kind == "kl":
            return Divergence(Divergence.empty(job.rows, job.device) if data is None else data)
        ids = None if job.targets is None else job.targets.unsqueeze(1)
        if job.score_ids is not None:
            ids = job.score_ids if ids is None else torch.cat([ids, job.score_ids], 1)
        moments = "mean_logit" in job.outputs or "log_sum_sq_probs" in job.outputs
        data = Stats.empty(job.rows, job.picks, job.best, job.device) if data is None else data
        return Stats(data, ids, job.best, "entropy" in job.outputs, moments)

    def _without_ignored(self, state: State) -> tuple[State, list[Logits], Tensor | None]:
        """The state and sides that the kernels work on, and which rows those are (None: all)."""
        if self.live is None:
            return state, self.sides, None
        if not self.kernels.may_wait(self.live):
            return state, [replace(side, live=self.live) for side in self.sides], None
        rows = self.live.nonzero().flatten()
        return state.select(rows), [side.select(rows) for side in self.sides], rows

    def _kept(self) -> list[Kept]:
        if self.keys is None or not (len(self.keys) and self.job.rows and self.sides[0].width):
            return []
        return [Kept(self.kernels, side, self.keys, self.job.vocab_size) for side in self.sides]

    def _reduce(self, state: State) -> None:
        if self.keys is not None:
            if kept := self._kept():
                state.fold(kept)
            return
        part, sides, rows = self._without_ignored(state)
        self.kernels.reduce(part, sides)
        if rows is not None:
            state.data[rows] = part.data

    def _target_logits(self, stats: Stats) -> Tensor:
        """Each target's y, with the very bits that the pass will compare it with."""
        job, (side,) = self.job, self.sides
        assert job.targets is not None
        assert stats.ids is not None
        # It asks all that the pass will, so that a backend answers both with the same kernel.
        probe = replace(stats, data=stats.data.clone(), pivot=stats.data.new_zeros(job.rows))
        if self.keys is not None or not side.width or not (side.weight is None or self.kernels.exact_dots(job.rows)):
            self._reduce(probe)
        else:  # a pass over one column, which holds each row's target
            rows = torch.arange(job.rows, device=job.device)
            columns = (job.targets - side.start).clamp(0, side.width - 1)
            raw = raw_logits(self.kernels, side, rows, columns)
            raw = raw if side.bias is None else raw + side.bias[columns].to(raw.dtype)
            mask = side.mask and Rows(side.mask.table[side.mask.locate(rows), columns][:, None])
            column = replace(side, x=Rows(raw[:, None]), weight=None, bias=None, mask=mask, start=0)
            self.kernels.reduce(replace(probe, ids=stats.ids - side.start - columns[:, None]), [column])
        if job.shard:
            self._exchange(probe, job.shard)
        return probe.data[:, PICKED].clone()

    def _exchange(self, state: State, shard: VocabShard, failed: bool = False) -> None:
        """Merge every rank's state, in one collective and in rank order, so that all get the same bits."""
        assert isinstance(state, Stats | Divergence)
        first, *others = gather_agreeing(shard, state.data, self.sides, self.job.targets, failed)
        state.data.copy_(first)
        for other in others:
            state.merge(other, [side.sharpness for side in self.sides])

    def _unembed(self) -> Tensor:
        job, shard, (side,) = self.job, self.job.shard, self.sides
        self._check_values()
        width = max(shard.sizes) if shard and job.gather else job.sides[0].width
        logits = self.kernels.empty((job.rows, width), side.dtype, job.device)
        logits[:, side.width :] = -inf
        self.kernels.reduce(self._state(logits), self.sides)
        if not (shard and job.gather):
            return logits
        parts = [
            part[:, :size] for part, size in zip(gather_agreeing(shard, logits, self.sides), shard.sizes, strict=True)
        ]
        return torch.cat(parts, 1)[:, : job.vocab_size].contiguous()

    def _allocate(self, side: Logits, wanted: list[bool], rows: Tensor | None) -> tuple[list[Tensor | None], Gradients]:
        """Gradients shaped like the side's x, weight and bias, and the parts of them that the kernels write."""
        tokens = self.job.shard.num_tokens if self.job.shard else side.width
        x, weight, bias = whole = [
            self.kernels.empty(tensor.shape, tensor.dtype, tensor.device) if needed and tensor is not None else None
            for tensor, needed in zip((side.x.table, side.weight, side.bias), wanted, strict=True)
        ]
        for grad in (weight, bias):
            if grad is not None:
                grad[0 if self.keys is not None else tokens :].zero_()
        views = Gradients(None, None if weight is None else weight[:tokens], None if bias is None else bias[:tokens])
        if x is None:
            return whole, views
        if side.weight is not None:
            x.zero_()
            views.x = Rows(x.new_zeros(side.x.count if rows is None else len(rows), x.shape[-1], dtype=side.dtype))
            return whole, views
        table = x.view(x.shape[:-1].numel(), x.shape[-1])
        views.x = Rows(table, side.x.index).select(ALL if rows is None else rows, slice(tokens))
        table[:, 0 if self.keys is not None or views.x.index is not None else tokens :].zero_()
        return whole, views


def _own_columns(side: Logits, shard: VocabShard | None) -> Logits:
    """The side in two dimensions, without a shard's padding, and with the mask cut to match."""
    if shard is None and side.mask is None and side.x.table.ndim == 2:
        return side
    side = replace(side, x=side.x.flat(), mask=side.mask and side.mask.flat())
    if shard is None:
        return side
    mask = side.mask and side.mask.select(ALL, slice(shard.start, None))
    return replace(side, mask=mask, start=shard.start).select(ALL, slice(shard.num_tokens))
