"""Where each completion ends, for ragged and for padded tokens."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ragged_ops.batch import RaggedBatch
from ragged_ops.checks import as_integers, require
from ragged_ops.rl._statistics import kept_entries


@dataclass(frozen=True)
class Stops:
    """Each sequence's first stop token. The stop token is kept, and whatever follows it is not."""

    index: Tensor
    """The stop token's place in its sequence (its column, if padded), or -1."""
    lengths: Tensor
    """How many tokens each completion keeps. The prompt and masked tokens are not counted."""
    mask: Tensor
    """Of the tokens' shape: True for those that are kept, the prompt's too."""
    batch: RaggedBatch | None
    """The layout of the kept tokens, if they were ragged."""
    _scored_mask: Tensor | None = field(repr=False)

    @property
    def finished(self) -> Tensor:
        """Whether each sequence has a stop token."""
        return self.index >= 0

    def truncate(self, values: Tensor, fill: float = 0) -> Tensor:
        """A copy of the tokens, or of an array with an entry for each token or for each scored token, cut at the stops.

        Ragged arrays lose the entries that are not kept. Padded ones keep their shape, and get `fill` there.
        """
        masks = [self.mask] if self._scored_mask is None else [self.mask, self._scored_mask]
        kept = next((mask.to(values.device) for mask in masks if values.shape[: mask.ndim] == mask.shape), None)
        if kept is None:
            shapes = " or ".join(str(list(mask.shape)) for mask in masks)
            raise ValueError(f"the shape of values must begin with {shapes}; it is {list(values.shape)}")
        if self.batch is not None:
            return values[kept]
        if not values.is_floating_point() and torch.as_tensor(fill).to(values.dtype).item() != fill:
            raise ValueError(f"values of {values.dtype} cannot hold the fill {fill}")
        return values.masked_fill(~kept.view(*kept.shape, *[1] * (values.ndim - kept.ndim)), fill)


def find_stops(
    token_ids: Tensor,
    stop_ids: int | Collection[int] | Tensor,
    batch: RaggedBatch | None = None,
    *,
    mask: Tensor | None = None,
    context_length: int | Tensor | None = None,
) -> Stops:
    """Find the first of `stop_ids` in each completion.

    Ragged `[tokens]` come with a `batch`, whose prompts and masked tokens are skipped. In padded `[batch, seq]` or
    `[seq]` tokens, `mask` is 0 on padding, and completions start at column `context_length`: a number, or one a row.
    """
    tokens = as_integers("token_ids", token_ids)
    is_stop = torch.isin(tokens, _single_ids(stop_ids).to(tokens.device, non_blocking=True))
    if batch is None:
        return _padded_stops(is_stop, mask, 0 if context_length is None else context_length)
    if not isinstance(batch, RaggedBatch):
        raise TypeError(f"batch must be a RaggedBatch, not a {type(batch).__name__}; padded tokens take mask=")
    if mask is not None or context_length is not None:
        raise ValueError("mask and context_length describe padded tokens; a batch has its own lengths and prompt_lens")
    return _ragged_stops(is_stop, batch.to(tokens.device))


def _single_ids(stop_ids: Any) -> Tensor:
    if isinstance(stop_ids, Collection) and not hasattr(stop_ids, "ndim"):
        stop_ids = list(stop_ids)
        nested = any(getattr(each, "ndim", isinstance(each, Collection)) for each in stop_ids)
    else:
        nested = getattr(stop_ids, "ndim", 0) > 1
    if nested:
        raise ValueError("stop_ids must be single token ids, each of which stops; sequences and text are not supported")
    return as_integers("stop_ids", stop_ids)


def _padded_stops(is_stop: Tensor, mask: Tensor | None, context_length: int | Tensor) -> Stops:
    if is_stop.ndim not in (1, 2):
        raise ValueError(f"padded token_ids must be [batch, seq] or [seq], not {list(is_stop.shape)}")
    rows, width = is_stop.shape[:-1], is_stop.shape[-1]
    starts = as_integers("context_length", context_length)
    if starts.ndim and starts.shape != rows:
        raise ValueError(f"context_length must be one number, or have shape {list(rows)}, not {list(starts.shape)}")
    require((starts >= 0) & (starts <= width), "context_length must lie between 0 and the number of columns", starts)

    real, columns = kept_entries(mask, is_stop), torch.arange(width, device=is_stop.device)
    generated = real & (columns >= starts.to(is_stop.device, non_blocking=True)[..., None])
    hits = is_stop & generated
    kept = real & (hits.cumsum(-1) == hits)  # no hit before this column
    index = ((hits & kept) * (columns + 1)).sum(-1) - 1
    response_mask = kept[..., context_length:] if isinstance(context_length, int) and context_length else None
    return Stops(index, (kept & generated).sum(-1), kept, None, response_mask)


def _ragged_stops(is_stop: Tensor, batch: RaggedBatch) -> Stops:
    if is_stop.ndim != 1:
        raise ValueError(f"token_ids must be packed as [tokens], not {list(is_stop.shape)}")
    batch.check_rows("token_ids", is_stop)
    sequences = batch.sequence_ids
    places = batch.positions - batch.offsets[sequences]
    flags = batch.loss_mask
    generated = places >= batch.prompt_lens[sequences] if flags is None else flags
    hits = is_stop[: batch.num_tokens] & generated
    first = batch.lengths.scatter_reduce(0, sequences, places.where(hits, batch.max_length), "amin")
    finished = first < batch.lengths
    lengths = first + finished
    kept = torch.zeros_like(is_stop)
    kept[: batch.num_tokens] = inside = places < lengths[sequences]
    flags = None if flags is None else flags[inside]
    offsets = batch.offsets if batch.has_offsets else None
    cut = RaggedBatch.from_lengths(lengths, batch.prompt_lens, offsets, loss_mask=flags)
    return Stops(first.where(finished, -1), batch.sum(inside & generated), kept, cut, kept[batch.scored_tokens])
