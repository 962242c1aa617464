"""Rotary on the SIMD kernel. The structures mirror csrc/rotary.cpp."""

from ctypes import Structure, byref, c_int64, c_void_p

from torch import Tensor

from ragged_ops.backends.native import library
from ragged_ops.backends.native.backend import NativeBackend
from ragged_ops.backends.native.library import address
from ragged_ops.modules.rotary import RotaryRegistry
from ragged_ops.modules.rotary_kernel import RotaryKernel


class _Heads(Structure):
    _fields_ = (
        ("input", c_void_p),
        ("output", c_void_p),
        ("count", c_int64),
        ("input_strides", c_int64 * 2),
        ("output_strides", c_int64 * 2),
    )


class _Rotation(Structure):
    _fields_ = (
        ("tensors", _Heads * 2),
        *((name, c_void_p) for name in ("cos", "sin")),
        *((name, c_int64) for name in ("tokens", "pairs", "head_dim", "interleaved", "inverse", "dtype")),
    )


@RotaryRegistry.register
class NativeRotary(NativeBackend, RotaryKernel):
    """One pass over q and k."""

    @staticmethod
    def rotate(
        tensors: list[Tensor], cos: Tensor, sin: Tensor, interleaved: bool, inverse: bool, inplace: bool
    ) -> list[Tensor]:
        results = tensors if inplace else [library.empty(x.shape, x.dtype) for x in tensors]
        heads = tuple(
            (address(x), address(out), x.shape[1], x.stride()[:2], out.stride()[:2])
            for x, out in zip(tensors, results, strict=True)
        )
        head_dim, dtype = tensors[0].shape[2], library.DTYPES[tensors[0].dtype]
        call = _Rotation(heads, address(cos), address(sin), *cos.shape, head_dim, interleaved, inverse, dtype)
        library.load().rotary(byref(call))
        return results
