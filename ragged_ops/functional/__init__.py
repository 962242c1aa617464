"""The ops as plain functions over rows, with no config and no batch."""

from ragged_ops.functional._attention import attention

__all__ = ["attention"]
