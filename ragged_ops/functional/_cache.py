"""The modules behind the functions, built once for each set of arguments."""

from functools import lru_cache
from typing import Any

from ragged_ops.configs.base import OpConfig
from ragged_ops.registry import build
from ragged_ops.vocab.parallel import VocabShard


@lru_cache(maxsize=256)
def _build(config_class: type[OpConfig], shard: VocabShard | None, **fields: Any) -> Any:
    config = config_class(**fields)
    return build(config) if shard is None else build(config, shard=shard)


def cached_module(config_class: type[OpConfig], shard: VocabShard | None = None, **fields: Any) -> Any:
    """The module for a config with these fields."""
    return _build(config_class, shard, **fields)


# What `torch.compiler.assume_constant_result` does, without its import of Dynamo and, through that, of Triton.
cached_module._dynamo_marked_constant = True  # type: ignore[attr-defined]
