"""Rotary in PyTorch."""

from torch import Tensor

from ragged_ops.backends.torch.backend import TorchBackend
from ragged_ops.modules.rotary import RotaryRegistry
from ragged_ops.modules.rotary_kernel import RotaryKernel
from ragged_ops.tracing import is_compiling

# On a CPU, tiles of this many values keep the temporaries in cache.
TILE = 1 << 18


@RotaryRegistry.register
class TorchRotary(TorchBackend, RotaryKernel):
    """Elementwise PyTorch, a tile of tokens at a time."""

    traceable = True

    @staticmethod
    def rotate(
        tensors: list[Tensor], cos: Tensor, sin: Tensor, interleaved: bool, inverse: bool, inplace: bool
    ) -> list[Tensor]:
        pairs = cos.shape[1]
        first, second = (
            (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
        )
        cos, sin = cos[:, None], (-sin if inverse else sin)[:, None]
        results = tensors if inplace else [x.new_empty(x.shape) for x in tensors]
        for x, out in zip(tensors, results, strict=True):
            for rows in _tiles(x):
                a, b = x[rows, :, first].to(cos.dtype), x[rows, :, second].to(cos.dtype)
                turned = (a * cos[rows]).addcmul_(b, sin[rows], value=-1), (b * cos[rows]).addcmul_(a, sin[rows])
                out[rows, :, first], out[rows, :, second] = turned
            if not inplace and 2 * pairs < x.shape[2]:
                out[..., 2 * pairs :] = x[..., 2 * pairs :]
        return results


def _tiles(x: Tensor) -> list[slice]:
    if is_compiling() or not x.is_cpu or x.numel() <= TILE:
        return [slice(None)]
    tokens = max(TILE // x[0].numel(), 1)
    return [slice(start, start + tokens) for start in range(0, len(x), tokens)]
