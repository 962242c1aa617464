"""The small state to which a row of logits reduces. Tiles, threads and ranks all combine by its merge.

With d = z - max z and e = exp(d), over the tokens seen so far:

    MAX       max y            SUM    s = sum e         CENTRED  u = sum e d      SQUARES  sum e^2
    TOTAL     sum of finite y  COUNT  how many finite   GREATER  how many y exceed the pivot

then the y of the ids asked for, the k best y, and their ids. Every output is a formula of these and is unchanged by the
choice of MAX, so autograd differentiates the read-out, and a kernel sees only the gradient g of each column:

    dy = sharpness e (g_SUM + g_CENTRED (1 + d) + 2 g_SQUARES e) + g_TOTAL + the g of each column that holds this y
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import torch
from torch import Tensor

from ragged_ops.vocab.entries import Entries
from ragged_ops.vocab.logits import Index

MAX, SUM, CENTRED, SQUARES, TOTAL, COUNT, GREATER, PICKED = range(8)

UNDERFLOW = -1000.0
"""exp is 0 here even in float64. Clamping d to it keeps 0 * -inf out of the sums."""


def state_dtype(device: torch.device) -> torch.dtype:
    """Wide, so that neither merging nor the read-out adds error, and so that ids are exact."""
    return torch.float32 if device.type == "mps" else torch.float64


def recentre(old: Tensor, new: Tensor, sharpness: float | Tensor) -> Tensor:
    """How far d moves when a row's maximum goes from `old` to `new`. An empty state, whose sums are 0, stays."""
    return ((old - new) * sharpness).nan_to_num(0, 0, 0)


@dataclass(slots=True)
class State(ABC):
    """What a pass over the vocabulary accumulates: one row of `data` for each row of logits."""

    data: Tensor

    def select(self, rows: Index) -> Any:
        """Some rows: a view for a slice, otherwise a copy."""
        return replace(self, data=self.data[rows])

    @abstractmethod
    def fold(self, sides: Sequence[Entries]) -> None:
        """Take in more columns of the logits."""

    @abstractmethod
    def gradient(self, upstream: Tensor, sides: Sequence[Entries]) -> list[Tensor]:
        """Given the finished state and the gradient of its `data`, the gradient of each side's y."""


@dataclass(slots=True)
class Stats(State):
    """The state of log-prob, entropy and all that shares their pass. A column not asked for may hold anything."""

    ids: Tensor | None = None
    """`[rows, picks]` tokens whose y is wanted, the target first. A negative id is no token."""
    top_k: int = 0
    centred: bool = False
    """Whether CENTRED is wanted."""
    moments: bool = False
    """Whether SQUARES, TOTAL and COUNT are wanted."""
    pivot: Tensor | None = None
    """`[rows]` values of y, if GREATER is wanted."""

    @staticmethod
    def empty(rows: int, picks: int, top_k: int, device: torch.device) -> Tensor:
        data = torch.zeros(rows, PICKED + picks + 2 * top_k, dtype=state_dtype(device), device=device)
        data.select(1, MAX).fill_(-inf)
        if top_k:
            data[:, -2 * top_k : -top_k] = -inf
            data[:, -top_k:] = -1
        return data

    def select(self, rows: Index) -> "Stats":
        ids, pivot = (None if each is None else each[rows] for each in (self.ids, self.pivot))
        return Stats(self.data[rows], ids, self.top_k, self.centred, self.moments, pivot)

    def lists(self, data: Tensor) -> tuple[Tensor, ...]:
        """Views of the picked values, the best values and the best ids, in `data` or in its gradient."""
        best, ids = data.shape[1] - 2 * self.top_k, data.shape[1] - self.top_k
        return data[:, PICKED:best], data[:, best:ids], data[:, ids:]

    def ignore(self, rows: Tensor) -> None:
        """Give these rows the state from which every output reads as 0, and every id as -1."""
        neutral = self.data.new_zeros(self.data.shape[1])
        for column, value in ((SUM, 1), (SQUARES, 1), (COUNT, 1), (GREATER, -1)):
            neutral[column].fill_(value)
        neutral[len(neutral) - self.top_k :].fill_(-1)
        self.data = torch.where(rows[:, None], neutral, self.data)

    def merge(self, other: Tensor, sharpness: Sequence[float | Tensor]) -> None:
        """Take in the `data` of other columns of the same rows."""
        data = self.data
        maximum = torch.maximum(data[:, MAX], other[:, MAX])
        for part in (data, other):
            shift = recentre(part[:, MAX], maximum, sharpness[0])
            part[:, CENTRED] += shift * part[:, SUM]
            part[:, SUM : CENTRED + 1] *= shift.exp()[:, None]
            part[:, SQUARES] *= (2 * shift).exp()
        summed = slice(SUM, data.shape[1] - 2 * self.top_k)
        data[:, MAX] = maximum
        data[:, summed] += other[:, summed]
        if self.top_k:
            self.keep_best(*self.lists(other)[1:])

    def keep_best(self, values: Tensor, ids: Tensor) -> None:
        _, best, best_ids = self.lists(self.data)
        ids, by_id = torch.cat([best_ids, ids.to(best.dtype)], 1).sort()
        values, order = torch.cat([best, values.to(best.dtype)], 1).gather(1, by_id).sort(descending=True, stable=True)
        best.copy_(values[:, : self.top_k])
        best_ids.copy_(ids.gather(1, order[:, : self.top_k]).masked_fill(best == -inf, -1))

    def fold(self, sides: Sequence[Entries]) -> None:
        (entries,) = sides
        part = self.empty(len(self.data), 0 if self.ids is None else self.ids.shape[1], self.top_k, self.data.device)
        part[:, MAX] = maximum = entries.max()
        centred = entries.centred(maximum).clamp_(min=UNDERFLOW)
        exps = centred.exp()
        part[:, SUM] = entries.sum(exps)
        if self.centred:
            part[:, CENTRED] = entries.sum(centred.mul_(exps))
        if self.moments:
            allowed = entries.y != -inf
            part[:, SQUARES] = entries.sum(exps.square_())
            part[:, TOTAL] = entries.sum(entries.y.where(allowed, 0))
            part[:, COUNT] = entries.sum(allowed)
        if self.pivot is not None:
            part[:, GREATER] = entries.sum(entries.y > entries.spread(self.pivot))
        if self.ids is not None:
            self.lists(part)[0].copy_(entries.pick(self.ids))
        if self.top_k:
            replace(self, data=part).keep_best(*entries.top(self.top_k))
        self.merge(part, [entries.row_sharpness])

    def gradient(self, upstream: Tensor, sides: Sequence[Entries]) -> list[Tensor]:
        (entries,) = sides
        of_sum, of_centred, of_squares = (upstream[:, c] * entries.row_sharpness for c in (SUM, CENTRED, SQUARES))
        centred = entries.centred(self.data[:, MAX]).clamp_(min=UNDERFLOW)
        exps = centred.exp()
        factor = entries.spread(of_sum + of_centred)
        if self.centred:
            factor = centred.mul_(entries.spread(of_centred)).add_(factor)
        if self.moments:
            factor = factor + exps * entries.spread(2 * of_squares)
        grad = exps.mul_(factor)
        if self.moments:
            grad += entries.spread(upstream[:, TOTAL])
        of_picked, of_best, _ = self.lists(upstream)
        for ids, weights in ((self.ids, of_picked), (self.lists(self.data)[2].long(), of_best)):
            if ids is not None and ids.numel():
                places, found = entries.find(ids)
                grad.view(-1).index_add_(0, places.flatten(), weights.where(found, 0).to(grad.dtype).flatten())
        return [grad]
