"""SIMD kernels in C++ for the CPU."""

from ragged_ops.backends.native import head, rotary

__all__ = ["head", "rotary"]
