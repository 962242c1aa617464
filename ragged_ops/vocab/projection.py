"""From hidden states to raw logits, and their gradient back, on a backend's matmul: a weight, a bias and an adapter."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from ragged_ops.vocab.logits import Gradients, Logits, Rows, spans
from ragged_ops.vocab.tiles import softcapped

ROW_PADDING = 16
"""Aligns the rows of a tile, and keeps them out of one another's cache sets if its width is a power of two."""
DOTS_AT_ONCE = 64
ROUNDS_FROM_WIDTH = 64
"""The narrowest gradient for which the logits' gradient is rounded to bfloat16. That errs by a share of each term of a
sum. In a narrow row the terms of every entry can cancel at once, and the rounding takes longer than it saves."""
PIECES = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
"""How many bfloat16 values, of 8 bits each, sum to a value of each dtype."""


class Matmuls:
    """The part of a backend that makes logits, whatever is then done with them."""

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, accumulate: bool = False) -> None:
        """out = a @ b, or out += a @ b, with no rounding below the dtype of `out`."""
        torch.addmm(out, a.to(out.dtype), b.to(out.dtype), beta=accumulate, out=out)

    def project(self, hidden: Tensor, weight: Tensor, out: Tensor, accumulate: bool = False) -> None:
        """The matmul that makes logits, and so decides their bits."""
        self.matmul(hidden, weight.T, out, accumulate)

    def add_gradient(self, total: Tensor, a: Tensor, b: Tensor, precision: torch.dtype) -> None:
        """total += a @ b, for a gradient that will be rounded to `precision`."""
        self.matmul(a, b, total, accumulate=True)

    def dots(self, hidden: Tensor, weight: Tensor, rows: Tensor, columns: Tensor, out: Tensor) -> None:
        """out[i] = hidden[rows[i]] . weight[columns[i]]. The default takes the diagonals of small matmuls."""
        for part in spans(len(out), DOTS_AT_ONCE):
            square = out.new_empty(part.stop - part.start, part.stop - part.start)
            self.project(hidden[rows[part]], weight[columns[part]], square)
            out[part] = square.diagonal()

    def exact_dots(self) -> bool:
        """Whether `dots` gives the very bits of `matmul`. If not, `rank` takes a pass to learn the target's logit."""
        return False

    def softcapped(self, y: Tensor, scale: float, softcap: float) -> Tensor:
        """The softcap of PyTorch's own steps. With the bits of the backend's kernels, a support replays a draw."""
        return softcapped(y, scale, softcap)

    def set_bits(self, ids: Tensor, bounds: Tensor, vocab_size: int, bitmask: Tensor) -> bool:
        """Set the bits of each row's run of ids. False if there is no kernel for it, or an id is bad or repeated."""
        return False

    def gather_size(self, weight: Tensor) -> int:
        """How many rows of `weight` to gather at once."""
        return max((2**18 if weight.is_cpu else 2**24) // weight.shape[1], 1)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """A large result, about to be written."""
        return torch.empty(shape, dtype=dtype, device=device)

    def may_wait(self, tensor: Tensor) -> bool:
        """Whether the host may read values. If so ignored rows are dropped; if not, `Logits.live` marks them."""
        return tensor.is_cpu


def tile_buffer(matmuls: Matmuls, side: Logits, rows: int, width: int, dtype: torch.dtype) -> Tensor | None:
    """Room for a tile of these logits, unless they exist already."""
    if side.weight is None:
        return None
    stride = (-(-min(width, side.width) // ROW_PADDING) + 1) * ROW_PADDING
    return matmuls.empty((min(rows, side.x.count), stride), dtype, side.weight.device)


def gathered(side: Logits) -> Logits:
    """With its hidden states in hand. Those of ignored rows are zeroed: they may hold NaN, and 0 * NaN spreads."""
    if side.weight is None:
        return side
    hidden = side.x.read()
    hidden = hidden if side.live is None else hidden.where(side.live[:, None], 0)
    return replace(side, x=Rows(hidden), adapter=side.adapter and gathered(side.adapter))


def projected(matmuls: Matmuls, side: Logits, buffer: Tensor | None) -> Logits:
    """The same logits, from a product that is written to `buffer`. The side must be `gathered`."""
    if side.weight is None or buffer is None:
        return side
    out = buffer[: side.x.count, : side.width]
    for term in side.terms:
        assert term.weight is not None
        matmuls.project(term.x.table, term.weight, out, accumulate=term is not side)
    return replace(side, x=Rows(out), weight=None, adapter=None)


def values_at(matmuls: Matmuls, side: Logits, rows: Tensor, columns: Tensor) -> Tensor:
    """x at these places, projected if need be."""
    if side.weight is None:
        return side.x.table[side.x.locate(rows), columns].to(side.dtype)
    out = torch.empty(len(rows), dtype=side.dtype, device=rows.device)
    matmuls.dots(side.x.table, side.weight, side.x.locate(rows), columns, out)
    return out if side.adapter is None else out.add_(values_at(matmuls, side.adapter, rows, columns))


def column_sums(side: Logits, grads: Gradients, columns: slice) -> Gradients:
    """Zeroed accumulators for these columns: the gradients themselves, if they are wide enough."""

    def accumulator(grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        return grad[columns].zero_() if grad.dtype == side.dtype else torch.zeros_like(grad[columns], dtype=side.dtype)

    adapter = grads.adapter and column_sums(side, grads.adapter, columns)
    return Gradients(grads.x, accumulator(grads.weight), accumulator(grads.bias), adapter)


def store_sums(sums: Gradients, grads: Gradients, columns: slice) -> None:
    """Round these columns' finished accumulators into the gradients."""
    for wide, narrow in zip(sums.terms, grads.terms, strict=True):
        for total, grad in ((wide.weight, narrow.weight), (wide.bias, narrow.bias)):
            if total is not None and grad is not None and grad.dtype != total.dtype:
                grad[columns] = total


def gradient_precision(operand: Tensor) -> torch.dtype:
    """How much of the logits' gradient that of these hidden states, or of this weight, needs."""
    return operand.dtype if operand.shape[1] >= ROUNDS_FROM_WIDTH else torch.promote_types(operand.dtype, torch.float32)


def add_gradients(matmuls: Matmuls, side: Logits, grad_logits: Tensor, sums: Gradients, rows: slice) -> None:
    """Take the gradient of a tile of raw logits back through the `gathered` side that made it."""
    for term, total in zip(side.terms, sums.terms, strict=True):
        if term.weight is None:
            return
        if total.x is not None:
            matmuls.add_gradient(total.x.table[rows], grad_logits, term.weight, gradient_precision(term.x.table))
        if total.weight is not None:
            matmuls.add_gradient(total.weight, grad_logits.T, term.x.table, gradient_precision(term.weight))
        if total.bias is not None:
            total.bias += grad_logits.sum(0, dtype=total.bias.dtype)


def add_gradients_at(
    matmuls: Matmuls, side: Logits, rows: Tensor, columns: Tensor, real: Tensor, grad: Tensor, grads: Gradients
) -> None:
    """Add the gradient of `values_at` to zeroed `grads`. Places that are not `real` have a gradient of 0."""
    if side.weight is None:
        if grads.x is not None:
            grads.x.table.index_put_((grads.x.locate(rows), columns), grad.to(grads.x.table.dtype), accumulate=True)
        return
    if side.adapter is not None and grads.adapter is not None:
        add_gradients_at(matmuls, side.adapter, rows, columns, real, grad, grads.adapter)
    if grads.bias is not None:
        grads.bias.copy_(grad.new_zeros(side.width).index_add_(0, columns, grad))
    weight_sum, slots, touched = grads.weight, columns, None
    if weight_sum is not None and weight_sum.dtype != grad.dtype:
        if matmuls.may_wait(slots):
            touched, slots = slots.unique(return_inverse=True)
        weight_sum = grad.new_zeros(side.width if touched is None else len(touched), weight_sum.shape[1])
    for part in spans(len(grad), matmuls.gather_size(side.weight)):
        scale = grad[part, None]
        if grads.x is not None:
            grads.x.table.index_add_(0, rows[part], side.weight[columns[part]] * scale)
        if weight_sum is not None:
            hidden = side.x.table[side.x.locate(rows[part])].where(real[part, None], 0)
            weight_sum.index_add_(0, slots[part], hidden * scale)
    if grads.weight is None or weight_sum is None:
        return
    if touched is None:
        grads.weight.copy_(weight_sum)  # nothing, if it was summed in place
    else:
        grads.weight[touched] = weight_sum.to(grads.weight.dtype)


def _pieces(tensor: Tensor, most: int) -> list[Tensor]:
    pieces = [tensor.bfloat16()]
    for _ in range(min(PIECES[tensor.dtype], most) - 1):
        tensor = tensor - pieces[-1]  # exact, and in float32
        pieces.append(tensor.bfloat16())
    return pieces


def add_product(out: Tensor, a: Tensor, b: Tensor, precision: torch.dtype = torch.float32) -> None:
    """float32 `out` += a @ b on matrix units, to the bits of `precision`, even if TF32 is on."""
    most = PIECES[precision]
    lefts, rights = _pieces(a, most), _pieces(b, most)
    pairs = [pair for pair in product(range(len(lefts)), range(len(rights))) if sum(pair) < most]
    for i, j in sorted(pairs, key=sum, reverse=True):  # smallest first, or the largest would swamp them
        if out.is_cuda or out.is_meta:
            torch.addmm(out, lefts[i], rights[j], out_dtype=out.dtype, out=out)
        else:
            torch.addmm(out, lefts[i].float(), rights[j].float(), out=out)
