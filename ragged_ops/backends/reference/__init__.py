"""The textbook formulas under plain autograd."""

from ragged_ops.backends.reference import attention, head, rotary

__all__ = ["attention", "head", "rotary"]
