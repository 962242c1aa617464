"""The built-in backends. Importing a backend registers its modules."""

from ragged_ops.backends import native, reference, torch, triton

__all__ = ["native", "reference", "torch", "triton"]
