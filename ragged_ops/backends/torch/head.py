"""The ops over the vocabulary, a tile at a time in PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ragged_ops.backends.torch.backend import TorchBackend
from ragged_ops.configs.base import Size
from ragged_ops.modules.entropy import EntropyBase, EntropyRegistry
from ragged_ops.modules.kl import KLBase, KLRegistry
from ragged_ops.modules.logprob import LogProbBase, LogProbRegistry
from ragged_ops.modules.unembed import UnembedBase, UnembedRegistry
from ragged_ops.registry import BackendOptions
from ragged_ops.vocab.logits import Logits
from ragged_ops.vocab.products import add_product
from ragged_ops.vocab.tuned import TunedHead


class TileOptions(BackendOptions):
    tile_rows: Size | None = None
    """The most rows of logits that exist at once."""
    tile_vocab: Size | None = None
    """The most columns of logits that exist at once."""


def _rounds_to_tf32(device: torch.device) -> bool:
    """Trainers often turn it on for the whole process."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and torch.cuda.get_device_capability(device) >= (8, 0)


class TorchKernels(TunedHead, TorchBackend):
    Options = TileOptions
    options: TileOptions

    def tile_shape(self, sides: Sequence[Logits], backward: bool) -> tuple[int, int]:
        rows, width = super().tile_shape(sides, backward)
        if all(side.weight is None for side in sides):  # with no matmul to feed, long rows take fewer merges
            rows, width = max(rows * width // max(sides[0].width, 1), 1), sides[0].width
        return self.options.tile_rows or rows, self.options.tile_vocab or width

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, accumulate: bool = False) -> None:
        on_matrix_units = out.is_cuda and out.dtype == torch.float32
        if on_matrix_units and a.dtype == b.dtype != out.dtype:
            torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(accumulate), out=out)
        elif on_matrix_units and _rounds_to_tf32(out.device):
            add_product(out if accumulate else out.zero_(), a, b)
        else:
            super().matmul(a, b, out, accumulate)


@UnembedRegistry.register
class TorchUnembed(TorchKernels, UnembedBase):
    """Logits from PyTorch's matmul."""


@LogProbRegistry.register
class TorchLogProb(TorchKernels, LogProbBase):
    """Log-probabilities from tiles of logits."""


@EntropyRegistry.register
class TorchEntropy(TorchKernels, EntropyBase):
    """Entropies from tiles of logits."""


@KLRegistry.register
class TorchKL(TorchKernels, KLBase):
    """Divergences from tiles of both sides' logits."""
