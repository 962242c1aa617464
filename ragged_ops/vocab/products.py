"""Matmuls on a GPU's matrix units that round no more than they are told to."""

import torch
from torch import Tensor

PIECES = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
"""How many bfloat16 values, of 8 bits each, sum to a value of each dtype."""


def _pieces(tensor: Tensor, most: int) -> list[Tensor]:
    pieces = [tensor.bfloat16()]
    for _ in range(min(PIECES[tensor.dtype], most) - 1):
        tensor = tensor - pieces[-1]  # exact, and in float32
        pieces.append(tensor.bfloat16())
    return pieces


def add_product(out: Tensor, a: Tensor, b: Tensor, precision: torch.dtype = torch.float32) -> None:
    """float32 `out` += a @ b, to the bits of `precision` and with the range of float32, even if TF32 is on."""
    most = PIECES[precision]
    rights = _pieces(b, most)
    for order, left in enumerate(_pieces(a, most)):
        for right in rights[: most - order]:
            if out.is_cuda:
                torch.addmm(out, left, right, out_dtype=out.dtype, out=out)
            else:
                torch.addmm(out, left.float(), right.float(), out=out)
