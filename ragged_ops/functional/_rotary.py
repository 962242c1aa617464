"""Rotary as a function, with the caller's own tables."""

import torch
from torch import Tensor

from ragged_ops.checks import as_integers, require, require_tensors
from ragged_ops.configs.rotary import RotaryConfig
from ragged_ops.functional._cache import cached_module
from ragged_ops.layout import Integers
from ragged_ops.modules import rotary_kernel  # noqa: F401  (an exported program needs its operators)
from ragged_ops.modules.rotary import RotaryBase


def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Integers | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    backend: str = "auto",
    *,
    rotary_dim: int | None = None,
) -> Tensor:
    """Rotate `x`, `[tokens, heads, head_dim]` or `[batch, seq, heads, head_dim]`, by rows of the given tables.

    `positions` picks each token's row of `[rows, width]` tables. Without it, the tables hold one row for each token.
    A table has one value for each pair (half-width) or holds each value twice (full-width). Full-width tables that
    rotate only part of the head need `rotary_dim`.
    """
    require_tensors(x=x, cos=cos, sin=sin)
    if x.ndim not in (3, 4):
        raise ValueError(f"x must be [tokens, heads, head_dim] or [batch, seq, heads, head_dim], not {list(x.shape)}")
    _check_tables(x, cos, sin)
    if positions is not None:
        cos, sin = _look_up(cos, sin, as_integers("positions", positions, x.device))
    if rotary_dim is None:
        rotary_dim = _infer_rotary_dim(x, sin)
    elif 2 * cos.shape[-1] != rotary_dim and cos.shape[-1] != rotary_dim:
        raise ValueError(f"tables for rotary_dim {rotary_dim} must be that wide or half; got {cos.shape[-1]}")
    module: RotaryBase = cached_module(
        RotaryConfig,
        head_dim=x.shape[-1],
        rotary_dim=rotary_dim,
        interleaved=interleaved,
        inplace=inplace,
        backend=backend,
        dtype=x.dtype,
        device=x.device,
    )
    module.check_inputs(x=x)
    if cos.shape[-1] == rotary_dim:
        cos, sin = _half_width(cos, sin)
    cos, sin = (_for_each_token(x, table, "the tables" if positions is None else "positions") for table in (cos, sin))

    if x.ndim == 3:
        return module.apply_tables([x], cos, sin)[0]
    is_view = x.stride(0) == x.shape[1] * x.stride(1) or x.shape[0] == 1 or x.shape[1] == 1
    out: Tensor = module.apply_tables([x.flatten(0, 1)], cos, sin)[0].unflatten(0, x.shape[:2])
    if not inplace:
        return out
    return x if is_view else x.copy_(out)


def _check_tables(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    if cos.shape != sin.shape or cos.ndim < 2:
        raise ValueError(f"cos and sin must both be [rows, width]; got {list(cos.shape)} and {list(sin.shape)}")
    for name, table in (("cos", cos), ("sin", sin)):
        if table.device != x.device:
            raise ValueError(f"{name} is on {table.device}, but x is on {x.device}")
        if not table.is_floating_point():
            raise ValueError(f"{name} must hold floats, not {table.dtype}")
        if table.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires grad, but rotary gives its tables no gradient: detach it")


def _infer_rotary_dim(x: Tensor, sin: Tensor) -> int:
    width, head_dim = sin.shape[-1], x.shape[-1]
    if width == head_dim:
        return width
    if 2 * width > head_dim:
        raise ValueError(
            f"tables of width {width} do not fit heads of {head_dim}; if they are full-width, pass rotary_dim"
        )
    if width >= 4 and width % 2 == 0:
        # The shape cannot tell a half-width table from a full-width one for part of the head, but its values can.
        # One pair of columns for each way of repeating is enough, if it agrees in every row.
        first = sin[..., 0]
        halves, neighbours = (first == sin[..., width // 2]).all(), (first == sin[..., 1]).all()
        require(
            ~((halves | neighbours) & first.any()),
            f"the tables hold each value twice: pass rotary_dim={width} if they are full-width, or {2 * width} if not",
        )
    return 2 * width


def _half_width(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Models repeat their tables as halves (abcabc) or as neighbours (aabbcc), however they pair a head's values."""
    half = cos.shape[-1] // 2
    halves, neighbours = (sin[..., :half] == sin[..., half:]).all(), (sin[..., 0::2] == sin[..., 1::2]).all()
    require(halves | neighbours, "full-width tables must hold each value twice, as halves or as neighbours")
    cos, sin = (torch.where(halves, table[..., :half], table[..., 0::2]) for table in (cos, sin))
    return cos, sin


def _look_up(cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    if cos.ndim != 2:
        raise ValueError(f"with positions, the tables must be [rows, width], not {list(cos.shape)}")
    require((positions >= 0) & (positions < cos.shape[0]), "positions must lie within the tables' rows", positions)
    return torch.embedding(cos, positions), torch.embedding(sin, positions)


def _for_each_token(x: Tensor, table: Tensor, source: str) -> Tensor:
    """`[tokens, pairs]` in the dtype of the arithmetic. The sequences of a dense batch may share their rows."""
    tokens, given = x.shape[:-2], table.shape[:-1]
    if not any(given == shape for shape in (tokens, tokens[-1:], (1, tokens[-1]))):
        raise ValueError(f"x has {list(tokens)} tokens, but {source} cover {list(given)}")
    if x.ndim == 4:
        table = table.expand(*tokens, -1)
    return table.flatten(0, -2).to(torch.promote_types(x.dtype, torch.float32)).contiguous()
