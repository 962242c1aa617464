"""Sequences packed end to end, and the indices that the ops derive from their bounds."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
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


class _derived:
    """A cached attribute that `torch.compile` can trace, and that outlives inference mode."""

    def __init__(self, compute: Any) -> None:
        self.compute, self.name, self.__doc__ = compute, compute.__name__, compute.__doc__

    def __get__(self, batch: Any, owner: type) -> Any:
        if batch is None:
            return self
        if torch.compiler.is_compiling():
            return self.compute(batch)
        with torch.inference_mode(False):  # autograd cannot save an inference tensor
            value = batch.__dict__[self.name] = self.compute(batch)
        return value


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

    def _describe(self, lengths: list[int], prompts: list[int], offsets: list[int], device: torch.device) -> None:
        self.device = device
        self.host_lengths = tuple(lengths)
        self.host_prompt_lens = tuple(prompts)
        self.host_offsets = tuple(offsets)
        self.num_tokens = sum(lengths)
        self.max_length = max([0, *lengths])
        self._scored_lengths = [max(n - max(prompt, 1), 0) for n, prompt in zip(lengths, prompts, strict=True)]
        self.num_scored = sum(self._scored_lengths)

    @classmethod
    def _trusted(
        cls, lengths: list[int], prompts: list[int], offsets: list[int], device: torch.device
    ) -> "RaggedBatch":
        batch = object.__new__(cls)
        batch._describe(lengths, prompts, offsets, device)
        return batch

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
        batch._padding = ((real.cumsum(1) == 0).sum(1).tolist(), mask.shape[1])
        return batch

    _padding: tuple[list[int], int] | None = None
    """Each sequence's first column and the width, in the padded layout that the batch came from."""

    def to(self, device: torch.device | str) -> "RaggedBatch":
        """This layout, with its tensors on `device`."""
        if torch.device(device) == self.device:
            return self
        batch = self._trusted(
            [*self.host_lengths], [*self.host_prompt_lens], [*self.host_offsets], torch.device(device)
        )
        batch._padding = self._padding
        return batch

    def __len__(self) -> int:
        return len(self.host_lengths)

    def __repr__(self) -> str:
        return f"RaggedBatch({len(self)} sequences, {self.num_tokens} tokens, {self.num_scored} scored)"

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64).to(self.device, non_blocking=True)

    def _counting_from(self, firsts: Tensor) -> Tensor:
        """For each token, its sequence's value in `firsts` plus its index in that sequence."""
        shifts: Tensor = firsts - self.cu_seqlens[:-1]
        return torch.arange(self.num_tokens, device=self.device) + shifts[self.sequence_ids]

    @_derived
    def cu_seqlens(self) -> Tensor:
        return self._tensor([0, *self.host_lengths]).cumsum(0)

    @_derived
    def lengths(self) -> Tensor:
        return self._tensor(self.host_lengths)

    @_derived
    def prompt_lens(self) -> Tensor:
        return self._tensor(self.host_prompt_lens)

    @_derived
    def offsets(self) -> Tensor:
        return self._tensor(self.host_offsets)

    @_derived
    def sequence_ids(self) -> Tensor:
        """The sequence of each token."""
        return torch.arange(len(self), device=self.device).repeat_interleave(self.lengths, output_size=self.num_tokens)

    @_derived
    def positions(self) -> Tensor:
        """The position of each token, counted from its sequence's offset."""
        return self._counting_from(self.offsets)

    @_derived
    def last_rows(self) -> Tensor:
        """The last row of each sequence that has one."""
        return self._tensor([length for length in self.host_lengths if length]).cumsum(0) - 1

    @_derived
    def scored(self) -> "RaggedBatch":
        """The scored tokens as a batch of their own: all but each sequence's prompt and first token."""
        skipped = [length - scored for length, scored in zip(self.host_lengths, self._scored_lengths, strict=True)]
        offsets = [offset + skip for offset, skip in zip(self.host_offsets, skipped, strict=True)]
        batch = self._trusted(self._scored_lengths, [0] * len(self), offsets, self.device)
        if self._padding:
            firsts, width = self._padding
            batch._padding = ([first + skip for first, skip in zip(firsts, skipped, strict=True)], width)
        return batch

    @_derived
    def scored_tokens(self) -> Tensor:
        """The index of each scored token."""
        scored: RaggedBatch = self.scored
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
        totals = values.new_zeros((len(self), *values.shape[1:]), dtype=wide)
        return totals.index_add(0, send(self.sequence_ids, values.device), values[: self.num_tokens].to(wide)).to(
            result
        )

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
