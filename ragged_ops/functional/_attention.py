"""Attention as a function."""

from torch import Tensor

from ragged_ops.batch import RaggedBatch
from ragged_ops.checks import require_tensors
from ragged_ops.configs.attention import AttentionConfig
from ragged_ops.functional._cache import cached_module
from ragged_ops.key_index import KeyIndex
from ragged_ops.layout import Integers
from ragged_ops.modules.attention import AttentionBase


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: RaggedBatch | KeyIndex | Integers,
    kv_batch: RaggedBatch | Integers | None = None,
    *,
    causal: bool = True,
    scale: float | None = None,
    dropout: float | None = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    batch_invariant: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Attention within each sequence of `[tokens, heads, head_dim]` inputs.

    `batch` and `kv_batch` are ragged batches or their `cu_seqlens`, and a `KeyIndex` takes the place of both.
    The options are `AttentionConfig`'s, and `dropout` applies whenever it is given.
    """
    require_tensors(q=q)
    if q.ndim != 3:
        raise ValueError(f"q must be [tokens, heads, head_dim], not {list(q.shape)}")
    module: AttentionBase = cached_module(
        AttentionConfig,
        head_dim=q.shape[-1],
        causal=causal,
        scale=scale,
        dropout=dropout,
        sliding_window=sliding_window,
        softcap=softcap,
        backend=backend,
        batch_invariant=batch_invariant,
        dtype=q.dtype,
        device=q.device,
    )
    layout = batch if isinstance(batch, KeyIndex) else _as_batch(batch)
    out: Tensor = module(q, k, v, layout, None if kv_batch is None else _as_batch(kv_batch), sinks)
    return out


def _as_batch(layout: RaggedBatch | Integers) -> RaggedBatch:
    return layout if isinstance(layout, RaggedBatch) else RaggedBatch(layout)
