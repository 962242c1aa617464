"""What a backend supplies to the ops over the vocabulary, and the tiled loops that it inherits."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ragged_ops.vocab.entries import Tile
from ragged_ops.vocab.logits import Gradients, Logits, Rows
from ragged_ops.vocab.stats import State

__all__ = ["Kernels"]

ROW_PADDING = 16
"""Keeps the rows of a tile whose width is a power of two out of one another's cache sets."""


def spans(total: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, total)) for start in range(0, total, max(step, 1))]


class Kernels:
    """The arithmetic of a pass. Every method has a default in PyTorch; a backend overrides those that it does better.

    Arguments are validated, two-dimensional and free of autograd, and may have any strides. `sides` holds one `Logits`,
    or two for KL. In `tiles` they are already projected: `weight` is None.
    """

    def fold(self, state: State, tiles: Sequence[Logits]) -> None:
        """The state of these logits, merged into `state` in place."""
        state.fold([Tile(tile) for tile in tiles])

    def gradient(self, state: State, upstream: Tensor, tiles: Sequence[Logits], outs: Sequence[Rows | None]) -> None:
        """The gradient of each tile's `x`, written to `outs`, which may be that same memory."""
        sides = [Tile(tile) for tile in tiles]
        for side, grad, out in zip(sides, state.gradient(upstream, sides), outs, strict=True):
            if out is not None:
                out.write(side.chain(grad))

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, accumulate: bool = False) -> None:
        """out = a @ b, or out += a @ b, with no rounding below the dtype of `out`."""
        torch.addmm(out, a.to(out.dtype), b.to(out.dtype), beta=accumulate, out=out)

    def dots(self, hidden: Tensor, weight: Tensor, rows: Tensor, columns: Tensor, out: Tensor) -> None:
        """out[i] = hidden[rows[i]] . weight[columns[i]]"""
        for part in spans(len(out), self.gather_size(weight)):
            products = weight.index_select(0, columns[part]).to(out.dtype).mul_(hidden.index_select(0, rows[part]))
            torch.sum(products, 1, out=out[part])

    def exact_dots(self, rows: int) -> bool:
        """Whether `dots` gives the very bits of `matmul`. If not, `rank` takes a pass to learn the target's logit."""
        return False

    def gather_size(self, weight: Tensor) -> int:
        """How many rows of `weight` to gather at once."""
        return max((2**18 if weight.is_cpu else 2**24) // weight.shape[1], 1)

    def tile_shape(self, sides: Sequence[Logits], backward: bool) -> tuple[int, int]:
        """The most rows and columns of logits that exist at once."""
        return (512, 2048) if sides[0].x.table.is_cpu else (2048, 8192)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """A large result, about to be written."""
        return torch.empty(shape, dtype=dtype, device=device)

    def may_wait(self, tensor: Tensor) -> bool:
        """Whether the host may read values. If so ignored rows are dropped; if not, `Logits.live` marks them."""
        return tensor.is_cpu

    def reduce(self, state: State, sides: Sequence[Logits]) -> None:
        """Fold all of `sides` into an empty `state`. Override it to fuse the projection with the fold."""
        rows, width = state.data.shape[0], sides[0].width
        tile_rows, tile_width = self.tile_shape(sides, backward=False)
        if 0 < rows <= tile_rows and 0 < width <= tile_width and sides[0].weight is None and sides[-1].weight is None:
            return self.fold(state, sides)  # slicing out the one tile would be most of a small call
        buffers = [self._buffer(side, tile_rows, tile_width) for side in sides]
        for block in spans(rows, tile_rows):
            part, inputs = state.select(block), [self._gathered(side.select(block)) for side in sides]
            for columns in spans(width, tile_width):
                pairs = zip(inputs, buffers, strict=True)
                self.fold(part, [self._projected(side.select(slice(None), columns), out) for side, out in pairs])

    def differentiate(
        self, state: State, upstream: Tensor, sides: Sequence[Logits], grads: Sequence[Gradients]
    ) -> None:
        """Fill `grads`, computing each tile of the logits again. Columns are outermost, so that only one tile's rows of
        a narrow weight gradient need a wide accumulator."""
        rows, width = state.data.shape[0], sides[0].width
        tile_rows, tile_width = self.tile_shape(sides, backward=True)
        buffers = [self._buffer(side, tile_rows, tile_width) for side in sides]
        for columns in spans(width, tile_width):
            sums = [column_sums(side, grad, columns) for side, grad in zip(sides, grads, strict=True)]
            for block in spans(rows, tile_rows):
                inputs = [self._gathered(side.select(block, columns)) for side in sides]
                tiles = [self._projected(side, out) for side, out in zip(inputs, buffers, strict=True)]
                outs = [
                    (grad.x and grad.x.select(block, columns))
                    if side.weight is None
                    else tile.x
                    if grad.wanted
                    else None
                    for side, tile, grad in zip(sides, tiles, grads, strict=True)
                ]
                self.gradient(state.select(block), upstream[block], tiles, outs)
                for side, tile, total in zip(inputs, tiles, sums, strict=True):
                    self._through_projection(side, tile.x.table, total, block)
            for grad, total in zip(grads, sums, strict=True):
                grad.narrow(total, columns)

    def _through_projection(self, side: Logits, grad_logits: Tensor, sums: Gradients, block: slice) -> None:
        if side.weight is None:
            return
        if sums.x is not None:
            self.matmul(grad_logits, side.weight, sums.x.table[block], accumulate=True)
        if sums.weight is not None:
            self.matmul(grad_logits.T, side.x.table, sums.weight, accumulate=True)
        if sums.bias is not None:
            sums.bias += grad_logits.sum(0)

    def _buffer(self, side: Logits, rows: int, width: int) -> Tensor | None:
        if side.weight is None:
            return None
        return self.empty(
            (min(rows, side.x.count), min(width, side.width) + ROW_PADDING), side.dtype, side.weight.device
        )

    def _gathered(self, side: Logits) -> Logits:
        """With its hidden states in hand. Those of ignored rows are zeroed: they may hold NaN, and 0 * NaN spreads."""
        if side.weight is None:
            return side
        hidden = side.x.read()
        return replace(side, x=Rows(hidden if side.live is None else hidden.where(side.live[:, None], 0)))

    def _projected(self, side: Logits, buffer: Tensor | None) -> Logits:
        if side.weight is None or buffer is None:
            return side
        out = buffer[: side.x.count, : side.width]
        self.matmul(side.x.table, side.weight.T, out)
        return replace(side, x=Rows(out), weight=None)


def column_sums(side: Logits, grads: Gradients, columns: slice) -> Gradients:
    """Zeroed accumulators for these columns: the gradients themselves, if they are wide enough."""

    def accumulator(grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        return grad[columns].zero_() if grad.dtype == side.dtype else torch.zeros_like(grad[columns], dtype=side.dtype)

    return Gradients(grads.x, accumulator(grads.weight), accumulator(grads.bias))
