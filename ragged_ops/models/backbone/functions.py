"""PyTorch's functions, caught while a model runs and given to our ops. No model's class is known here."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ragged_ops.checks import PLAIN_TYPES
from ragged_ops.configs import OpsConfig
from ragged_ops.models.output_layer import as_matmul_input
from ragged_ops.registry import shared_module

DECLINED: Any = None
"""What a replacement gives for a call that is not its op, which PyTorch then runs."""


def _is_plain(first: Any, *others: Any) -> bool:
    """Not quantised, sharded or deferred."""
    given = (first, *(each for each in others if each is not None))
    return all(type(each) in PLAIN_TYPES and each.is_floating_point() for each in given)


class Replacements:
    def __init__(self, ops: OpsConfig) -> None:
        self._ops = ops
        self._modules: dict[object, Any] = {}
        by_op: dict[str, dict[Any, Callable[..., Any]]] = {
            "linear": {
                functional.linear: self._linear,
                torch.addmm: self._addmm,
                torch._grouped_mm: self._grouped,
                **dict.fromkeys((torch.mm, torch.matmul, Tensor.matmul, Tensor.__matmul__), self._matmul),
                **dict.fromkeys((torch.mean, Tensor.mean) if ops.batch_invariant else (), self._mean),
            },
            "norm": {
                functional.layer_norm: partial(self._norm, "layer"),
                functional.rms_norm: partial(self._norm, "rms"),
            },
            "activation": {
                functional.gelu: self._gelu,
                functional.silu: partial(self._activation, "silu"),
                functional.softplus: partial(self._activation, "softplus"),
                **dict.fromkeys((torch.sigmoid, Tensor.sigmoid), partial(self._activation, "sigmoid")),
            },
        }
        self.table = {function: ours for op in ops.in_the_backbone() for function, ours in by_op.get(op, {}).items()}

    def _module(self, op: str, like: Tensor, **fields: Any) -> Any:
        key = op, like.dtype, like.device, *fields.values()
        if key not in self._modules:  # sooner than a config is made
            self._modules[key] = shared_module(self._ops.for_model(op, dtype=like.dtype, device=like.device, **fields))
        return self._modules[key]

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        if not (_is_plain(input, weight, bias) and weight.ndim == 2):
            return DECLINED
        x = as_matmul_input(input)
        return self._module("linear", x).forward(x, as_matmul_input(weight), bias)

    def _matmul(self, a: Tensor, b: Any, **others: Any) -> Any:
        return DECLINED if others or not _is_plain(b) or b.ndim != 2 else self._linear(a, b.T)

    def _addmm(self, bias: Tensor, a: Tensor, b: Tensor, **others: Any) -> Any:
        return DECLINED if others or bias.shape != b.shape[1:] else self._linear(a, b.T, bias)

    def _grouped(self, a: Tensor, b: Tensor, offs: Tensor | None = None, **others: Any) -> Any:
        """A mixture's experts, each on its own run of the rows."""
        has_others = any(each is not None for each in others.values())
        if offs is None or (a.ndim, b.ndim) != (2, 3) or has_others or not _is_plain(a, b):
            return DECLINED
        *runs, rest = a.split([stop - start for start, stop in pairwise([0, *offs.tolist(), len(a)])])
        linear = self._module("linear", a).forward
        parts = [linear(rows, weight.T) for rows, weight in zip(runs, b.unbind(), strict=True) if len(rows)]
        return torch.cat([*parts, rest.new_zeros(len(rest), b.shape[2])])

    def _mean(self, x: Tensor, dim: Any = None, keepdim: bool = False, **others: Any) -> Any:
        """That of a norm which is spelled out. On a CPU PyTorch's own has fixed bits, and on a GPU our matmul does."""
        if x.is_cpu or others or dim != -1 or not _is_plain(x):
            return DECLINED
        total = self._module("linear", x).forward(x, x.new_ones(1, x.shape[-1]))
        return (total if keepdim else total[..., 0]) / x.shape[-1]

    def _norm(self, kind: str, x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: Any = None) -> Any:
        if eps is None or len(shape) != 1 or not _is_plain(x, weight, bias):
            return DECLINED
        x = x.float() if torch.is_autocast_enabled(x.device.type) and not x.is_cpu else x  # as autocast does there
        return self._module("norm", x, kind=kind, eps=eps).forward(x, weight, bias)

    def _activation(self, function: str, x: Tensor, *more: Any, **options: Any) -> Any:
        is_usual = (function, more) == ("softplus", (1, 20)) or not more
        if not (is_usual and all(each is False for each in options.values()) and _is_plain(x)):  # as inplace=False
            return DECLINED
        return self._module("activation", x, function=function).forward(x)

    def _gelu(self, x: Tensor, approximate: str = "none") -> Any:
        return self._activation("gelu" if approximate == "none" else "gelu_tanh", x)


class Catching(TorchFunctionMode):
    """It sees every operator of a decode step, so it does the least that it can."""

    def __init__(self, replacements: Replacements) -> None:
        self._table = replacements.table

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (ours := self._table.get(func)) and args and (result := ours(*args, **kwargs or {})) is not DECLINED:
            return result
        return func(*args, **kwargs) if kwargs else func(*args)
