"""Checks of tensors that never make a GPU wait for the host."""

from operator import mul
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ragged_ops.tracing import is_compiling, is_traced

INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def require(holds: Tensor, message: str, values: Tensor | None = None) -> None:
    """Fail unless `holds` is true everywhere, naming the first of `values` for which it is not.

    On a CPU this raises ValueError. On an accelerator, or while compiling, it is an asynchronous assertion.
    """
    if not holds.is_cpu or is_traced() or type(holds) is not Tensor:
        torch._assert_async(holds.all(), message)
    elif not holds.all():
        raise ValueError(message if values is None else f"{message}; got {values[~holds][0].item()}")


def require_of_rows(holds: Tensor | bool, message: str, values: Tensor | float) -> None:
    """`require` of a number, or of one value for each row. The error names the row."""
    if not isinstance(holds, Tensor):
        if not holds:
            raise ValueError(f"{message}; got {values}")
        return
    try:
        require(holds, message)
    except ValueError:
        row = int((~holds).nonzero()[0])
        raise ValueError(f"{message}; got {torch.as_tensor(values)[row].item():g} in row {row}") from None


def elements_spanned(tensor: Tensor) -> int:
    """From a tensor's first element in memory to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    strides = tensor.stride()
    return int(1 + sum(map(mul, tensor.shape, strides)) - sum(strides))


def require_memory(name: str, tensor: Tensor) -> None:
    """Refuse a tensor whose storage was freed or cut short, as FSDP does between uses. Reading it would crash."""
    if is_compiling() or type(tensor) not in PLAIN_TYPES or not torch._C._has_storage(tensor):
        return
    span = elements_spanned(tensor)
    if span and (tensor.storage_offset() + span) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise ValueError(
            f"the memory of {name} has been freed; a sharded parameter must be gathered while it is in use"
        )


def concrete(value: Any) -> Any:
    """A number, or nested tuples of them. While compiling, each symbol is fixed to its present value."""
    if not is_compiling():
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(value, tuple):
        return tuple(concrete(each) for each in value)
    return guard_scalar(value) if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)) else value


def send(tensor: Tensor, device: torch.device | str) -> Tensor:
    """`tensor` on `device`. A plain copy from the host would first wait for all that the device has queued."""
    return tensor.to(device, non_blocking=tensor.is_cpu)


def replicated(name: str, value: Any) -> Any:
    """`value`, or if it is a DTensor, the copy that every rank must then hold."""
    if not hasattr(value, "device_mesh"):
        return value
    if not all(placement.is_replicate() for placement in value.placements):
        raise ValueError(f"{name} is a DTensor placed as {value.placements}; it must be replicated")
    return value.to_local()


def is_autocast(tensor: Tensor) -> bool:
    """Whether autocast is on for a tensor's device. Asking for the device takes longer than the rest."""
    return (
        torch.is_autocast_enabled("cpu")
        if tensor.is_cpu
        else not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)
    )


def is_transformed() -> bool:
    """Whether this call runs under `torch.func`, or takes forward-mode derivatives."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def may_skip_dispatcher(*tensors: Tensor | None) -> bool:
    """Whether a kernel may be called directly: the tensors are plain memory, and nothing records or transforms ops."""
    if is_compiling() or torch._C._get_tracing_state() or torch._C._len_torch_dispatch_stack():
        return False
    if is_transformed():
        return False
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN_TYPES or tensor.is_neg() or (recording and tensor.requires_grad):
            return False
    return True


def require_tensors(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def require_shape(name: str, tensor: Tensor | None, *shape: int) -> None:
    if isinstance(tensor, Tensor) and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def as_tensor(name: str, values: Any, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.as_tensor`, with an error that names the argument."""
    values = replicated(name, values)
    try:
        tensor = torch.as_tensor(values, dtype=dtype)
    except (OverflowError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(values, Tensor):
            raise
        raise ValueError(f"{name} must hold numbers that fit in 64 bits, not {values!r:.60} ({error})") from None
    require_memory(name, tensor)
    return tensor


def as_integers(name: str, values: Any, device: torch.device | str | None = None) -> Tensor:
    """`values` as an int64 tensor. Floats and bools are refused, not rounded."""
    if isinstance(values, Tensor):
        require_memory(name, values)
    if type(values) is Tensor and values.dtype == torch.int64 and device in (None, values.device):
        return values
    if values is None:
        raise ValueError(f"{name} must hold integers, not None")
    tensor = as_tensor(name, values)
    if tensor.dtype not in INTEGER_DTYPES and tensor.numel():
        raise ValueError(f"{name} must hold integers, not {tensor.dtype}")
    return send(tensor, device or tensor.device).long()
