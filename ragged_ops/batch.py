"""Sequences packed end to end, and the indices that the ops derive from their bounds."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from operator import add, sub
from typing import Any

import torch
from torch import Tensor

from ragged_ops.checks import as_integers, send

__all__ = ["RaggedBatch"]

Integers = Tensor | Sequence[int]


def _host_list(name: str, values: Integers) -> list[int]:
    tensor = as_integers(name, values)
    if tensor.ndim != 1:
        raise ValueError(f"{name} must have one dimension, not shape {list(tensor.shape)}")
    return tensor.tolist()


def _counts(name: str, values: Integers | None, sequences: int) -> list[int]:
    counts = [0] * sequences if values is None else _host_list(name, values)
    if len(counts) != sequences:
        raise ValueError(f"{name} has {len(counts)} values for {sequences} sequences")
    if min(counts, default=0) < 0:
        raise ValueError(f"{name} must not be negative; got {min(counts)}")
    return counts


def _device_of(values: Integers, device: torch.device | str | None) -> torch.device:
    return torch.device(device or (values.device if isinstance(values, Tensor) else "cpu"))


def _derived(compute: Callable[["RaggedBatch"], Tensor]) -> Any:
    """A cached, read-only tensor. Kernels trust these indices, so one that was edited in place is computed again."""
    name = compute.__name__

    def get(batch: "RaggedBatch") -> Tensor:
        if torch.compiler.is_compiling():
            return compute(batch)
        tensor, version = batch._cache.get(name, (None, None))
        if tensor is None or tensor._version != version:
            with torch.inference_mode(False):  # autograd cannot save an inference tensor
                tensor = compute(batch)
            batch._cache[name] = tensor, tensor._version
        return tensor

    return property(get, doc=compute.__doc__)


class RaggedBatch:
    """The layout of sequences packed end to end. Sequence i is rows `cu_seqlens[i]:cu_seqlens[i + 1]`.

    `prompt_lens` says how many leading tokens of each sequence are not scored, and `offsets` the position of its
    first token. The metadata is copied to the host and validated here, once; nothing later waits for a device.
    """

    def __init__(
        self,
        cu_seqlens: Integers,
        prompt_lens: Integers | None = None,
        offsets: Integers | None = None,
        *,
        device: torch.device | str | None = None,
    ) -> None:
        bounds = _host_list("cu_seqlens", cu_seqlens)
        if not bounds or bounds[0] != 0:
            raise ValueError(f"cu_seqlens must start at 0; got {bounds[0] if bounds else 'no values'}")
        lengths = [end - start for start, end in pairwise(bounds)]
        prompts = _counts("prompt_lens", prompt_lens, len(lengths))
        for index, (length, prompt) in enumerate(zip(lengths, prompts, strict=True)):
            if length < 0:
                raise ValueError(f"cu_seqlens must not decrease; got {bounds[index]}, then {bounds[index + 1]}")
            if prompt > length:
                raise ValueError(f"prompt_lens[{index}] is {prompt}, but that sequence has {length} tokens")
        self._describe(lengths, prompts, _counts("offsets", offsets, len(lengths)), _device_of(cu_seqlens, device))

    def _describe(
        self,
        lengths: Sequence[int],
        prompts: Sequence[int],
        offsets: Sequence[int],
        device: torch.device,
        padding: tuple[list[int], int] | None = None,
        with_scored: bool = True,
    ) -> "RaggedBatch":
        self.device = device
        self.host_lengths, self.host_prompt_lens, self.host_offsets = tuple(lengths), tuple(prompts), tuple(offsets)
        self.num_tokens, self.max_length = sum(lengths), max(lengths, default=0)
        self._padding = padding
        """Each sequence's first column and the width, in the padded layout that the batch came from."""
        self._cache: dict[str, tuple[Tensor, int]] = {}
        # Every index derives from these tensors and not from the lists, so a compiled graph serves any batch.
        self._columns = self._tensor([lengths, prompts, offsets])
        self._filled_lengths = self._tensor([length for length in lengths if length])
        self.num_scored = sum(max(length - max(prompt, 1), 0) for length, prompt in zip(lengths, prompts, strict=True))
        self._scored = self._scored_batch() if with_scored else None
        return self

    def _scored_batch(self) -> "RaggedBatch":
        skips = [min(max(p, 1), length) for length, p in zip(self.host_lengths, self.host_prompt_lens, strict=True)]
        lengths, offsets = list(map(sub, self.host_lengths, skips)), list(map(add, self.host_offsets, skips))
        padding = self._padding and (list(map(add, self._padding[0], skips)), self._padding[1])
        return object.__new__(RaggedBatch)._describe(lengths, [0] * len(skips), offsets, self.device, padding, False)

    @classmethod
    def from_lengths(
        cls,
        lengths: Integers,
        prompt_lens: Integers | None = None,
        offsets: Integers | None = None,
        *,
        device: torch.device | str | None = None,
    ) -> "RaggedBatch":
        bounds = [0, *accumulate(_counts("lengths", lengths, len(lengths)))]
        return cls(bounds, prompt_lens, offsets, device=_device_of(lengths, device))

    @classmethod
    def from_position_ids(cls, position_ids: Integers, prompt_lens: Integers | None = None) -> "RaggedBatch":
        """From `[tokens]` or `[rows, tokens]` positions. Each row starts a sequence, as does any step but +1."""
        positions = torch.atleast_2d(as_integers("position_ids", position_ids))
        if positions.ndim != 2:
            raise ValueError(f"position_ids must be [tokens] or [rows, tokens], not {list(positions.shape)}")
        is_start = torch.ones_like(positions, dtype=torch.bool)
        is_start[:, 1:] = positions.diff() != 1
        starts = is_start.flatten().nonzero().flatten().tolist()
        return cls([*starts, positions.numel()], prompt_lens, positions[is_start], device=positions.device)

    @classmethod
    def from_attention_mask(
        cls, attention_mask: Tensor, prompt_lens: Integers | None = None, offsets: Integers | None = None
    ) -> "RaggedBatch":
        """From a `[batch, seq]` mask of ones, with zeros on either side. `pack` and `unpack` follow its layout."""
        mask = torch.as_tensor(attention_mask)
        if mask.ndim != 2:
            raise ValueError(f"attention_mask must be [batch, seq], not {list(mask.shape)}")
        real = mask != 0
        if (real & (mask != 1)).any():
            raise ValueError("attention_mask must hold only 0 and 1")
        gapped = real[:, :1].sum(1) + (real[:, 1:] & ~real[:, :-1]).sum(1) > 1
        if gapped.any():
            raise ValueError(f"attention_mask row {gapped.nonzero()[0].item()} has padding between its tokens")
        batch = cls.from_lengths(real.sum(1), prompt_lens, offsets)
        padding = (real.cumsum(1) == 0).sum(1).tolist(), mask.shape[1]
        return batch._describe(batch.host_lengths, batch.host_prompt_lens, batch.host_offsets, batch.device, padding)

    def to(self, device: torch.device | str) -> "RaggedBatch":
        """This layout, with its tensors on `device`."""
        if torch.device(device) == self.device:
            return self
        layout = self.host_lengths, self.host_prompt_lens, self.host_offsets
        return object.__new__(RaggedBatch)._describe(*layout, torch.device(device), self._padding)

    def __len__(self) -> int:
        return self._columns.shape[1]

    def __repr__(self) -> str:
        return f"RaggedBatch({len(self)} sequences, {self.num_tokens} tokens, {self.num_scored} scored)"

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return send(torch.tensor(values, dtype=torch.int64, device="cpu"), self.device)

    def _counting_from(self, firsts: Tensor) -> Tensor:
        """For each token, its sequence's value in `firsts` plus its index in that sequence."""
        shifts: Tensor = firsts - self.cu_seqlens[:-1]
        return torch.arange(self.num_tokens, device=self.device) + shifts[self.sequence_ids]

    @_derived
    def cu_seqlens(self) -> Tensor:
        return torch.nn.functional.pad(self._columns[0].cumsum(0), (1, 0))

    @_derived
    def lengths(self) -> Tensor:
        return self._columns[0].clone()

    @_derived
    def prompt_lens(self) -> Tensor:
        return self._columns[1].clone()

    @_derived
    def offsets(self) -> Tensor:
        return self._columns[2].clone()

    @_derived
    def sequence_ids(self) -> Tensor:
        """The sequence of each token."""
        return torch.repeat_interleave(self._columns[0], output_size=self.num_tokens)

    @_derived
    def positions(self) -> Tensor:
        """The position of each token, counted from its sequence's offset."""
        return self._counting_from(self.offsets)

    @_derived
    def last_rows(self) -> Tensor:
        """The last row of each sequence that has one."""
        return self._filled_lengths.cumsum(0) - 1

    @property
    def scored(self) -> "RaggedBatch":
        """The scored tokens as a batch of their own: all but each sequence's prompt and first token."""
        return self._scored_batch() if self._scored is None else self._scored

    @_derived
    def scored_tokens(self) -> Tensor:
        """The index of each scored token."""
        scored = self.scored
        return scored._counting_from(self.cu_seqlens[1:] - scored.lengths)

    @_derived
    def scored_rows(self) -> Tensor:
        """The row that predicts each scored token."""
        tokens: Tensor = self.scored_tokens
        return tokens - 1

    def check_rows(self, name: str, tensor: Tensor) -> None:
        """Refuse a tensor that is too short for this batch. Further rows are padding."""
        rows = tensor.shape[0] if tensor.ndim else 0
        if rows < self.num_tokens:
            raise ValueError(f"cu_seqlens ends at {self.num_tokens}, past the {rows} rows of {name}")

    def sum(self, values: Tensor) -> Tensor:
        """Each sequence's sum of `[tokens, ...]` values. Floats are summed in float32 or wider, integers in int64."""
        self.check_rows("values", values)
        result = torch.promote_types(values.dtype, torch.float32) if values.is_floating_point() else torch.int64
        wide = torch.float64 if values.is_floating_point() and not values.is_mps else result
        totals = values.new_zeros((self._columns.shape[1], *values.shape[1:]), dtype=wide)
        owners = send(self.sequence_ids, values.device)
        return totals.index_add(0, owners, values[: self.num_tokens].to(wide)).to(result)

    def mean(self, values: Tensor) -> Tensor:
        """Each sequence's mean of `[tokens, ...]` values, and 0 for an empty sequence."""
        counts: Tensor = send(self.lengths, values.device).clamp(min=1)
        return self.sum(values) / counts.view(-1, *[1] * (values.ndim - 1))

    def _padded_index(self, device: torch.device) -> tuple[Tensor, Tensor]:
        firsts = self._padding[0] if self._padding else [0] * len(self)
        return send(self.sequence_ids, device), send(self._counting_from(self._tensor(firsts)), device)

    def pack(self, padded: Tensor) -> Tensor:
        """`[batch, seq, ...]` to `[tokens, ...]`. Padding is on the right, unless the batch came from a mask."""
        width = self._padding[1] if self._padding else self.max_length
        fits = padded.ndim >= 2 and padded.shape[0] == len(self) and padded.shape[1] >= width
        if not fits or (self._padding and padded.shape[1] != width):
            raise ValueError(f"expected a padded tensor of shape [{len(self)}, {width}, ...], not {list(padded.shape)}")
        return padded[self._padded_index(padded.device)]

    def unpack(self, values: Tensor, fill: float = 0) -> Tensor:
        """`[tokens, ...]` to `[batch, seq, ...]`, with `fill` as padding. The inverse of `pack`."""
        self.check_rows("values", values)
        width = self._padding[1] if self._padding else self.max_length
        padded = values.new_full((len(self), width, *values.shape[1:]), fill)
        return padded.index_put(self._padded_index(values.device), values[: self.num_tokens])
