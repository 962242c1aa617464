"""Triton kernels for CUDA and ROCm. Only `kernels` imports Triton, and it is loaded by the first call."""

from ragged_ops.backends.triton import head, rotary

__all__ = ["head", "rotary"]
