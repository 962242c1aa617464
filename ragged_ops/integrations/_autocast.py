"""The ops ignore autocast, but the layers that they stand in for obey it."""

import torch
from torch import Tensor


def as_matmul_input(tensor: Tensor) -> Tensor:
    """`tensor` in the dtype that a matmul would see here."""
    device = tensor.device.type
    if torch.is_autocast_enabled(device) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
