"""The registry of an op over the vocabulary. It gives the op's module the kernels of the backend that was selected."""

from typing import Any, TypeVar

from ragged_ops.configs.base import OpConfig
from ragged_ops.modules.head import HeadBase
from ragged_ops.registry import Backend, ClassT, Registry
from ragged_ops.vocab.kernels import Kernels

__all__ = ["HeadRegistry"]

HeadT = TypeVar("HeadT", bound=HeadBase[Any])

_UNIVERSAL: dict[str, Any] = {}


def serves_every_op(kernels: ClassT) -> ClassT:
    """Class decorator: make these kernels a backend of every op over the vocabulary, also of those yet to come."""
    _UNIVERSAL[kernels.backend] = kernels  # type: ignore[attr-defined]
    return kernels


class HeadRegistry(Registry[HeadT]):
    """Holds the built-in backends from the start. To give one a kernel for this op, register a subclass of it."""

    def register(self, module: ClassT) -> ClassT:
        built_in = _UNIVERSAL.get(getattr(module, "backend", ""))
        if built_in is not None and not issubclass(module, built_in):
            raise ValueError(f"{self.op} already has a backend named {built_in.backend!r}: {built_in.__name__}")
        return super().register(module)

    def _accepts(self, module: type) -> bool:
        return issubclass(module, (self.base, *_UNIVERSAL.values()))

    def _unranked(self) -> dict[str, type[Backend]]:
        return _UNIVERSAL | self._backends

    def is_invariant(self, backend: type[Backend]) -> bool:
        """Kernels that serve every op promise it only for the reductions that they know."""
        if issubclass(backend, Kernels) and not issubclass(backend, HeadBase):
            return backend.batch_invariant and backend.knows(self.base.reduction)
        return backend.batch_invariant

    def instantiate(self, backend: type[Backend], config: OpConfig, **arguments: Any) -> HeadT:
        if issubclass(backend, self.base):
            return super().instantiate(backend, config, **arguments)
        module = self.base(config, **arguments)
        module.hold(backend(config), self.is_invariant(backend))
        return module
