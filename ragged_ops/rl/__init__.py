"""The arithmetic around the head in an RL loop: KL estimators, masked statistics, stop tokens and padded batches."""

from ragged_ops.rl._logprobs import kl_penalty, response_logprobs, sequence_logprobs
from ragged_ops.rl._statistics import masked_mean, masked_normalize, normalize_groups
from ragged_ops.rl._stops import Stops, find_stops

__all__ = [
    "Stops",
    "find_stops",
    "kl_penalty",
    "masked_mean",
    "masked_normalize",
    "normalize_groups",
    "response_logprobs",
    "sequence_logprobs",
]
