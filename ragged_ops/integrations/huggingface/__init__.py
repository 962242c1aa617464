"""Configs for the ops, worked out from Transformers models."""

from ragged_ops.integrations.huggingface.fused import FusedHead, fuse_head
from ragged_ops.integrations.huggingface.head import Head, HeadError, verified_head
from ragged_ops.integrations.huggingface.rotary import rotary_config

__all__ = ["FusedHead", "Head", "HeadError", "fuse_head", "rotary_config", "verified_head"]
