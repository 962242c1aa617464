"""Keeps the tensors that outlive a call apart from PyTorch's tracers.

Under a tracer or a `torch.func` transform, new tensors are stand-ins with no memory of their own. One that was kept
for later calls would reach a kernel as a null pointer.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

_MODES = torch._C._TorchDispatchModeKey


def is_compiling() -> bool:
    """Whether this thread is being compiled or exported. PyTorch's own answer holds for the whole process."""
    return torch.compiler.is_compiling() and (
        torch.compiler.is_dynamo_compiling() or torch._guards.TracingContext.try_get() is not None
    )


def is_faking() -> bool:
    """Whether new tensors are fake. Dynamo hides its own fake tensors from the code that it traces."""
    return not torch.compiler.is_dynamo_compiling() and torch._C._get_dispatch_mode(_MODES.FAKE) is not None


def is_traced() -> bool:
    """Whether this call is being compiled, exported, recorded by `make_fx` or run on fake tensors."""
    return is_compiling() or is_faking() or torch._C._get_dispatch_mode(_MODES.PROXY) is not None


def is_symbolic(value: object) -> bool:
    """Whether `value` is a tensor whose contents a trace must not read on the host, since they may change."""
    if not isinstance(value, Tensor) or not is_traced():
        return False
    return type(value) is not Tensor or not is_faking()


@contextmanager
def untraced() -> Iterator[None]:
    """Inside it new tensors are real, so any later call may use them, and autograd may save them."""
    modes = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
    with modes, torch._C._DisableFuncTorch(), torch.inference_mode(False):
        yield


def lifted(kept: Tensor) -> Tensor:
    """A tensor from `untraced`, in a form that may meet fake tensors."""
    return torch.ops.aten.lift_fresh_copy(kept) if is_faking() and type(kept) is Tensor else kept


def assume(condition: bool) -> bool:
    """A condition on sizes. If a trace cannot decide it, it is taken as true, and the graph checks it as it runs."""
    if not torch.compiler.is_dynamo_compiling() and isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_true  # it loads SymPy

    if holds := guard_or_true(condition):
        torch._check(condition)
    return holds


def mark_dynamic(vector: Tensor) -> None:
    """Tell the compiler that this length varies, or it would tie it to any other size that happened to equal it."""
    if not is_compiling():
        # What `torch._dynamo.maybe_mark_dynamic` does, without the import of Dynamo.
        vars(vector).update(_dynamo_weak_dynamic_indices={0}, _has_dynamo_dim_marking=True)
