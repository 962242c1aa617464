"""Attention: each sequence's queries see that sequence's keys, and no others."""

from abc import ABC, abstractmethod
from contextlib import nullcontext

import torch
from torch import Tensor

from ragged_ops.batch import RaggedBatch
from ragged_ops.configs.attention import AttentionConfig
from ragged_ops.registry import ModuleBase, Registry

__all__ = ["AttentionBase", "AttentionRegistry"]


class AttentionBase(ModuleBase[AttentionConfig], ABC):
    """Variable-length attention over `[tokens, heads, head_dim]`. A backend supplies `attend`."""

    @abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: RaggedBatch, kv_batch: RaggedBatch) -> Tensor:
        """Attention of validated inputs, which share a dtype and have no padding rows."""

    @property
    def scale(self) -> float:
        return self.config.scale or float(self.config.head_dim**-0.5)

    @property
    def dropout(self) -> float:
        return self.config.dropout if self.training else 0.0

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, batch: RaggedBatch, kv_batch: RaggedBatch | None = None
    ) -> Tensor:
        """One row for each row of `q`. Padding rows, and queries that see no key, give zeros.

        `kv_batch` describes `k` and `v` where their lengths differ from the queries', as with a KV cache.
        """
        kv_batch = batch if kv_batch is None else kv_batch
        self._validate(q, k, v, batch, kv_batch)
        # Under autocast a model's q and k often come out of rotary wider than its v.
        dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
        device = q.device.type
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            out = self.attend(
                q[: batch.num_tokens].to(dtype),
                k[: kv_batch.num_tokens].to(dtype),
                v[: kv_batch.num_tokens].to(dtype),
                batch,
                kv_batch,
            )
        padding = q.shape[0] - batch.num_tokens
        return torch.nn.functional.pad(out, (0, 0, 0, 0, 0, padding)) if padding else out

    def _validate(self, q: Tensor, k: Tensor, v: Tensor, batch: RaggedBatch, kv_batch: RaggedBatch) -> None:
        self.check_inputs(q=q, k=k, v=v)
        for name, tensor, layout in (("q", q, batch), ("k", k, kv_batch), ("v", v, kv_batch)):
            if not isinstance(layout, RaggedBatch):
                raise TypeError(f"the batch of {name} must be a RaggedBatch, not {type(layout).__name__}")
            if tensor.ndim != 3 or (name != "v" and tensor.shape[2] != self.config.head_dim):
                raise ValueError(f"{name} must be [tokens, heads, {self.config.head_dim}], not {list(tensor.shape)}")
            layout.check_rows(name, tensor)
        if k.shape[:2] != v.shape[:2]:
            raise ValueError(f"k and v must have the same tokens and heads; got {list(k.shape)} and {list(v.shape)}")
        if not 0 < k.shape[1] <= q.shape[1] or q.shape[1] % k.shape[1]:
            raise ValueError(f"q's {q.shape[1]} heads must be a multiple of k's {k.shape[1]}")
        if len(batch) != len(kv_batch):
            raise ValueError(f"batch has {len(batch)} sequences, but kv_batch has {len(kv_batch)}")
        if kv_batch is batch and k.shape[0] > q.shape[0]:
            raise ValueError(f"k has {k.shape[0]} rows and q only {q.shape[0]}: pass kv_batch to describe them")


AttentionRegistry = Registry("attention", AttentionConfig, AttentionBase)  # type: ignore[type-abstract]
