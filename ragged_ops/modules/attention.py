"""Attention: each sequence's queries see that sequence's keys, and no others."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ragged_ops.batch import RaggedBatch
from ragged_ops.checks import is_autocast, is_transformed, may_skip_dispatcher, require_shape, require_tensors
from ragged_ops.configs.attention import AttentionConfig
from ragged_ops.key_index import KeyIndex
from ragged_ops.modules.attention_index import WithKernel, in_pytorch
from ragged_ops.modules.recompute import draw_seed, gradients, seeded
from ragged_ops.registry import ModuleBase, Registry, shared_module
from ragged_ops.tracing import assume, is_traced

__all__ = ["AttentionBase", "AttentionKernel", "AttentionRegistry"]


class AttentionBase(ModuleBase[AttentionConfig]):
    """Variable-length attention over `[tokens, heads, head_dim]`. A backend supplies `attend`."""

    def __init__(self, config: AttentionConfig) -> None:
        super().__init__(config)
        self._config_json = config.replace(backend=self.backend).model_dump_json()
        self._has_dropout = config.dropout > 0  # a trace that compares a float must start over

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: RaggedBatch, kv_batch: RaggedBatch) -> Tensor:
        """Attention of validated inputs, which share a dtype and have no padding rows."""
        return self.attend_index(self.index_of(batch, kv_batch, q.device), q, k, v, None)

    def attend_index(self, index: KeyIndex, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        """The same over an index, or with sinks. The default writes out the scores of a block of queries at a time."""
        return in_pytorch(self, index, q, k, v, sinks)

    def index_of(self, batch: RaggedBatch, kv_batch: RaggedBatch, device: torch.device) -> KeyIndex:
        return KeyIndex.of(
            batch.to(device), kv_batch, causal=self.config.causal, sliding_window=self.config.sliding_window
        )

    def reads_lengths(self, q: Tensor, v: Tensor, batch: RaggedBatch, kv_batch: RaggedBatch) -> bool:
        """Whether `attend` would read these batches' lengths on the host.

        A trace of that would serve one batch only, so a graph gets the whole call as one operator instead.
        """
        return False

    @property
    def scale(self) -> float:
        return self.config.scale or float(self.config.head_dim**-0.5)

    @property
    def dropout(self) -> float:
        return self.config.dropout if self.training else 0.0

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        batch: RaggedBatch | KeyIndex,
        kv_batch: RaggedBatch | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """One row for each row of `q`. Padding rows, and queries that see no key, give zeros.

        `kv_batch` describes `k` and `v` where their lengths differ from the queries', as with a KV cache. A `KeyIndex`
        takes the place of both batches. `sinks` holds each head's score of one more key, whose value is 0.
        """
        self._validate(q, k, v, sinks)
        if isinstance(batch, KeyIndex):
            self._validate_index(q, k, batch, kv_batch)
            count = len(batch.first)
        else:
            kv_batch = batch if kv_batch is None else kv_batch
            self._validate_batches(q, k, batch, kv_batch)
            count = batch.num_tokens
        # Under autocast a model's q and k often come out of rotary wider than its v.
        dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
        with torch.autocast(q.device.type, enabled=False) if is_autocast(q) else nullcontext():
            q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
            if isinstance(batch, KeyIndex) or kv_batch is None or sinks is not None:
                out: Tensor = self._over_index(q[:count], k, v, batch, kv_batch, sinks)
            elif is_traced() and self.reads_lengths(q, v, batch, kv_batch):
                seed = draw_seed() if self.training and self._has_dropout else None
                whole: Tensor = _OPS.attention(q, k, v, batch.cu_seqlens, kv_batch.cu_seqlens, seed, self._config_json)
                return whole
            else:
                out = self.attend(q[:count], k[: kv_batch.num_tokens], v[: kv_batch.num_tokens], batch, kv_batch)
        padding = q.shape[0] - count
        return torch.nn.functional.pad(out, (0, 0, 0, 0, 0, padding)) if is_traced() or padding else out

    def _over_index(self, q: Tensor, k: Tensor, v: Tensor, batch: Any, kv_batch: Any, sinks: Tensor | None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # an index is read on the host
            return torch.compiler.disable(self._over_index)(q, k, v, batch, kv_batch, sinks)
        return self.attend_index(
            batch if kv_batch is None else self.index_of(batch, kv_batch, q.device), q, k, v, sinks
        )

    def _validate(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> None:
        require_tensors(q=q, k=k, v=v)
        self.check_inputs(q=q, k=k, v=v, sinks=sinks)
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            if tensor.ndim != 3 or (name != "v" and tensor.shape[2] != self.config.head_dim):
                raise ValueError(f"{name} must be [tokens, heads, {self.config.head_dim}], not {list(tensor.shape)}")
        require_shape("sinks", sinks, q.shape[1])
        if k.shape[:2] != v.shape[:2]:
            raise ValueError(f"k and v must have the same tokens and heads; got {list(k.shape)} and {list(v.shape)}")
        if not 0 < k.shape[1] <= q.shape[1] or q.shape[1] % k.shape[1]:
            raise ValueError(f"q's {q.shape[1]} heads must be a multiple of k's {k.shape[1]}")

    def _validate_index(self, q: Tensor, k: Tensor, index: KeyIndex, kv_batch: RaggedBatch | None) -> None:
        if kv_batch is not None or self.config.sliding_window or not self.config.causal:
            raise ValueError("an index says all that a query sees: leave out kv_batch, sliding_window and causal")
        if len(index.first) > len(q) or index.num_rows > len(k) or index.first.device != q.device:
            needed = f"{len(index.first)} queries and {index.num_rows} keys on {index.first.device}"
            raise ValueError(f"the index needs {needed}, not {len(q)} and {len(k)} on {q.device}")

    def _validate_batches(self, q: Tensor, k: Tensor, batch: RaggedBatch, kv_batch: RaggedBatch) -> None:
        for name, tensor, layout in (("q", q, batch), ("k", k, kv_batch)):
            if not isinstance(layout, RaggedBatch):
                raise TypeError(f"the batch of {name} must be a RaggedBatch, not {type(layout).__name__}")
            layout.check_rows(name, tensor)
        if not assume(batch.num_sequences == kv_batch.num_sequences):
            raise ValueError(f"batch has {len(batch)} sequences, but kv_batch has {len(kv_batch)}")
        if kv_batch is batch and not assume(k.shape[0] <= q.shape[0]):
            raise ValueError(f"k has {k.shape[0]} rows and q only {q.shape[0]}: pass kv_batch to describe them")


class AttentionKernel(AttentionBase, ABC):
    """The base of a backend that supplies `kernel`, over an index of keys."""

    @classmethod
    def unsupported(cls, config: AttentionConfig) -> list[str]:
        return super().unsupported(config) + ["has no dropout"] * bool(config.dropout)

    @abstractmethod
    def kernel(self, index: KeyIndex, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Any:
        """The result, and each query's logsumexp for a backend that has `kernel_gradients`, or else None."""

    def reads_lengths(self, q: Tensor, v: Tensor, batch: RaggedBatch, kv_batch: RaggedBatch) -> bool:
        return True

    def attend_index(self, index: KeyIndex, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        inputs = [each.resolve_neg() for each in (q, k, v, sinks) if each is not None]
        if may_skip_dispatcher(*inputs):
            return self.kernel(index, *inputs)[0]  # type: ignore[no-any-return]
        if is_transformed() or is_traced():
            return in_pytorch(self, index, *inputs)
        return WithKernel.apply(self, index, *inputs)  # type: ignore[no-untyped-call, no-any-return]


AttentionRegistry = Registry("attention", AttentionConfig, AttentionBase)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, kv_cu_seqlens: Tensor, seed: Tensor | None, config: str
) -> Tensor:
    """The module of a config in JSON. Its dropout applies if there is a `seed`."""
    settings = AttentionConfig.model_validate_json(config)
    module = shared_module(settings if seed is not None else settings.replace(dropout=0))
    with seeded(seed, q.device):
        out: Tensor = module(q, k, v, RaggedBatch(cu_seqlens), RaggedBatch(kv_cu_seqlens))
    return out.contiguous()


def _attention_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    # An operator runs with autograd switched off in the dispatcher.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
        grads = gradients(lambda *inputs: _attention(*inputs, *rest), [x.detach() for x in (q, k, v)], grad)
    return [x.detach().clone(memory_format=torch.contiguous_format) for x in grads]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.config = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_OPS.attention_backward(grad, *ctx.saved_tensors, ctx.config), None, None, None, None


_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens, Tensor kv_cu_seqlens, Tensor? seed, str config"
_READS_ON_HOST = (torch.Tag.cudagraph_unsafe,)
torch.library.define("ragged_ops::attention", f"({_ARGUMENTS}) -> Tensor", tags=_READS_ON_HOST)
torch.library.impl("ragged_ops::attention", "default", _attention)
torch.library.register_fake("ragged_ops::attention", lambda q, k, v, *_: q.new_empty(*q.shape[:2], v.shape[2]))
torch.library.register_autograd("ragged_ops::attention", _backward, setup_context=_save_inputs)
torch.library.define("ragged_ops::attention_backward", f"(Tensor grad, {_ARGUMENTS}) -> Tensor[]", tags=_READS_ON_HOST)
torch.library.impl("ragged_ops::attention_backward", "default", _attention_backward)
torch.library.register_fake("ragged_ops::attention_backward", lambda *call: [x.new_empty(x.shape) for x in call[1:4]])
_OPS = torch.ops.ragged_ops
