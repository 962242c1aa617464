"""The textbook formulas under plain autograd."""

from ragged_ops.backends.reference import attention

__all__ = ["attention"]
