"""The ops as plain functions over rows, with no config and no batch."""

from ragged_ops.functional._attention import attention
from ragged_ops.functional._head import entropy, kl, linear_entropy, linear_kl, linear_logprobs, logprobs, unembed
from ragged_ops.functional._rotary import rotary

__all__ = [
    "attention",
    "entropy",
    "kl",
    "linear_entropy",
    "linear_kl",
    "linear_logprobs",
    "logprobs",
    "rotary",
    "unembed",
]
