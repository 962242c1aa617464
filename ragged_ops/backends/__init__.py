"""The built-in backends. Importing a backend registers its modules."""

from ragged_ops.backends import native, reference, torch

__all__ = ["native", "reference", "torch"]
