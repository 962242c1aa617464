"""Rows normalised over the few tokens that a sampler kept. Only those logits are computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from ragged_ops.checks import require
from ragged_ops.vocab.entries import Entries
from ragged_ops.vocab.kernels import Kernels, spans
from ragged_ops.vocab.logits import Gradients, Logits
from ragged_ops.vocab.stats import State, state_dtype


@dataclass(slots=True)
class Support:
    """Row i may take the tokens `ids[offsets[i]:offsets[i + 1]]`."""

    ids: Tensor
    offsets: Tensor
    index: Tensor | None = None
    """The rows in use. None: all."""

    def keys(self, rows: int, vocab_size: int, live: Tensor | None) -> Tensor:
        """Validate, and give row * vocab_size + id of each entry, in order. Entries not in use belong to row `rows`."""
        ids, lengths = self.ids, self.offsets.diff()
        bounded = (self.offsets[0] == 0) & (self.offsets[-1] == len(ids)) & (lengths >= 0).all()
        require(bounded, "support offsets must rise from 0 to the number of ids")
        index = torch.arange(rows, device=ids.device) if self.index is None else self.index
        filled = lengths[index] > 0
        slots = torch.arange(rows, device=ids.device)
        require(
            filled if live is None else filled | ~live, "a row's support must not be empty (the row follows)", slots
        )
        owners = torch.full_like(lengths, rows).index_put((index,), slots if live is None else slots.where(live, rows))
        owners = owners.repeat_interleave(lengths, output_size=len(ids))
        unused = owners == rows
        require(unused | ((ids >= 0) & (ids < vocab_size)), f"support ids must lie in [0, {vocab_size})", ids)
        keys = (owners * vocab_size + ids.masked_fill(unused, 0)).sort().values
        distinct = (keys.diff() != 0) | (keys[1:] == rows * vocab_size)
        require(distinct, "a row's support must not repeat an id", keys[1:] % vocab_size)
        return keys


def raw_logits(kernels: Kernels, logits: Logits, rows: Tensor, columns: Tensor) -> Tensor:
    """x at these places, projected if need be."""
    if logits.weight is None:
        return logits.x.table[logits.x.locate(rows), columns].to(logits.dtype)
    out = torch.empty(len(rows), dtype=logits.dtype, device=rows.device)
    kernels.dots(logits.x.table, logits.weight, logits.x.locate(rows), columns, out)
    return out


class Kept(Entries):
    """The entries of a support that lie among the columns of `logits`."""

    def __init__(self, kernels: Kernels, logits: Logits, keys: Tensor, vocab_size: int) -> None:
        count = logits.x.count
        columns = keys % vocab_size - logits.start
        ours = (keys < count * vocab_size) & (columns >= 0) & (columns < logits.width)
        if kernels.may_wait(keys) and ours.any():
            keys, columns, ours = keys[ours], columns[ours], ours[ours]
        # Other entries stay as -inf, at a harmless place.
        self.keys, self.ours, self.vocab_size, self.kernels = keys, ours, vocab_size, kernels
        self.rows, self.columns = (keys // vocab_size).clamp(max=count - 1), columns.where(ours, 0)
        self.bounds = torch.searchsorted(self.rows, torch.arange(count + 1, device=keys.device))
        banned = ~ours
        if logits.mask is not None:
            banned |= logits.mask.table[logits.mask.locate(self.rows), self.columns]
        bias = None if logits.bias is None else logits.bias[self.columns]
        super().__init__(logits, raw_logits(kernels, logits, self.rows, self.columns), bias, banned)

    def spread(self, per_row: Tensor) -> Tensor:
        return per_row.to(self.y.dtype)[self.rows]

    def sum(self, values: Tensor) -> Tensor:
        wide = values.to(state_dtype(values.device))
        return torch.segment_reduce(wide, "sum", offsets=self.bounds, initial=0, unsafe=True)

    def max(self) -> Tensor:
        return torch.segment_reduce(self.y, "max", offsets=self.bounds, initial=-inf, unsafe=True)

    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        wanted = torch.arange(len(ids), device=ids.device)[:, None] * self.vocab_size + ids
        places = torch.searchsorted(self.keys, wanted.contiguous()).clamp(max=len(self.keys) - 1)
        return places, (self.keys[places] == wanted) & (ids >= 0) & (ids < self.vocab_size) & self.ours[places]

    def pick(self, ids: Tensor) -> Tensor:
        places, found = self.find(ids)
        in_shard = (ids >= self.logits.start) & (ids < self.logits.start + self.logits.width)
        return self.y[places].where(found, -inf).where(in_shard, 0)

    def top(self, k: int) -> tuple[Tensor, Tensor]:
        by_value = self.y.argsort(descending=True, stable=True)
        order = by_value[self.rows[by_value].argsort(stable=True)]
        places = self.bounds[:-1, None] + torch.arange(k, device=order.device)
        best = order[places.clamp(max=len(order) - 1)]
        return self.y[best].where(places < self.bounds[1:, None], -inf), self.columns[best] + self.logits.start

    def scatter(self, grad: Tensor, grads: Gradients) -> None:
        """Add the gradient of the raw entries to zeroed `grads`."""
        logits = self.logits
        if logits.weight is None:
            if grads.x is not None:
                places = (grads.x.locate(self.rows), self.columns)
                grads.x.table.index_put_(places, grad.to(grads.x.table.dtype), accumulate=True)
            return
        if grads.bias is not None:
            grads.bias.copy_(grad.new_zeros(logits.width).index_add_(0, self.columns, grad))
        weight_sum, slots, touched = grads.weight, self.columns, None
        if weight_sum is not None and weight_sum.dtype != grad.dtype:
            if self.kernels.may_wait(slots):
                touched, slots = slots.unique(return_inverse=True)
            weight_sum = grad.new_zeros(logits.width if touched is None else len(touched), weight_sum.shape[1])
        for part in spans(len(grad), self.kernels.gather_size(logits.weight)):
            rows, scale = self.rows[part], grad[part, None]
            if grads.x is not None:
                grads.x.table.index_add_(0, rows, logits.weight[self.columns[part]] * scale)
            if weight_sum is not None:
                hidden = logits.x.table[logits.x.locate(rows)].where(self.ours[part, None], 0)
                weight_sum.index_add_(0, slots[part], hidden * scale)
        if grads.weight is None or weight_sum is None:
            return
        if touched is None:
            grads.weight.copy_(weight_sum)  # nothing, if it was summed in place
        else:
            grads.weight[touched] = weight_sum.to(grads.weight.dtype)


def differentiate_kept(state: State, upstream: Tensor, sides: Sequence[Kept], grads: Sequence[Gradients]) -> None:
    for side, grad, out in zip(sides, state.gradient(upstream, sides), grads, strict=True):
        side.scatter(side.chain(grad), out)
