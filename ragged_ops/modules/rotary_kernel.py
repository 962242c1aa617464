"""Everything around a backend's rotary kernel: layouts, `torch.library` ops and autograd.

A rotation's gradient is the inverse rotation, so one kernel serves every order of derivative and only the tables
are saved.
"""

from abc import ABC, abstractmethod
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from ragged_ops.checks import is_transformed, may_skip_dispatcher
from ragged_ops.modules.rotary import RotaryBase, RotaryRegistry, overwrite
from ragged_ops.tracing import is_compiling

__all__ = ["RotaryKernel"]


class RotaryKernel(RotaryBase, ABC):
    """The base of a backend that supplies `rotate` and nothing else."""

    traceable: ClassVar[bool] = False
    """`rotate` is differentiable PyTorch, which `torch.compile` may fuse with its neighbours."""

    @staticmethod
    @abstractmethod
    def rotate(
        tensors: list[Tensor], cos: Tensor, sin: Tensor, interleaved: bool, inverse: bool, inplace: bool
    ) -> list[Tensor]:
        """Turn each pair (a, b) into (a cos - b sin, b cos + a sin), with `sin` negated if `inverse`.

        The one or two `tensors` are `[tokens, heads, head_dim]`, may be empty, differ only in their heads and
        strides, and have a last stride of 1. The tables are contiguous `[tokens, pairs]`, in the dtype of the
        arithmetic. Values past `2 * pairs` stay as they are. Returns new contiguous tensors or, if `inplace`,
        `tensors` themselves, in which no two elements then share memory.
        """

    def apply_tables(self, tensors: list[Tensor], cos: Tensor, sin: Tensor) -> list[Tensor]:
        config, compiling = self.config, is_compiling()
        if compiling and self.traceable:
            results = self.rotate(tensors, cos, sin, config.interleaved, False, False)
            return overwrite(tensors, results) if config.inplace else results
        arguments = (cos, sin, config.interleaved, False, self.backend)
        if may_skip_dispatcher(*tensors, cos, sin):
            if not config.inplace:
                return _rotate(tensors, *arguments)
            _rotate_(tensors, *arguments)
            return tensors
        if not compiling and is_transformed():  # a transform cannot use the operator's gradient
            return super().apply_tables(tensors, cos, sin)
        if not config.inplace:
            return list(_OPS.rotate(tensors, *arguments))
        # Only `torch.compile` traces again when its inputs come to need gradients. Other graphs must be ready for that.
        learns = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if compiling and not torch.compiler.is_exporting() and not learns:
            _OPS.rotate_(tensors, *arguments)
        elif may_skip_dispatcher(*(x.detach() for x in tensors), cos, sin) and _are_disjoint(tensors):
            # Autograd hears first, so that a tensor which it refuses to see changed keeps its values.
            for x in tensors:
                _RecordRotation.apply(x, *arguments)  # type: ignore[no-untyped-call]
            _rotate_([x.detach() for x in tensors], *arguments)
        else:
            overwrite(tensors, _OPS.rotate(tensors, *arguments))
        return tensors


@cache
def _kernel(backend: str) -> Any:
    module = RotaryRegistry.backends[backend]
    assert issubclass(module, RotaryKernel)
    return module.rotate


def _rotate(
    tensors: list[Tensor], cos: Tensor, sin: Tensor, interleaved: bool, inverse: bool, backend: str
) -> list[Tensor]:
    _check_operands(tensors, cos, sin)
    tensors = [x if x.stride(2) == 1 else x.contiguous() for x in tensors]
    return list(_kernel(backend)(tensors, cos.contiguous(), sin.contiguous(), interleaved, inverse, False))


def _rotate_(tensors: list[Tensor], cos: Tensor, sin: Tensor, interleaved: bool, inverse: bool, backend: str) -> None:
    _check_operands(tensors, cos, sin)
    if _are_disjoint(tensors):
        _kernel(backend)(tensors, cos.contiguous(), sin.contiguous(), interleaved, inverse, True)
        torch.autograd.graph.increment_version(tensors)  # a graph that saved the old values must notice
    else:
        overwrite(tensors, _rotate(tensors, cos, sin, interleaved, inverse, backend))


def _check_operands(tensors: list[Tensor], cos: Tensor, sin: Tensor) -> None:
    """Kernels trust these, and anyone can reach them through `torch.ops`."""
    (tokens, pairs), first = cos.shape, tensors[0]
    width, wide = first.shape[2], torch.float64 if first.dtype == torch.float64 else torch.float32
    if not (
        len(tensors) <= 2
        and (sin.shape, sin.dtype, cos.dtype, sin.device) == (cos.shape, wide, wide, cos.device)
        and 2 * pairs <= width
        and all(
            (x.ndim, x.shape[::2], x.dtype, x.device) == (3, (tokens, width), first.dtype, cos.device) for x in tensors
        )
    ):
        raise ValueError("rotate takes one or two like [tokens, heads, head_dim] tensors, and [tokens, pairs] tables")


def _are_disjoint(tensors: list[Tensor]) -> bool:
    """Whether each head is a plain run of memory that nothing else shares. False when in doubt."""
    extents = []  # in bytes: where a tensor starts, the span of one token, and the step to the next
    for x in tensors:
        (_, heads, width), (token_stride, head_stride, stride) = x.shape, x.stride()
        span = (heads - 1) * head_stride + width
        if stride != 1 or head_stride < width or token_stride < span:
            return False
        extents.append((x.data_ptr(), span * x.itemsize, token_stride * x.itemsize))
    if len(extents) == 1:
        return True
    (start, span, step), (next_start, next_span, next_step) = sorted(extents)
    gap = next_start - start
    # Either one ends before the other starts, or they are different columns of one projection's rows.
    return gap >= (tensors[0].shape[0] - 1) * step + span or (
        step == next_step and span <= gap % step <= step - next_span
    )


def _save_tables(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, cos, sin, *ctx.options = inputs
    ctx.save_for_backward(cos, sin)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    interleaved, inverse, backend = ctx.options
    return _OPS.rotate(grads, *ctx.saved_tensors, interleaved, not inverse, backend), None, None, None, None, None


class _RecordRotation(torch.autograd.Function):
    """Tells autograd that one tensor is rotated in place. The caller then rotates q and k in one launch."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        ctx.mark_dirty(x)
        _save_tables(ctx, (x, *arguments), x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (grad,), *others = _backward(ctx, [grad])
        return grad, *others


_ARGUMENTS = "Tensor cos, Tensor sin, bool interleaved, bool inverse, str backend"
torch.library.define("ragged_ops::rotate", f"(Tensor[] tensors, {_ARGUMENTS}) -> Tensor[]")
torch.library.impl("ragged_ops::rotate", "default", _rotate)
torch.library.register_fake("ragged_ops::rotate", lambda tensors, *_: [x.new_empty(x.shape) for x in tensors])
torch.library.register_autograd("ragged_ops::rotate", _backward, setup_context=_save_tables)
torch.library.define("ragged_ops::rotate_", f"(Tensor(a!)[] tensors, {_ARGUMENTS}) -> ()")
torch.library.impl("ragged_ops::rotate_", "default", _rotate_)
torch.library.register_fake("ragged_ops::rotate_", lambda *_: None)
_OPS = torch.ops.ragged_ops
