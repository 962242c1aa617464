"""The attention op's config."""

from ragged_ops.configs.base import OpConfig, Size


class AttentionConfig(OpConfig):
    """Attention within each sequence of a ragged batch."""

    head_dim: Size
    causal: bool = True
