"""The rotary op's config."""

from ragged_ops.configs.base import OpConfig, Size


class RotaryConfig(OpConfig):
    """Rotary position embedding of q and k."""

    head_dim: Size
