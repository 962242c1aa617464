"""Sequences packed end to end, and the indices that the ops derive from their bounds."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ragged_ops.checks import as_integers, as_tensor, may_skip_dispatcher, require, require_tensors, send
from ragged_ops.layout import FIELDS, Integers, is_in_graph, read_layout, reading, trace_layout
from ragged_ops.tracing import assume, is_symbolic, lifted, mark_dynamic, untraced

__all__ = ["RaggedBatch"]

Device = torch.device | str | None


def _where(flags: Tensor, count: int) -> Tensor:
    """The indices of the `count` flags that are set, without waiting for the device."""
    return (~flags).byte().argsort(stable=True).narrow(0, 0, count)


def _derived(compute: Callable[["RaggedBatch"], Tensor]) -> Any:
    """A cached, read-only tensor. Kernels trust these indices, so one that was edited in place is computed again."""
    name = compute.__name__

    def get(batch: "RaggedBatch") -> Tensor:
        if not may_skip_dispatcher():  # the result may be a tracer's or a transform's, and must not be kept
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
    first token. `loss_mask` has a flag for each token, and a token whose flag is 0 is not scored either. The metadata
    is copied to the host and validated here, once; nothing later waits for a device.
    """

    def __init__(
        self,
        cu_seqlens: Integers,
        prompt_lens: Integers | None = None,
        offsets: Integers | None = None,
        *,
        loss_mask: Integers | None = None,
        device: Device = None,
    ) -> None:
        self._read(cu_seqlens, prompt_lens, offsets, device, cumulative=True)._flag(loss_mask)

    def _read(
        self,
        sizes: Integers,
        prompt_lens: Integers | None,
        offsets: Integers | None,
        device: Device,
        cumulative: bool = False,
        columns: Tensor | None = None,
        width: int | None = None,
    ) -> "RaggedBatch":
        device = torch.device(device or (sizes.device if isinstance(sizes, Tensor) else "cpu"))
        arguments, has_offsets = (sizes, prompt_lens, offsets, columns), offsets is not None
        if is_in_graph(*arguments):
            return self._describe(trace_layout(*arguments, cumulative), device, width, has_offsets)
        with reading():
            values = read_layout(*arguments, cumulative)
        with untraced():
            return self._describe(torch.tensor(values, dtype=torch.int64, device="cpu"), device, width, has_offsets)

    def _describe(
        self, layout: Tensor, device: torch.device, width: int | None, has_offsets: bool, scored: bool = True
    ) -> "RaggedBatch":
        """Indices derive from one tensor and a few counts, never from lists, so a compiled graph serves any batch."""
        self.device = device
        self.has_offsets = has_offsets
        """Whether the caller gave the offsets. If not, each sequence is taken to start at position 0."""
        self._width = width
        """That of the padded tensors that the batch came from, if it did."""
        self._cache: dict[str, tuple[Tensor, int]] = {}
        self._host = layout
        self._flags: Tensor | None = None
        """With a loss mask, whether each token is scored."""
        self._places: Tensor | None = None
        """In the scored tokens of such a batch, how far each is from the first that its sequence could have scored."""
        self._flat = send(layout.flatten().clone(), device)
        mark_dynamic(self._flat)
        lengths = torch.nn.functional.pad(layout[0], (1, 0))  # an empty batch has a maximum too
        counts: list[int] = torch.stack([lengths.sum(), lengths.max(), lengths.count_nonzero()]).tolist()
        self.num_tokens, self.max_length, self.num_filled = counts
        self._lists = None if is_in_graph(layout) else tuple(map(tuple, layout.tolist()))
        if self._lists is None:
            for count in counts:
                torch._check(count >= 0)
        self._scored = self._scored_batch() if scored else None
        self.num_scored: int = self.num_tokens - self.num_filled if self._scored is None else self._scored.num_tokens
        return self

    def _scored_batch(self, counts: Tensor | None = None) -> "RaggedBatch":
        lengths, prompts, offsets, columns = self._host.unbind()
        skips = prompts.clamp(min=1).minimum(lengths)
        counts = lengths - skips if counts is None else counts
        layout = torch.stack([counts, torch.zeros_like(skips), offsets + skips, columns + skips])
        return self._like(layout, self.device, scored=False)

    def _flag(self, loss_mask: Integers | None, shape: Any = None) -> "RaggedBatch":
        """The mask may also have the `shape` of the tensor that this batch was read from."""
        if loss_mask is None:
            return self
        with reading(loss_mask, self._host):
            host, mask = self.to("cpu"), as_tensor("loss_mask", loss_mask).cpu()
            require((mask == 0) | (mask == 1), "loss_mask must hold only 0 and 1", mask)
            if mask.ndim == 2 and mask.shape == shape:
                mask = mask.flatten() if self._width is None else host.pack(mask)
            if mask.ndim != 1 or not assume(mask.shape[0] == self.num_tokens):
                raise ValueError(f"loss_mask needs a flag for each of {self.num_tokens} tokens, not {list(mask.shape)}")
            places = host._counting_from(-host.prompt_lens.clamp(min=1))
            flags = (mask != 0) & (places >= 0)
            self._flags, self._scored = send(flags, self.device), self._scored_batch(host.sum(flags))
            self.num_scored = self._scored.num_tokens
            self._scored._places = send(places[_where(flags, self.num_scored)], self.device)
        return self

    @classmethod
    def from_lengths(
        cls,
        lengths: Integers,
        prompt_lens: Integers | None = None,
        offsets: Integers | None = None,
        *,
        loss_mask: Integers | None = None,
        device: Device = None,
    ) -> "RaggedBatch":
        """From the length of each sequence."""
        return object.__new__(cls)._read(lengths, prompt_lens, offsets, device)._flag(loss_mask)

    @classmethod
    def from_position_ids(
        cls, position_ids: Integers, prompt_lens: Integers | None = None, *, loss_mask: Integers | None = None
    ) -> "RaggedBatch":
        """From `[tokens]` or `[rows, tokens]` positions. Each row starts a sequence, as does any step but +1."""
        with reading(position_ids):
            positions = torch.atleast_2d(as_integers("position_ids", position_ids))
            if positions.ndim != 2:
                raise ValueError(f"position_ids must be [tokens] or [rows, tokens], not {list(positions.shape)}")
            is_start = torch.ones_like(positions, dtype=torch.bool)
            is_start[:, 1:] = positions.diff() != 1
            starts = is_start.flatten().nonzero().flatten()
            bounds, offsets = torch.cat([starts, starts.new_full((1,), positions.numel())]), positions.flatten()[starts]
        return cls(bounds, prompt_lens, offsets)._flag(loss_mask, positions.shape)

    @classmethod
    def from_attention_mask(
        cls,
        attention_mask: Tensor,
        prompt_lens: Integers | None = None,
        offsets: Integers | None = None,
        *,
        loss_mask: Integers | None = None,
    ) -> "RaggedBatch":
        """From a `[batch, seq]` mask of ones, with zeros on either side. `pack` and `unpack` follow its layout."""
        with reading(attention_mask):
            mask = as_tensor("attention_mask", attention_mask)
            if mask.ndim != 2:
                raise ValueError(f"attention_mask must be [batch, seq], not {list(mask.shape)}")
            real = mask != 0
            require(mask == real, "attention_mask must hold only 0 and 1", mask)
            runs = real[:, :1].sum(1) + (real[:, 1:] & ~real[:, :-1]).sum(1)
            lengths, columns = real.sum(1), (real.cumsum(1) == 0).sum(1)
            if not is_symbolic(mask) and (runs > 1).any():
                raise ValueError(f"attention_mask row {(runs > 1).nonzero()[0].item()} has padding between its tokens")
            require(runs <= 1, "a row of attention_mask has padding between its tokens")
        batch = object.__new__(cls)._read(lengths, prompt_lens, offsets, None, columns=columns, width=mask.shape[1])
        return batch._flag(loss_mask, mask.shape)

    def to(self, device: torch.device | str) -> "RaggedBatch":
        """This layout, with its tensors on `device`."""
        if torch.device(device) == self.device:
            return self
        with nullcontext() if is_in_graph(self._host) else untraced():
            moved = self._like(self._host, torch.device(device))
            moved._places = None if self._places is None else send(self._places, device)
            return moved._flag(self._flags)

    def select(self, sequences: Integers) -> tuple[Tensor, "RaggedBatch"]:
        """The rows of these sequences, in this order, and the batch that those rows make."""
        chosen = as_integers("sequences", sequences, "cpu").flatten()
        require((chosen >= 0) & (chosen < len(self)), f"sequences must lie in [0, {len(self)})", chosen)
        part = self._like(self._host[:, chosen], self.device)
        rows = part._counting_from(self.cu_seqlens[send(chosen, self.device)])
        part._places = None if self._places is None else self._places[rows]
        return rows, part._flag(None if self._flags is None else self._flags[rows])

    def _like(self, layout: Tensor, device: torch.device, scored: bool = True) -> "RaggedBatch":
        return object.__new__(RaggedBatch)._describe(layout, device, self._width, self.has_offsets, scored)

    plan_parts = ("positions", "last_rows", "scored", "scored_tokens", "scored_rows", "sequence_ids")
    """What the plan of a call may read from its batch."""

    @property
    def plan_key(self) -> object:
        is_plain = self._flags is None and self._places is None
        return self._lists and (self._lists[:2], self.has_offsets, self.device) if is_plain else None

    def __len__(self) -> int:
        return self.num_sequences

    def __repr__(self) -> str:
        return f"RaggedBatch({len(self)} sequences, {self.num_tokens} tokens, {self.num_scored} scored)"

    @property
    def num_sequences(self) -> int:
        """`len(batch)`, which `torch.export` would fix to its present value."""
        return self._flat.shape[0] // FIELDS

    def _field(self, index: int) -> Tensor:
        return lifted(self._flat).view(FIELDS, self.num_sequences)[index]

    def _host_field(self, index: int) -> tuple[int, ...]:
        return tuple(self._host[index].tolist()) if self._lists is None else self._lists[index]

    @property
    def host_lengths(self) -> tuple[int, ...]:
        return self._host_field(0)

    @property
    def host_offsets(self) -> tuple[int, ...]:
        return self._host_field(2)

    def _counting_from(self, firsts: Tensor, with_gaps: bool = True) -> Tensor:
        """For each token, its sequence's value in `firsts` plus its place in that sequence."""
        if with_gaps and self._places is not None:
            return lifted(self._places) + firsts[self.sequence_ids]
        shifts: Tensor = firsts - self.cu_seqlens[:-1]
        return torch.arange(self.num_tokens, device=self.device) + shifts[self.sequence_ids]

    @_derived
    def cu_seqlens(self) -> Tensor:
        """Where each sequence starts, and where the last ends. Like every index here, it is int64 on `device`."""
        return torch.nn.functional.pad(self._field(0).cumsum(0), (1, 0))

    @_derived
    def lengths(self) -> Tensor:
        """The length of each sequence."""
        return self._field(0).clone()

    @_derived
    def prompt_lens(self) -> Tensor:
        """The length of each sequence's prompt."""
        return self._field(1).clone()

    @_derived
    def offsets(self) -> Tensor:
        """The position of each sequence's first token."""
        return self._field(2).clone()

    @_derived
    def sequence_ids(self) -> Tensor:
        """The sequence of each token."""
        return torch.repeat_interleave(self._field(0), output_size=self.num_tokens)

    @_derived
    def positions(self) -> Tensor:
        """The position of each token, counted from its sequence's offset."""
        return self._counting_from(self.offsets)

    @_derived
    def last_rows(self) -> Tensor:
        """The last row of each sequence that has one."""
        lengths = self._field(0)
        return lengths.cumsum(0)[_where(lengths > 0, self.num_filled)] - 1

    @property
    def loss_mask(self) -> Tensor | None:
        """Whether each token is scored, if the batch was given a mask."""
        return None if self._flags is None else lifted(self._flags).clone()

    @property
    def scored(self) -> "RaggedBatch":
        """The scored tokens as a batch of their own: never a sequence's prompt or first token."""
        if self._scored is not None:
            return self._scored
        with nullcontext() if is_in_graph(self._host) else untraced():
            return self._scored_batch()

    @_derived
    def scored_tokens(self) -> Tensor:
        """The index of each scored token."""
        return self.scored._counting_from(self.cu_seqlens[:-1] + self.prompt_lens.clamp(min=1))

    @_derived
    def scored_rows(self) -> Tensor:
        """The row that predicts each scored token."""
        tokens: Tensor = self.scored_tokens
        return tokens - 1

    def check_rows(self, name: str, tensor: Tensor) -> None:
        """Refuse a tensor that is too short for this batch. Further rows are padding."""
        require_tensors(**{name: tensor})
        rows = tensor.shape[0] if tensor.ndim else 0
        if not assume(rows >= self.num_tokens):
            raise ValueError(f"cu_seqlens ends at {self.num_tokens}, past the {rows} rows of {name}")

    def sum(self, values: Tensor) -> Tensor:
        """Each sequence's sum of `[tokens, ...]` values. Floats are summed in float32 or wider, integers in int64."""
        self.check_rows("values", values)
        result = torch.promote_types(values.dtype, torch.float32) if values.is_floating_point() else torch.int64
        wide = torch.float64 if values.is_floating_point() and not values.is_mps else result
        totals = values.new_zeros((self.num_sequences, *values.shape[1:]), dtype=wide)
        owners = send(self.sequence_ids, values.device)
        return totals.index_add(0, owners, values[: self.num_tokens].to(wide)).to(result)

    def mean(self, values: Tensor) -> Tensor:
        """Each sequence's mean of `[tokens, ...]` values, and 0 for an empty sequence."""
        totals = self.sum(values)
        counts: Tensor = send(self.lengths, values.device).clamp(min=1)
        return totals / counts.view(-1, *[1] * (values.ndim - 1))

    def _padded_index(self, device: torch.device) -> tuple[Tensor, Tensor]:
        firsts = self._field(3) * (self._width is not None)
        return send(self.sequence_ids, device), send(self._counting_from(firsts, self._width is not None), device)

    def pack(self, padded: Tensor) -> Tensor:
        """`[batch, seq, ...]` to `[tokens, ...]`. Padding is on the right, unless the batch came from a mask."""
        require_tensors(padded=padded)
        width = self.max_length if self._width is None else self._width
        fits = padded.ndim >= 2 and assume(padded.shape[0] == self.num_sequences) and assume(padded.shape[1] >= width)
        if not fits or (self._width is not None and padded.shape[1] != width):
            raise ValueError(f"expected a padded tensor of shape [{len(self)}, {width}, ...], not {list(padded.shape)}")
        return padded[self._padded_index(padded.device)]

    def unpack(self, values: Tensor, fill: float = 0) -> Tensor:
        """`[tokens, ...]` to `[batch, seq, ...]`, with `fill` as padding. The inverse of `pack`."""
        self.check_rows("values", values)
        width = self.max_length if self._width is None else self._width
        padded = values.new_full((self.num_sequences, width, *values.shape[1:]), fill)
        return padded.index_put(self._padded_index(values.device), values[: self.num_tokens])
