"""What the torch backend declares."""

from ragged_ops.registry import Backend


class TorchBackend(Backend):
    """PyTorch's own kernels, on any device."""

    backend = "torch"
    priority = 10
