"""What linear, norm and activation share: a kernel over rows, and the autograd and the operator around it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor

from ragged_ops import plan
from ragged_ops.checks import is_autocast, is_transformed, may_skip_dispatcher, require_tensors
from ragged_ops.registry import ConfigT, ModuleBase, registries, shared_module
from ragged_ops.tracing import is_compiling, is_traced
from ragged_ops.vocab.logits import count_rows

__all__ = ["LayerBase"]

Optional = Tensor | None


class LayerBase(ModuleBase[ConfigT], ABC):
    """The base of an op that maps each row by itself. A backend supplies `compute`."""

    op: ClassVar[str]
    differentiable: ClassVar[bool] = False
    """Whether `compute` is plain PyTorch, which autograd and compilers can follow."""

    def __init__(self, config: ConfigT) -> None:
        super().__init__(config)
        self._config_json = config.replace(backend=self.backend).model_dump_json()

    @abstractmethod
    def compute(self, x: Tensor, weight: Any, bias: Optional) -> Tensor:
        """A new contiguous tensor in the dtype of `[rows, width]` x. The inputs are valid, and have any strides."""

    @abstractmethod
    def formula(self, x: Tensor, weight: Any, bias: Optional) -> Tensor:
        """The same in PyTorch, in the dtype of x."""

    @abstractmethod
    def gradients(self, upstream: Tensor, x: Tensor, weight: Any, needs: Sequence[bool]) -> list[Optional]:
        """Those of x and of the weight, where `needs` marks them, in any dtype. They need no fixed bits."""

    @property
    def plan_key(self) -> object:
        return self

    def run(self, x: Tensor, weight: Optional = None, bias: Optional = None) -> Tensor:
        require_tensors(x=x)
        self.check_inputs(x=x, weight=weight, bias=bias)
        if not (is_compiling() or vars(type(self)).get("has_plans")):
            plan.forbid()
        rows = x.reshape(count_rows(x.shape[:-1]), x.shape[-1] if x.ndim else 1)
        if self.differentiable or (not is_traced() and is_transformed()):
            with torch.autocast(x.device.type, enabled=False) if is_autocast(x) else nullcontext():
                out = (self.compute if self.differentiable else self.formula)(rows, weight, bias)
        elif may_skip_dispatcher(rows, weight, bias):
            out = self.compute(rows, weight, bias)
        elif is_traced() or rows.is_neg():
            out = torch.ops.ragged_ops.layer(self.op, self._config_json, rows, weight, bias)
        else:  # as the operator, in a third of its time
            return _Layer.apply(self, x.shape, rows, weight, bias)  # type: ignore[no-untyped-call, no-any-return]
        return out.view(*x.shape[:-1], out.shape[-1]) if x.ndim else out[0, 0]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Optional, ...]:
    (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
    upstream = upstream.reshape(x.shape[0], upstream.shape[-1] if upstream.ndim else 1)
    wide = torch.promote_types(upstream.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        of_x, of_weight = ctx.module.gradients(upstream, x, weight, needs)
    return None, None, of_x, of_weight, upstream.sum(0, dtype=wide) if needs[2] else None  # autograd casts them


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, module: Any, shape: torch.Size, x: Tensor, weight: Optional, bias: Optional) -> Tensor:
        ctx.module = module
        ctx.save_for_backward(x, weight)
        out: Tensor = module.compute(x, weight, bias)
        return out.view((*shape[:-1], out.shape[-1]) if shape else ()).detach()  # no view, so it may be edited in place

    backward = staticmethod(_backward)


def _module(op: str, config: str) -> Any:
    return shared_module(registries(op)[op].config_class.model_validate_json(config))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.module = _module(*inputs[:2])
    ctx.save_for_backward(*inputs[2:4])


_NAME = "ragged_ops::layer"
torch.library.define(_NAME, "(str op, str config, Tensor x, Tensor? weight, Tensor? bias) -> Tensor")
torch.library.impl(_NAME, "default", lambda op, config, *inputs: _module(op, config).compute(*inputs))
torch.library.register_fake(_NAME, lambda op, config, *inputs: _module(op, config).formula(*inputs).contiguous())
torch.library.register_autograd(_NAME, _backward, setup_context=_save)
