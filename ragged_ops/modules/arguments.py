"""Lines up a call's per-row arguments with the rows that the op uses."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ragged_ops.batch import RaggedBatch
from ragged_ops.checks import as_integers, as_tensor, require, require_memory, send
from ragged_ops.tracing import is_compiling
from ragged_ops.vocab.logits import Rows, count_rows, state_dtype
from ragged_ops.vocab.support import Support

__all__ = ["RowLayout"]

Temperature = float | Tensor
PerRow = float | Sequence[float] | Tensor
Mask = Tensor | Collection[int]
SupportArgument = tuple[Any, Any]

FEW_IDS = 4
"""So many special tokens may all be 0 or 1. A longer run of 0s and 1s is a mask of the wrong dtype."""


@dataclass(slots=True)
class RowLayout:
    """Which rows of the input an op uses. A per-row argument covers every row of the input, or only those."""

    shape: tuple[int, ...]
    """The input's leading dimensions."""
    index: Tensor | None
    count: int
    device: torch.device
    last_of: RaggedBatch | None = None
    """The batch, if the rows in use are its sequences' last."""

    @classmethod
    def of(cls, name: str, x: Tensor, batch: RaggedBatch | None = None, rows: str = "all") -> "RowLayout":
        """The "all", "last" or "scored" rows of a batch. With no batch, every row of `[..., width]` x."""
        if not isinstance(x, Tensor) or not x.ndim:
            raise ValueError(f"{name} must be a tensor with at least one dimension")
        if batch is None:
            return cls(x.shape[:-1], None, count_rows(x.shape[:-1]), x.device)
        if not isinstance(batch, RaggedBatch):
            raise TypeError(f"batch must be a RaggedBatch, not {type(batch).__name__}")
        shape, device = x.shape, x.device
        if len(shape) != 2:
            raise ValueError(f"{name} must be packed as [tokens, width], not {list(shape)}")
        batch.check_rows(name, x)
        if rows == "all":
            index = None if shape[0] == batch.num_tokens else torch.arange(batch.num_tokens, device=device)
            return cls(shape[:1], index, batch.num_tokens, device)
        index = as_integers("rows", batch.last_rows if rows == "last" else batch.scored_rows, device)
        return cls(shape[:1], index, index.shape[0], device, batch if rows == "last" else None)

    def index_into(self, name: str, shape: tuple[int, ...]) -> Tensor | None:
        """Our rows within an argument that has these leading dimensions."""
        if shape == self.shape:
            self._refuse_two_readings(name)
            return self.index
        if shape != (self.count,):
            used = f", or for each of the {self.count} in use" if self.index is not None else ""
            raise ValueError(
                f"{name} must have an entry for each of the {list(self.shape)} rows{used}, not {list(shape)}"
            )
        return None

    def _refuse_two_readings(self, name: str) -> None:
        """Empty sequences can make a batch as long as its input. An entry a row may then be meant a sequence."""
        if (batch := self.last_of) is None:
            return
        rows, sequences = self.shape[0], batch.num_sequences
        if not is_compiling() and not self.count < sequences == rows:  # a graph must serve any sizes
            return
        last = batch.last_rows
        require(
            (batch.sequence_ids[last] == last) | (torch.full_like(last, sequences) != rows),
            f"{name} could be by sequence or by token, as this batch has as many of each: "
            "give one entry for each sequence that is not empty",
        )

    def targets(self, targets: Any) -> Tensor:
        ids = as_integers("targets", targets, self.device)
        if ids.shape != self.shape:
            raise ValueError(f"targets must have shape {list(self.shape)}, one for each row, not {list(ids.shape)}")
        return ids.flatten()

    def number(self, name: str, value: Any, dtype: torch.dtype | None = None) -> Any:
        """One number for all rows, or a tensor with one for each row in use. `dtype` is int64 for whole numbers."""
        whole, dtype = dtype == torch.int64, dtype or state_dtype(self.device)
        if isinstance(value, bool) or not isinstance(value, Tensor | Real | Sequence | np.ndarray):
            raise ValueError(f"{name} must be a number, or one for each row, not {value!r:.40}")
        if isinstance(value, Real):
            if whole and not isinstance(value, Integral):
                raise ValueError(f"{name} must be a whole number; got {value}")
            if not is_compiling():
                if isinstance(value, Integral) and not -(2**63) <= int(value) < 2**63:
                    raise ValueError(f"{name} must fit in 64 bits; got {value}")
                return int(value) if whole and isinstance(value, Integral) else float(value)
            value = torch.ones((), dtype=dtype, device=self.device) * value  # so that one graph serves every value
        if isinstance(value, Tensor):
            require_memory(name, value)
            if value.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{name} gets no gradient: detach it, or apply it to the input instead")
        values = as_integers(name, value) if whole else as_tensor(name, value, dtype).detach()
        values = send(values, self.device)
        if not values.ndim:
            return values.expand(self.count)
        index = self.index_into(name, values.shape)
        return values.flatten() if index is None else values[index]

    def temperature(self, value: PerRow) -> Temperature:
        temperature: Temperature = self.number("temperature", value)
        if not isinstance(temperature, Tensor) and not 0 < temperature < inf:
            raise ValueError(f"temperature must be positive and finite; got {temperature}")
        return temperature

    def mask(self, mask: Mask | None, vocab_size: int) -> Rows | None:
        if mask is None:
            return None
        if isinstance(mask, Mapping | str) or not isinstance(mask, Tensor | Iterable):
            raise ValueError(f"mask must be a list of the banned ids, or a bool tensor, not {mask!r:.40}")
        banned = as_tensor("mask", mask if isinstance(mask, Tensor | np.ndarray) else list(mask))
        if banned.dtype != torch.bool:
            not_ids = f"a mask over the vocabulary must be bool (True = banned), not {banned.dtype}"
            if banned.ndim != 1 or banned.shape[0] == vocab_size:
                raise ValueError(not_ids)
            ids = as_integers("mask", banned)
            if len(ids) > FEW_IDS:
                require(ids.max() > 1, not_ids)
            require((ids >= 0) & (ids < vocab_size), f"the ids in mask must lie in [0, {vocab_size})", ids)
            allowed = torch.zeros(vocab_size, dtype=torch.bool, device=self.device)
            banned = allowed.index_fill(0, send(ids, self.device), True)
        if banned.shape[-1:] != (vocab_size,):
            raise ValueError(f"mask must cover the vocabulary of {vocab_size}; its shape is {list(banned.shape)}")
        banned = send(banned, self.device)
        if banned.ndim == 1:  # one row more, so that the stride is 0 for a single row too: kernels specialise on it
            return Rows(banned.expand(self.count + 1, vocab_size)[1:])
        return Rows(banned, self.index_into("mask", banned.shape[:-1]))

    def score_ids(self, ids: Any) -> Tensor | None:
        if ids is None:
            return None
        tensor = as_integers("score_ids", ids, self.device)
        if not tensor.ndim:
            raise ValueError("score_ids must be [rows, k]")
        index = self.index_into("score_ids", tensor.shape[:-1])
        return tensor.reshape(self.count, tensor.shape[-1]) if index is None else tensor[index]

    def support(self, support: SupportArgument | None) -> Support | None:
        if support is None:
            return None
        if not isinstance(support, tuple | list) or len(support) != 2:
            raise ValueError("support must be a pair (ids, offsets)")
        ids, offsets = (as_integers("support", part, self.device) for part in support)
        if ids.ndim != 1 or offsets.ndim != 1:
            raise ValueError("support's ids and offsets must each have one dimension")
        return Support(ids, offsets, self.index_into("support (one offset more than rows)", (offsets.shape[0] - 1,)))

    def unflatten(self, values: Tensor) -> Tensor:
        """Per-row results, with the input's leading dimensions."""
        return values if len(self.shape) == 1 else values.reshape((*self.shape, *values.shape[1:]))
