"""Rotary by its formula."""

import torch
from torch import Tensor

from ragged_ops.backends.reference.backend import ReferenceBackend
from ragged_ops.modules.rotary import RotaryBase, RotaryRegistry


@RotaryRegistry.register
class ReferenceRotary(ReferenceBackend, RotaryBase):
    """(a, b) becomes (a cos - b sin, b cos + a sin)."""

    def apply_tables(self, tensors: list[Tensor], cos: Tensor, sin: Tensor) -> list[Tensor]:
        results = [self._rotated(x, cos[:, None], sin[:, None]) for x in tensors]
        if self.config.inplace:
            return [x.copy_(result) for x, result in zip(tensors, results, strict=True)]
        return results

    def _rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        width, interleaved = 2 * self.config.pairs, self.config.interleaved
        turning = x[..., :width].to(cos.dtype)
        a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else turning.chunk(2, -1)
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).flatten(-2)
        return torch.cat([turned.to(x.dtype), x[..., width:]], -1)
