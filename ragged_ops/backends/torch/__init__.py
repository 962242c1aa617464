"""Tiled PyTorch, for any device and dtype."""

from ragged_ops.backends.torch import attention, head, rotary

__all__ = ["attention", "head", "rotary"]
