"""The textbook formulas under plain autograd."""

from ragged_ops.backends.reference import head, layers

__all__ = ["head", "layers"]
