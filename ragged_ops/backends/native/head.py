"""The ops over the vocabulary on the SIMD kernels."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ragged_ops.backends.native import calls, library, matmul
from ragged_ops.backends.native.arguments import KERNELS, matrix_of, tile
from ragged_ops.backends.native.backend import NativeBackend
from ragged_ops.modules.head_registry import serves_every_op
from ragged_ops.registry import BackendOptions
from ragged_ops.vocab.edits import Edits, TokenCounts
from ragged_ops.vocab.logits import Logits, Rows
from ragged_ops.vocab.projection import gathered, projected, tile_buffer
from ragged_ops.vocab.reduction import Job, Reduction
from ragged_ops.vocab.reductions.sample import Sample
from ragged_ops.vocab.reductions.scores import Scores
from ragged_ops.vocab.reductions.unembed import Unembed
from ragged_ops.vocab.schedules import Driver
from ragged_ops.vocab.tuned import TunedHead

TILE_ROWS, TILE_WIDTH = 512, 4096
"""8 MiB of logits, which stay in L3. The width is a multiple of kBlock, so tiling changes no bits."""
FEW_LOGITS = 2**19
"""A call with no more projects them all at once, those of ignored rows too."""


class MatmulOptions(BackendOptions):
    matmul: Literal["auto", "native", "vendor"] = "auto"
    """Whose matmul runs. "auto" is ours, except for the bfloat16 products of backward on a CPU with AMX."""


@serves_every_op
class NativeKernels(TunedHead, NativeBackend):
    """SIMD row kernels in C++, over a matmul that sums in a fixed order."""

    reductions = tuple(KERNELS)
    has_plans = True
    Options = MatmulOptions
    options: MatmulOptions

    @classmethod
    def unsupported(cls, config: Any) -> list[str]:
        reasons = super().unsupported(config)
        if config.batch_invariant and config.backend_options.get("matmul") == "vendor":
            reasons.append("is not batch-invariant with the vendor's matmul")
        return reasons

    @property
    def _is_vendors(self) -> bool:
        """Whether the vendor's matmul projects. It copies the weight that it is given, which must be a tile's."""
        return self.options.matmul == "vendor"

    def exact_dots(self) -> bool:
        return not self._is_vendors

    def applies(self, edits: Edits, reduction: Reduction) -> bool:
        """A bitmask always. Penalties only for a draw, which needs no gradient of them."""
        is_counts = [isinstance(each, TokenCounts) and each.generated.stride(1) == 1 for each in edits.sources]
        has_words = edits.allowed is None or edits.allowed.numel() > 0
        return has_words and all(is_counts) and (type(reduction) is Sample or not is_counts)

    def whole_call(self, job: Job) -> Any:
        reduction, (side, *_) = job.reduction, Driver(self, job).sides
        is_draw = type(reduction) is Sample and not reduction.reads_floor
        if not (job.rows and (is_draw or type(reduction) is Scores)):
            return None
        if side.weight is not None:
            if job.rows * side.width > FEW_LOGITS or self._is_vendors:
                return None
            side = projected(self, gathered(side), tile_buffer(self, side, job.rows, side.width, side.dtype))
        compute: Any = calls.draw if is_draw else calls.score
        return compute(reduction, side)

    def reduce(self, state: Reduction, sides: Sequence[Logits]) -> None:
        side = sides[0]
        if isinstance(state, Unembed) and side.weight is not None and side.is_product and not self._is_vendors:
            return self.matmul(side.x.read(), side.weight.T, state.data[:, state.place(side)])
        super().reduce(state, sides)

    def fold(self, state: Reduction, tiles: Sequence[Logits]) -> None:
        name, describe = KERNELS[type(state)]
        library.launch(f"{name}_fold", describe(state, tiles[0]), *map(tile, tiles))

    def gradient(
        self, state: Reduction, upstream: Tensor, tiles: Sequence[Logits], outs: Sequence[Rows | None]
    ) -> None:
        name, describe = KERNELS[type(state)]
        if state.keeps_state:  # unembed's is large, and its kernel takes any strides
            upstream = upstream.contiguous()
        states = [describe(each, tiles[0]) for each in (state, state.with_data(upstream))]
        library.launch(f"{name}_gradient", *states, *map(tile, tiles), *map(matrix_of, outs))

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, accumulate: bool = False) -> None:
        (matmul.vendor_matmul if self._is_vendors else matmul.matmul)(a, b, out, accumulate, None)

    def add_gradient(self, total: Tensor, a: Tensor, b: Tensor, precision: torch.dtype) -> None:
        suits_amx = matmul.is_bfloat16(a, b, precision) and min(a.shape) >= matmul.AMX_FROM_ROWS and matmul.has_amx()
        is_vendors = suits_amx if self.options.matmul == "auto" else self._is_vendors
        (matmul.vendor_matmul if is_vendors else matmul.matmul)(a, b, total, True, precision)

    def softcapped(self, y: Tensor, scale: float, softcap: float) -> Tensor:
        out = torch.empty_like(row := y.reshape(1, -1))
        self.fold(Unembed(data=out), [Logits(Rows(row), scale=scale, softcap=softcap)])
        return out.view(y.shape)

    def dots(self, hidden: Tensor, weight: Tensor, rows: Tensor, columns: Tensor, out: Tensor) -> None:
        matmul.dots(hidden, weight, rows, columns, out)

    def set_bits(self, ids: Tensor, bounds: Tensor, vocab_size: int, bitmask: Tensor) -> bool:
        runs = ids.contiguous(), bounds, *library.matrix(bitmask), len(bounds), vocab_size
        return bool(library.launch("support_call", runs))

    def tile_shape(self, sides: Sequence[Logits], backward: bool) -> tuple[int, int]:
        rows = sides[0].x.count
        if sides[0].weight is None and sides[-1].weight is None:
            return rows, sides[0].width
        if backward or self._is_vendors:  # backward widens a tile's rows of the weight's gradient
            return TILE_ROWS, TILE_WIDTH
        return TILE_ROWS, TILE_WIDTH * max(TILE_ROWS // max(rows, 1), 1)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return library.empty(shape, dtype)
