"""Rotary position embedding: each pair of a head's values turns by an angle that grows with the token's position."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ragged_ops.batch import RaggedBatch
from ragged_ops.checks import as_integers, may_skip_dispatcher, require, require_tensors
from ragged_ops.configs.rotary import RotaryConfig
from ragged_ops.layout import Integers
from ragged_ops.modules.rotary_tables import Tables
from ragged_ops.registry import ModuleBase, Registry
from ragged_ops.tracing import assume, is_traced

__all__ = ["RotaryBase", "RotaryRegistry"]

# A model's layers rotate by the same angles, so the tables are made once and live as long as their batch.
_BATCH_TABLES: WeakKeyDictionary[RaggedBatch, dict[object, tuple[Tensor, Tensor]]] = WeakKeyDictionary()


class RotaryBase(ModuleBase[RotaryConfig]):
    """Rotates q and k, `[tokens, heads, head_dim]`. A backend with a kernel inherits `RotaryKernel` instead."""

    def __init__(self, config: RotaryConfig) -> None:
        super().__init__(config)
        self._tables = Tables(config)
        self._tables_key = config.model_dump_json(exclude={"backend", "backend_options", "inplace"})

    def apply_tables(self, tensors: list[Tensor], cos: Tensor, sin: Tensor) -> list[Tensor]:
        """Rotate validated tensors, differentiably, by contiguous `[tokens, pairs]` tables in float32 or float64.

        The default is the formula: (a, b) becomes (a cos - b sin, b cos + a sin).
        """
        results = [self._rotated(x, cos[:, None], sin[:, None]) for x in tensors]
        return overwrite(tensors, results) if self.config.inplace else results

    def _rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        width, interleaved = 2 * self.config.pairs, self.config.interleaved
        turning = x[..., :width].to(cos.dtype)
        a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else turning.chunk(2, -1)
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).flatten(-2)
        return torch.cat([turned.to(x.dtype), x[..., width:]], -1)

    def forward(
        self, q: Tensor, k: Tensor | None, batch: RaggedBatch | None = None, positions: Integers | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """q and k at the batch's positions, or at `positions`: `[tokens]`, or `[axes, tokens]` for M-RoPE.

        If `k` is None, only q is rotated, and None is returned for k.
        """
        self._validate(q, q if k is None else k, batch)
        if positions is not None:
            tables = self._make_tables(q, batch, self._checked_positions(q, batch, positions))
        elif batch is None:
            raise ValueError("rotary needs a batch or positions")
        elif not may_skip_dispatcher():  # the tables may be a tracer's or a transform's, and must not be kept
            tables = self._make_tables(q, batch, batch.positions[None])
        else:
            known, key = _BATCH_TABLES.setdefault(batch, {}), (self._tables_key, q.shape[0], q.dtype, q.device)
            if key not in known:
                with torch.inference_mode(False):  # autograd cannot save an inference tensor
                    known[key] = self._make_tables(q, batch, batch.positions[None])
            tables = known[key]
        if k is None:
            return self.apply_tables([q], *tables)[0], None
        q, k = self.apply_tables([q, k], *tables)
        return q, k

    def _validate(self, q: Tensor, k: Tensor, batch: RaggedBatch | None) -> None:
        require_tensors(q=q)
        self.check_inputs(q=q, k=k)
        for name, tensor in (("q", q), ("k", k)):
            if tensor.ndim != 3 or tensor.shape[2] != self.config.head_dim:
                raise ValueError(f"{name} must be [tokens, heads, {self.config.head_dim}], not {list(tensor.shape)}")
        if q.shape[0] != k.shape[0]:
            raise ValueError(f"q has {q.shape[0]} rows, but k has {k.shape[0]}")
        if q.dtype != k.dtype:
            raise ValueError(f"q is {q.dtype}, but k is {k.dtype}")
        if batch is not None:
            if not isinstance(batch, RaggedBatch):
                raise TypeError(f"batch must be a RaggedBatch, not {type(batch).__name__}")
            batch.check_rows("q", q)

    def _checked_positions(self, q: Tensor, batch: RaggedBatch | None, given: Integers) -> Tensor:
        """`[axes, tokens]`, without the padding rows."""
        positions = as_integers("positions", given)
        tokens = q.shape[0] if batch is None else batch.num_tokens
        axes = len(self.config.mrope_section or ())
        has_axes = positions.ndim == 2 and (positions.shape[0] == 1 or positions.shape[0] == axes)
        if not (positions.ndim == 1 or has_axes) or not assume(
            (positions.shape[-1] == tokens) | (positions.shape[-1] == q.shape[0])
        ):
            expected = f"[{tokens}] or [{axes}, {tokens}]" if axes else f"[{tokens}]"
            raise ValueError(f"positions must be {expected}, not {list(positions.shape)}")
        positions = (positions if has_axes else positions[None]).narrow(1, 0, tokens)
        require(positions >= 0, "positions must not be negative", positions)
        return positions

    def _make_tables(self, q: Tensor, batch: RaggedBatch | None, positions: Tensor) -> tuple[Tensor, Tensor]:
        positions = positions.to(q.device, non_blocking=positions.is_cpu)
        cos, sin = self._tables(positions, batch, torch.promote_types(q.dtype, torch.float32))
        padding = q.shape[0] - cos.shape[0]
        if is_traced() or padding:  # these rows turn by nothing
            cos = torch.nn.functional.pad(cos, (0, 0, 0, padding), value=1)
            sin = torch.nn.functional.pad(sin, (0, 0, 0, padding))
        return cos, sin


def overwrite(tensors: list[Tensor], results: list[Tensor]) -> list[Tensor]:
    return [x.copy_(result) for x, result in zip(tensors, results, strict=True)]


RotaryRegistry = Registry("rotary", RotaryConfig, RotaryBase)
