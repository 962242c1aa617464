"""Checks of tensors' values that never make a GPU wait for the host."""

from typing import Any

import torch
from torch import Tensor

INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def require(holds: Tensor, message: str, values: Tensor | None = None) -> None:
    """Fail unless `holds` is true everywhere, naming the first of `values` for which it is not.

    On a CPU this raises ValueError. On an accelerator, or while compiling, it is an asynchronous assertion.
    """
    if not holds.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(holds.all(), message)
    elif not holds.all():
        raise ValueError(message if values is None else f"{message}; got {values[~holds][0].item()}")


def send(tensor: Tensor, device: torch.device | str) -> Tensor:
    """`tensor` on `device`. A plain copy from the host would first wait for all that the device has queued."""
    return tensor.to(device, non_blocking=tensor.is_cpu)


def as_integers(name: str, values: Any, device: torch.device | str | None = None) -> Tensor:
    """`values` as an int64 tensor. Floats and bools are refused, not rounded."""
    if isinstance(values, Tensor) and values.dtype == torch.int64 and device in (None, values.device):
        return values
    tensor = torch.as_tensor(values)
    if tensor.dtype not in INTEGER_DTYPES and tensor.numel():
        raise ValueError(f"{name} must hold integers, not {tensor.dtype}")
    return send(tensor, device or tensor.device).long()
