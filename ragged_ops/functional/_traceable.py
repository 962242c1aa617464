"""Cached modules that `torch.compile` can call.

Dynamo cannot trace the building of a module, nor call one that it got as a constant. So the module is built outside
the trace and stored as an attribute, and only that attribute's name is the constant.
"""

from typing import Any

import torch

from ragged_ops.configs.base import OpConfig
from ragged_ops.functional._cache import cached_module


class _Pinned:
    """The modules that compiled graphs refer to."""


def _pin(config_class: type[OpConfig], **fields: Any) -> str:
    module = cached_module(config_class, **fields)
    name = f"module_{id(module)}"
    setattr(_Pinned, name, module)
    return name


_pin._dynamo_marked_constant = True  # type: ignore[attr-defined]


def traceable_module(config_class: type[OpConfig], **fields: Any) -> Any:
    """The module for a config with these fields."""
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        # With dynamic shapes a size is a symbol, and a config needs its value.
        fields = {name: guard_scalar(each) if isinstance(each, (int, float)) else each for name, each in fields.items()}
        return getattr(_Pinned, _pin(config_class, **fields))
    return cached_module(config_class, **fields)
