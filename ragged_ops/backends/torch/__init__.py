"""Tiled PyTorch, for any device and dtype."""

from ragged_ops.backends.torch import attention

__all__ = ["attention"]
