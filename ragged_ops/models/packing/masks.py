"""A model's own attention mask as an index of keys. Padding, windows, chunks and pages are then whatever it says."""

from functools import lru_cache

import torch
from torch import Tensor

from ragged_ops.key_index import KeyIndex


def index_for(
    mask: Tensor | None, is_causal: bool, rows: int, queries: int, keys: int, step: int, device: torch.device
) -> KeyIndex:
    """For `rows` sequences whose keys start `step` rows apart."""
    if mask is None:
        return _unmasked(is_causal, rows, queries, keys, step, device)
    return _of_mask(_visible(mask)[:, 0, :, :keys].to(device).expand(rows, queries, keys), step)


@lru_cache(maxsize=8)
def _unmasked(is_causal: bool, rows: int, queries: int, keys: int, step: int, device: torch.device) -> KeyIndex:
    """As in `scaled_dot_product_attention`, where the first query lines up with the first key."""
    is_stepped = is_causal and queries > 1
    counts = torch.arange(1, queries + 1, device=device) if is_stepped else torch.full((queries,), keys, device=device)
    first = (torch.arange(rows, device=device) * step).repeat_interleave(queries)
    return KeyIndex(first, first + counts.repeat(rows))


def _visible(mask: Tensor) -> Tensor:
    if mask.ndim != 4 or mask.shape[1] != 1:
        raise ValueError(f"our attention takes one mask for all heads, not one of shape {list(mask.shape)}")
    if mask.dtype == torch.bool:
        return mask
    if ((mask != 0) & (mask > torch.finfo(mask.dtype).min / 2)).any():
        raise ValueError("our attention takes no bias in its mask")
    return mask == 0


def _of_mask(visible: Tensor, step: int) -> KeyIndex:
    is_used = visible.any(1)
    places = is_used.flatten().cumsum(0).view_as(is_used) - is_used.long()  # in the list of keys
    counts = visible.count_nonzero(2)
    first, last = (each.view(torch.uint8).argmax(2) for each in (visible, visible.flip(2)))
    first, last = places.gather(1, first), places.gather(1, visible.shape[2] - 1 - last)
    if ((last - first + 1 != counts) & (counts > 0)).any():
        raise ValueError("our attention needs a mask in which each query's keys follow each other, but for padding")
    sequences, columns = is_used.nonzero().unbind(1)
    return KeyIndex(first.flatten(), (first + counts).flatten(), sequences * step + columns)


def as_rows(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, int]:
    """`[sequences, heads, keys, width]` as `[rows, heads, width]`, and the rows between two sequences' first keys."""
    sequences, heads, keys, _ = k.shape
    if (k.requires_grad or v.requires_grad) or not (k.is_contiguous() and v.is_contiguous()):
        return k.transpose(1, 2).flatten(0, 1), v.transpose(1, 2).flatten(0, 1), keys
    rows = (sequences - 1) * heads * keys + keys  # a cache is read where it lies
    k, v = (x.as_strided((rows, heads, x.shape[3]), (x.shape[3], keys * x.shape[3], 1)) for x in (k, v))
    return k, v, heads * keys
