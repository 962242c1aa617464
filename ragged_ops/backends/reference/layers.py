"""The ops inside a model's layers, by their formulas."""

from typing import Any

from torch import Tensor

from ragged_ops.backends.reference.backend import ReferenceBackend
from ragged_ops.batch import RaggedBatch
from ragged_ops.modules.activation import ActivationBase, ActivationRegistry
from ragged_ops.modules.attention import AttentionBase, AttentionRegistry
from ragged_ops.modules.linear import LinearBase, LinearRegistry
from ragged_ops.modules.norm import NormBase, NormRegistry
from ragged_ops.modules.rotary import RotaryBase, RotaryRegistry


class _InFloat64(ReferenceBackend):
    differentiable = True

    def compute(self: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Any:
        return self.formula(*(None if each is None else each.double() for each in (x, weight, bias))).to(x.dtype)


@LinearRegistry.register
class ReferenceLinear(_InFloat64, LinearBase):
    """The formula in float64."""


@NormRegistry.register
class ReferenceNorm(_InFloat64, NormBase):
    """The formula in float64."""


@ActivationRegistry.register
class ReferenceActivation(_InFloat64, ActivationBase):
    """The formula in float64."""


@RotaryRegistry.register
class ReferenceRotary(ReferenceBackend, RotaryBase):
    """(a, b) becomes (a cos - b sin, b cos + a sin)."""


@AttentionRegistry.register
class ReferenceAttention(ReferenceBackend, AttentionBase):
    """softmax(q k^T) v, with the scores of a block of queries written out."""

    def reads_lengths(self, q: Tensor, v: Tensor, batch: RaggedBatch, kv_batch: RaggedBatch) -> bool:
        return True
