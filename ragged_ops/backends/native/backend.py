"""What the native backend declares."""

import logging
from functools import cache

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
        except (OSError, AttributeError) as error:  # the second is for a missing symbol
            _report(str(error))
            return [str(error)]
        return []


@cache
def _report(cause: str) -> None:
    logging.getLogger("ragged_ops").warning(f"the native kernels do not load, so slower ones will run: {cause}")
