"""Rotary on the Triton kernel."""

from torch import Tensor

from ragged_ops.backends.triton.backend import TritonBackend
from ragged_ops.modules.rotary import RotaryRegistry
from ragged_ops.modules.rotary_kernel import RotaryKernel


@RotaryRegistry.register
class TritonRotary(TritonBackend, RotaryKernel):
    """q and k in one launch."""

    @staticmethod
    def rotate(
        tensors: list[Tensor], cos: Tensor, sin: Tensor, interleaved: bool, inverse: bool, inplace: bool
    ) -> list[Tensor]:
        from ragged_ops.backends.triton.kernels.rotary import rotate

        results = tensors if inplace else [x.new_empty(x.shape) for x in tensors]
        rotate(tensors, results, cos, sin, interleaved, inverse)
        return results
