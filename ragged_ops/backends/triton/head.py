"""The ops over the vocabulary on the Triton kernels, which project their own blocks of logits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ragged_ops.backends.triton import norm
from ragged_ops.backends.triton.backend import TritonBackend
from ragged_ops.configs.head import HeadConfig
from ragged_ops.modules.entropy import EntropyBase, EntropyRegistry
from ragged_ops.modules.kl import KLBase, KLRegistry
from ragged_ops.modules.logprob import LogProbBase, LogProbRegistry
from ragged_ops.modules.unembed import UnembedBase, UnembedRegistry
from ragged_ops.vocab.divergence import Divergence
from ragged_ops.vocab.entries import Tile
from ragged_ops.vocab.kernels import column_sums, spans
from ragged_ops.vocab.logits import ALL, Gradients, Logits, Rows
from ragged_ops.vocab.products import add_product
from ragged_ops.vocab.stats import State, Stats
from ragged_ops.vocab.tuned import TunedHead
from ragged_ops.vocab.unembedded import Unembedded

TILE_WIDTH, TILE_ROWS = 8192, 2048
"""64 MiB of float32."""


@cache
def _kernels(state: type[State]) -> Any:
    """The module with a state's `fold` and `gradient`."""
    from ragged_ops.backends.triton.kernels import divergence, stats, unembedded

    return {Stats: stats, Divergence: divergence, Unembedded: unembedded}[state]


def _gradient_dtype(side: Logits) -> torch.dtype:
    """That of a tile of gradient. Never float16, in which a probability times the weight of a loss underflows."""
    narrow = all(each is None or each.dtype == torch.bfloat16 for each in (side.x.table, side.weight, side.bias))
    return torch.bfloat16 if narrow else torch.float32


class TritonKernels(TunedHead, TritonBackend):
    def normalize(self, hidden: Rows, head: HeadConfig, gamma: Tensor | None, beta: Tensor | None) -> Tensor:
        return norm.normalize(hidden.table, hidden.index, gamma, beta, head.norm == "layer", head.eps)

    def may_wait(self, tensor: Tensor) -> bool:
        return False

    def fold(self, state: State, tiles: Sequence[Logits]) -> None:
        _kernels(type(state)).fold(state, *tiles)

    def gradient(self, state: State, upstream: Tensor, tiles: Sequence[Logits], outs: Sequence[Rows | None]) -> None:
        _kernels(type(state)).gradient(state, upstream, *tiles, *outs)

    def dots(self, hidden: Tensor, weight: Tensor, rows: Tensor, columns: Tensor, out: Tensor) -> None:
        from ragged_ops.backends.triton.kernels.dots import dots

        dots(Rows(hidden, rows), Rows(weight, columns), out)

    def tile_shape(self, sides: Sequence[Logits], backward: bool) -> tuple[int, int]:
        if backward and all(side.weight is None for side in sides):
            return sides[0].x.count, sides[0].width
        if backward and all(_gradient_dtype(side) == torch.bfloat16 for side in sides):
            return 4 * TILE_ROWS, TILE_WIDTH  # a long sum in both matmuls pays for reading their accumulators
        return TILE_ROWS, TILE_WIDTH

    def reduce(self, state: State, sides: Sequence[Logits]) -> None:
        if isinstance(state, Stats) and state.top_k > 1:
            self._reduce_with_top_k(state, sides[0])
        else:
            self.fold(state, sides)

    def _reduce_with_top_k(self, state: Stats, side: Logits) -> None:
        """PyTorch selects from tiles of y. Selection is exact, so this is batch-invariant too."""
        tile_rows, tile_width = self.tile_shape([side], backward=False)
        for rows in spans(side.x.count, tile_rows):
            part = state.select(rows)
            for columns in spans(side.width, tile_width):
                recipe = side.select(rows, columns)
                y = torch.empty(recipe.x.count, recipe.width, dtype=side.dtype, device=state.data.device)
                _kernels(Unembedded).write(recipe, y, sharpen=False)
                tile = Logits(Rows(y), temperature=recipe.temperature, start=recipe.start)
                self.fold(part, [tile if side.softcap else replace(tile, scale=side.scale)])
                part.keep_best(*Tile(tile).top(state.top_k))

    def differentiate(
        self, state: State, upstream: Tensor, sides: Sequence[Logits], grads: Sequence[Gradients]
    ) -> None:
        """The kernel projects as it did in forward and writes only the gradient, which the vendor's matmuls take."""
        tile_rows, tile_width = self.tile_shape(sides, backward=True)
        sides = [self._gathered(side) for side in sides]
        for columns in spans(sides[0].width, tile_width):
            sums = [column_sums(side, grad, columns) for side, grad in zip(sides, grads, strict=True)]
            for rows in spans(len(state.data), tile_rows):
                tiles = [side.select(rows, columns) for side in sides]
                outs = [_destination(tile, grad, rows, columns) for tile, grad in zip(tiles, grads, strict=True)]
                self.gradient(state.select(rows), upstream[rows], tiles, outs)
                for tile, out, total in zip(tiles, outs, sums, strict=True):
                    if out is not None:
                        _through_head(tile, out.table, total, rows)
            for grad, total in zip(grads, sums, strict=True):
                grad.narrow(total, columns)


def _destination(tile: Logits, grad: Gradients, rows: slice, columns: slice) -> Rows | None:
    if tile.weight is None:
        return grad.x and grad.x.select(rows, columns)
    if not grad.wanted:
        return None
    aligned = -(-tile.width // 16) * 16  # the vendor's fast kernels need aligned rows
    return Rows(tile.weight.new_empty(tile.x.count, aligned, dtype=_gradient_dtype(tile))).select(
        ALL, slice(tile.width)
    )


def _through_head(tile: Logits, grad_logits: Tensor, sums: Gradients, rows: slice) -> None:
    """Each product is as precise as the dtype of the gradient that it is for."""
    if tile.weight is None:
        return
    if sums.x is not None:
        add_product(sums.x.table[rows], grad_logits, tile.weight, tile.x.table.dtype)
    if sums.weight is not None:
        add_product(sums.weight, grad_logits.T, tile.x.table, tile.weight.dtype)
    if sums.bias is not None:
        sums.bias += grad_logits.sum(0, dtype=torch.float32)


@UnembedRegistry.register
class TritonUnembed(TritonKernels, UnembedBase):
    """Logits from two Triton kernels: gather with norm, and projection."""


@LogProbRegistry.register
class TritonLogProb(TritonKernels, LogProbBase):
    """Log-probabilities from the matmul's epilogue. `top_k` above 1 is selected by PyTorch from bounded tiles, `rank`
    projects twice, and a `support` is reduced by the shared driver."""


@EntropyRegistry.register
class TritonEntropy(TritonKernels, EntropyBase):
    """Entropies from the matmul's epilogue. A `support` is reduced by the shared driver."""


@KLRegistry.register
class TritonKL(TritonKernels, KLBase):
    """Divergences from the epilogue of both sides' matmuls. A `support` is reduced by the shared driver."""
