"""Rotary embedding of a long pack."""

from functools import partial

import torch

from ragged_ops import functional as F
from tools.bench.heads import yardstick
from tools.bench.workload import OURS, add


def plain(x, cos, sin, positions):
    cos, sin = cos[positions, None], sin[positions, None]
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def plain_in_place(x, cos, sin, positions):
    return x.copy_(plain(x, cos, sin, positions))


def prepare(setting, inplace):
    tokens, head_dim = setting.size(8192, 16), 128
    x = setting.randn(tokens, setting.size(40, 2), head_dim)
    positions = torch.arange(tokens, device=setting.device)
    angles = positions[:, None] * 10_000 ** (-torch.arange(0, head_dim, 2, device=setting.device) / head_dim)
    tables = angles.cos(), angles.sin(), positions

    def contender(rotate):
        own = x.clone() if inplace else x
        return lambda: {"x": rotate(own, *tables)}

    formula = plain_in_place if inplace else plain
    return {
        OURS: contender(partial(F.rotary, inplace=inplace)),
        "eager": contender(formula),
        "torch.compile": contender(torch.compile(formula)),
    } | ({"copy_": yardstick(torch.empty_like(x).copy_, x)} if inplace else {"clone": yardstick(x.clone)})


add("rotary", "Rotary, 8,192 x 40 x 128, float32", partial(prepare, inplace=False))
add("rotary-in-place", "Rotary, 8,192 x 40 x 128, float32, in place", partial(prepare, inplace=True))
