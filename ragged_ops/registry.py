"""Registries of backends, and selection among them with reasons. Knows no op."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, ClassVar, Generic, TypeVar, cast

import torch
from pydantic import ValidationError

from ragged_ops import plan
from ragged_ops.checks import require_memory
from ragged_ops.configs.base import UNSTATED, OpConfig, StrictModel
from ragged_ops.configs.file import SETTINGS, OpsConfig
from ragged_ops.errors import describe_problem

__all__ = [
    "Backend",
    "BackendOptions",
    "Candidate",
    "ModuleBase",
    "Registry",
    "Selection",
    "SelectionError",
    "build",
    "explain",
    "registries",
]

PLUGIN_GROUP = "ragged_ops.backends"

ConfigT = TypeVar("ConfigT", bound=OpConfig)
ModuleT = TypeVar("ModuleT", bound="ModuleBase[Any]")
ClassT = TypeVar("ClassT", bound=type)


class SelectionError(ValueError):
    """No backend fits a config. The message gives every candidate's reasons."""


class BackendOptions(StrictModel):
    """The base of a backend's `Options`, against which a config's `backend_options` are validated."""


class Backend:
    """What a backend declares about itself. Its modules for the several ops inherit this from one mixin."""

    backend: ClassVar[str]
    priority: ClassVar[int | None] = None
    """`auto` takes the highest that fits. None: only when named."""
    devices: ClassVar[tuple[str, ...] | None] = None
    """Device types. None: any."""
    dtypes: ClassVar[tuple[str, ...]] = ("float32", "bfloat16", "float16", "float64")
    batch_invariant: ClassVar[bool] = False
    Options: ClassVar[type[BackendOptions]] = BackendOptions

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        if hasattr(self, "backend"):  # an op's base has none until it holds a backend's kernels
            self.options: Any = self.Options.model_validate(config.backend_options)

    @classmethod
    def capabilities(cls) -> dict[str, Any]:
        """What this backend declares, which is the same on every machine."""
        declared = ("backend", "priority", "devices", "dtypes", "batch_invariant")
        return {name: getattr(cls, name) for name in declared} | {"options": list(cls.Options.model_fields)}

    @classmethod
    def unavailable(cls) -> list[str]:
        """Why this backend cannot run on this machine. Empty if it can."""
        return []

    @classmethod
    def faults(cls, op: str, config: Any) -> list[str]:
        """Why this backend cannot be trusted here after all. It is asked only when it would be selected."""
        return []

    @classmethod
    def unsupported(cls, config: Any) -> list[str]:
        """Why this backend cannot serve `config`. Empty if it can."""
        reasons = _unsupported_input(cls, config.device_type, config.dtype)
        try:
            cls.Options.model_validate(config.backend_options)
        except ValidationError as error:
            reasons += [describe_problem(problem, "backend_options") for problem in error.errors()]
        return reasons


def _unsupported_input(backend: Backend | type[Backend], device: str, dtype: str) -> list[str]:
    reasons = []
    if backend.devices is not None and device not in backend.devices:
        reasons.append(f"runs on {', '.join(backend.devices)}, not {device}")
    if dtype not in backend.dtypes:
        reasons.append(f"takes {', '.join(backend.dtypes)}, not {dtype}")
    return reasons


class ModuleBase(Backend, torch.nn.Module, Generic[ConfigT]):
    """A module built from a config. It holds no weights: each call passes them."""

    config: ConfigT

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "config" and "config" in vars(self):
            raise AttributeError("a module's config is fixed: build another from `config.replace(...)`")
        super().__setattr__(name, value)

    def check_inputs(self, **tensors: torch.Tensor | None) -> None:
        """Refuse floating-point inputs that this backend cannot take, or that lie on different devices."""
        device = None
        for name, tensor in tensors.items():
            if tensor is None:
                continue
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
            if device is not None and tensor.device != device:
                raise ValueError(f"{name} is on {tensor.device}, but the other inputs are on {device}")
            require_memory(name, tensor)
            device = tensor.device
            if reasons := _unsupported_input(self, device.type, str(tensor.dtype).removeprefix("torch.")):
                raise ValueError(f"{name}: the {self.backend} backend {' and '.join(reasons)}")

    def extra_repr(self) -> str:
        fields = self.config.model_dump(exclude_defaults=True) | {"backend": self.backend}
        return ", ".join(f"{name}={value!r}" for name, value in fields.items())


@dataclass(frozen=True)
class Candidate:
    """One backend's answer to a config."""

    backend: str
    fits: bool
    reasons: tuple[str, ...]
    """Why it was not selected. Empty for the winner."""


@dataclass(frozen=True)
class Selection:
    """The backend that a config selects, if any, and why each other lost."""

    op: str
    backend: str | None
    candidates: tuple[Candidate, ...]

    def __str__(self) -> str:
        losers = [f"  {each.backend}: {'; '.join(each.reasons)}" for each in self.candidates if each.reasons]
        return "\n".join([f"{self.op}: {self.backend or 'no backend fits'}", *losers])


_REGISTRIES: dict[str, "Registry[Any]"] = {}


class Registry(Generic[ModuleT]):
    """The backends of one op."""

    def __init__(self, op: str, config_class: type[OpConfig], base: type[ModuleT]) -> None:
        if op in _REGISTRIES:
            raise ValueError(f"there is already an op named {op!r}")
        self.op, self.config_class, self.base = op, config_class, base
        self._backends: dict[str, type[Backend]] = {}
        _REGISTRIES[op] = self

    def register(self, module: ClassT) -> ClassT:
        """Class decorator: add a backend under its `backend` name."""
        if not self._accepts(module):
            raise TypeError(f"{module.__name__} must inherit {self.base.__name__} to be a {self.op} backend")
        name = getattr(module, "backend", "auto")
        if name == "auto":
            raise TypeError(f"{module.__name__} needs a `backend` name, other than 'auto'")
        for member in ("dtypes", "devices"):  # a slip here would break the selection of every other backend
            names = getattr(module, member) or ()
            if isinstance(names, str) or not all(isinstance(each, str) for each in names):
                raise TypeError(f"{module.__name__}.{member} must be a tuple of names, not {names!r}")
        if name in self._backends:
            raise ValueError(f"{self.op} already has a backend named {name!r}: {self._backends[name].__name__}")
        self._backends[name] = module
        shared_module.cache_clear()  # `auto` may now select otherwise
        plan.forget_all()
        return module

    def _accepts(self, module: type) -> bool:
        return issubclass(module, self.base)

    def _unranked(self) -> dict[str, type[Backend]]:
        return self._backends

    @property
    def backends(self) -> dict[str, type[Backend]]:
        """Every backend by name, best first."""
        _load_backends()
        items = self._unranked().items()
        return dict(sorted(items, key=lambda item: (item[1].priority is None, -(item[1].priority or 0))))

    def is_invariant(self, backend: type[Backend]) -> bool:
        """Whether a backend is batch-invariant in this op."""
        return backend.batch_invariant

    def explain(self, config: OpConfig) -> Selection:
        backends = self.backends
        if config.backend != "auto" and config.backend not in backends:
            valid = ", ".join(["auto", *backends])
            raise SelectionError(f"unknown {self.op} backend {config.backend!r}; valid backends: {valid}")
        winner, candidates = None, []
        for name, module in backends.items():
            reasons = module.unsupported(config)
            if config.batch_invariant and not self.is_invariant(module):
                reasons = [*reasons, "is not batch-invariant"]
            reasons = reasons or module.unavailable()  # last, as it may import a compiler
            fits = not reasons
            if fits:
                if config.backend not in ("auto", name):
                    reasons = [f"the config names {config.backend}"]
                elif config.backend == "auto" and module.priority is None:
                    reasons = ["runs only when named"]
                elif winner:
                    reasons = [f"fits, but ranks below {winner}"]
                elif not (reasons := module.faults(self.op, config)):
                    winner = name
                else:
                    fits = False
            candidates.append(Candidate(name, fits, tuple(reasons)))
        return Selection(self.op, winner, tuple(candidates))

    def select(self, config: OpConfig) -> type[Backend]:
        selection = self.explain(config)
        if selection.backend is None:
            raise SelectionError(str(selection))
        return self.backends[selection.backend]

    def build(self, config: OpConfig, **arguments: Any) -> ModuleT:
        config.require_sizes()
        return self.instantiate(self.select(config), config, **arguments)

    def instantiate(self, backend: type[Backend], config: OpConfig, **arguments: Any) -> ModuleT:
        return cast(ModuleT, backend(config, **arguments))


@cache
def _load_backends() -> None:
    import_module("ragged_ops.backends")
    for plugin in entry_points(group=PLUGIN_GROUP):
        try:
            plugin.load()
        except Exception as error:  # another package's fault must not take every op down
            warnings.warn(f"ragged_ops plugin {plugin.name!r} failed to load: {error!r}", stacklevel=2)


def registries(*ops: str) -> dict[str, Registry[Any]]:
    """The registries of these ops, or of all, by name."""
    _load_backends()
    if unknown := [op for op in ops if op not in _REGISTRIES]:
        raise ValueError(f"unknown op {unknown[0]!r}; valid ops: {', '.join(sorted(_REGISTRIES))}")
    return {op: _REGISTRIES[op] for op in ops or sorted(_REGISTRIES)}


def _registry_of(config: OpConfig) -> Registry[Any]:
    for registry in registries().values():
        if isinstance(config, registry.config_class):
            return registry
    valid = ", ".join(registry.config_class.__name__ for registry in registries().values())
    raise TypeError(f"expected one op's config ({valid}), not {type(config).__name__}")


def build(config: OpConfig, **arguments: Any) -> Any:
    """Build the module that `config` selects. The ops over the vocabulary also take `shard=`."""
    return _registry_of(config).build(config, **arguments)


@lru_cache(maxsize=256)
def shared_module(config: OpConfig, **arguments: Any) -> Any:
    """`build`, from the one cache of modules. Others hold the result too, so it must not be changed."""
    return build(config, **arguments)


def explain(config: OpConfig) -> Selection:
    """Say which backend `config` selects, and why each other lost."""
    return _registry_of(config).explain(config)


def check_selection(config: OpsConfig, ops: Iterable[str], say: Callable[[str], None], **facts: Any) -> None:
    """Raise now if no backend would fit one of the ops that a host uses, and name the fields that it will not read."""
    for op in ops:
        section, stated = config.for_model(op, **facts), getattr(config, op)
        if "device" in facts:
            _registry_of(section).select(section)
        else:  # the model is not known yet, so only a backend's name can be refused
            explain(section)
        unread = stated.model_dump(exclude=set(SETTINGS), exclude_defaults=True) if stated else {}
        if names := [f"{op}.{name}" for name, value in unread.items() if value != UNSTATED]:
            say(f"the config's {', '.join(names)} will not be read: the model and each request decide that here.")
