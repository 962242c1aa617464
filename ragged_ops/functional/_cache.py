"""The modules behind the functions, built once for each set of arguments.

Dynamo cannot trace the building of a module, nor call one that it got as a constant. So under `torch.compile` the
module is built outside the trace and stored as an attribute, and only that attribute's name is the constant.
"""

from functools import lru_cache
from typing import Any

from ragged_ops.checks import concrete
from ragged_ops.configs.base import OpConfig
from ragged_ops.registry import shared_module
from ragged_ops.tracing import is_compiling
from ragged_ops.vocab.shard import VocabShard


class _Pinned:
    """The modules that compiled graphs refer to."""


def _config(config_class: type[OpConfig], **fields: Any) -> OpConfig:
    return config_class(**fields)


_validated = lru_cache(maxsize=256, typed=True)(_config)  # typed, or True would pass for a 1 that was valid


def _module(config_class: type[OpConfig], shard: VocabShard | None, fields: dict[str, Any]) -> Any:
    try:
        config = _validated(config_class, **fields)
    except TypeError:  # a value cannot be hashed, and the config names it
        config = _config(config_class, **fields)
    return shared_module(config) if shard is None else shared_module(config, shard=shard)


def _pin(config_class: type[OpConfig], shard: tuple[Any, ...] | None, **fields: Any) -> str:
    module = _module(config_class, None if shard is None else VocabShard(*shard), fields)
    name = f"module_{id(module)}"
    setattr(_Pinned, name, module)
    return name


# What `torch.compiler.assume_constant_result` does, without its import of Dynamo and, through that, of Triton.
_pin._dynamo_marked_constant = True  # type: ignore[attr-defined]


def cached_module(config_class: type[OpConfig], shard: VocabShard | None = None, **fields: Any) -> Any:
    """The module for a config with these fields."""
    if not is_compiling():
        return _module(config_class, shard, fields)
    constants = {name: concrete(value) for name, value in fields.items()}
    return getattr(_Pinned, _pin(config_class, None if shard is None else concrete(shard.plain()), **constants))
