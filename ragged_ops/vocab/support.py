"""Rows normalised over the few tokens that a sampler kept. Only those logits are computed."""

from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from ragged_ops.checks import require, require_of_rows
from ragged_ops.vocab.edits import Edits, pack_bitmask
from ragged_ops.vocab.logits import ALL, Logits, state_dtype
from ragged_ops.vocab.projection import Matmuls, values_at
from ragged_ops.vocab.tiles import Entries

CROWDED = 24
"""From one token in so many, making all the logits is quicker than making those of a support one by one."""
WIDE_FROM = 1024
"""A shorter row is not worth a mask of its own."""


@dataclass(slots=True)
class Support:
    """Row i may take the tokens `ids[offsets[i]:offsets[i + 1]]`."""

    ids: Tensor
    offsets: Tensor
    index: Tensor | None = None
    """The rows in use. None: all."""

    def _check_offsets(self) -> None:
        offsets = self.offsets  # a difference can overflow, and so cannot show that they rise
        bounded = (offsets[0] == 0) & (offsets[-1] == len(self.ids)) & (offsets[1:] >= offsets[:-1]).all()
        require(bounded, "support offsets must rise from 0 to the number of ids")

    def lengths(self) -> Tensor:
        """Of the rows in use."""
        self._check_offsets()
        return self.offsets.diff() if self.index is None else self.offsets.diff()[self.index]

    def bounds(self, rows: Tensor) -> Tensor:
        """`[rows, 2]`: where the ids of some of the rows in use start and end."""
        rows = rows if self.index is None else self.index[rows]
        return torch.stack([self.offsets[rows], self.offsets[rows + 1]], 1)

    def runs(self, rows: Tensor) -> list[Tensor]:
        return [self.ids[start:end] for start, end in self.bounds(rows).tolist()]

    def bitmask(self, matmuls: Matmuls, rows: Tensor, vocab_size: int) -> Tensor:
        """Validate these rows, and give their ids as `Edits.allowed` holds them."""
        self._check_offsets()
        allowed = rows.new_zeros(len(rows), -(-vocab_size // 32), dtype=torch.int32)
        if matmuls.set_bits(self.ids, self.bounds(rows), vocab_size, allowed):
            return allowed
        flags = rows.new_empty(vocab_size, dtype=torch.bool)
        for ids, words in zip(self.runs(rows), allowed, strict=True):
            ends = torch.stack(ids.aminmax())
            require((ends >= 0) & (ends < vocab_size), f"support ids must lie in [0, {vocab_size})", ends)
            if flags.zero_().index_fill_(0, ids, True).count_nonzero() != len(ids):
                raise ValueError(f"a row's support must not repeat an id; got {ids.bincount().argmax()}")
            words.copy_(pack_bitmask(flags[None], 0, len(words))[0])
        return allowed

    def sorted_keys(self, rows: int, vocab_size: int, live: Tensor | None) -> Tensor:
        """Validate, and give row * vocab_size + id of each entry. Entries not in use belong to row `rows`."""
        self._check_offsets()
        ids, lengths = self.ids, self.offsets.diff()
        index = torch.arange(rows, device=ids.device) if self.index is None else self.index
        in_use = lengths[index]
        require_of_rows(in_use > 0 if live is None else (in_use > 0) | ~live, "a support must not be empty", in_use)
        slots = torch.arange(rows, device=ids.device)
        owners = torch.full_like(lengths, rows).index_put((index,), slots if live is None else slots.where(live, rows))
        owners = owners.repeat_interleave(lengths, output_size=len(ids))
        unused = owners == rows
        require(unused | ((ids >= 0) & (ids < vocab_size)), f"support ids must lie in [0, {vocab_size})", ids)
        keys = owners.mul_(vocab_size).add_(ids.masked_fill(unused, 0)).sort().values
        distinct = (keys.diff() != 0) | (keys[1:] == rows * vocab_size)
        require(distinct, "a row's support must not repeat an id", keys[1:] % vocab_size)
        return keys

    def is_crowded(self, matmuls: Matmuls, side: Logits, vocab_size: int) -> bool:
        """Whether the rows keep so many tokens that it pays to project them whole."""
        dense = len(self.ids) * CROWDED > (len(self.offsets) - 1) * max(vocab_size, CROWDED * WIDE_FROM)
        return dense and side.weight is not None and matmuls.may_wait(self.ids)


class SupportEntries(Entries):
    """The entries of a support that lie among the columns of `logits`."""

    def __init__(self, matmuls: Matmuls, logits: Logits, keys: Tensor, vocab_size: int) -> None:
        count = logits.x.count
        rows = keys // vocab_size
        columns = keys - rows * vocab_size - logits.start
        ours = (keys < count * vocab_size) & (columns >= 0) & (columns < logits.width)
        if matmuls.may_wait(keys) and not ours.all() and ours.any():
            keys, rows, columns, ours = keys[ours], rows[ours], columns[ours], ours[ours]
        # Other entries stay as -inf, at a harmless place.
        self.keys, self.ours, self.vocab_size = keys, ours, vocab_size
        self.rows, self.columns = rows.clamp_(max=count - 1), columns.where(ours, 0)
        self.bounds = torch.searchsorted(self.rows, torch.arange(count + 1, device=keys.device))
        banned = ~ours
        if logits.mask is not None:
            banned |= logits.mask.table[logits.mask.locate(self.rows), self.columns]
        if logits.edits is not None and logits.edits.allowed is not None:
            banned |= logits.edits.bans(self.rows, self.columns + logits.start)
        bias = None if logits.bias is None else logits.bias[self.columns]
        raw = values_at(matmuls, logits, self.rows, self.columns)
        super().__init__(logits, raw, bias, banned, matmuls.softcapped)

    def editable(self, edits: Edits, y: Tensor) -> tuple[Tensor | slice, Tensor, Tensor]:
        return ALL, self.rows, self.columns + self.logits.start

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
