"""The modules behind the functions, built once for each set of arguments."""

from functools import lru_cache
from typing import Any

from ragged_ops.configs.base import OpConfig
from ragged_ops.registry import build


@lru_cache(maxsize=256)
def _build(config_class: type[OpConfig], **fields: Any) -> Any:
    return build(config_class(**fields))


def cached_module(config_class: type[OpConfig], **fields: Any) -> Any:
    """The module for a config with these fields."""
    return _build(config_class, **fields)


# What `torch.compiler.assume_constant_result` does, without its import of Dynamo and, through that, of Triton.
cached_module._dynamo_marked_constant = True  # type: ignore[attr-defined]
