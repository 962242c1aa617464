"""SIMD kernels in C++ for the CPU."""
