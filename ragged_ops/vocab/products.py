"""Matmuls on a GPU's matrix units that round no more than they are told to."""

from itertools import product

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
    lefts, rights = _pieces(a, most), _pieces(b, most)
    pairs = [pair for pair in product(range(len(lefts)), range(len(rights))) if sum(pair) < most]
    for i, j in sorted(pairs, key=sum, reverse=True):  # smallest first, or the largest would swamp them
        if out.is_cuda:
            torch.addmm(out, lefts[i], rights[j], out_dtype=out.dtype, out=out)
        else:
            torch.addmm(out, lefts[i].float(), rights[j].float(), out=out)
