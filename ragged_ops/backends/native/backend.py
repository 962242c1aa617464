"""What the native backend declares."""

from ragged_ops.backends.native import library
from ragged_ops.registry import Backend


class NativeBackend(Backend):
    """SIMD kernels in C++, on torch's threads."""

    backend = "native"
    priority = 20
    devices = ("cpu",)
    dtypes = ("float32", "bfloat16", "float16")
    batch_invariant = True

    @classmethod
    def unavailable(cls) -> list[str]:
        try:
            library.load()
        except OSError as error:
            return [str(error)]
        return []
