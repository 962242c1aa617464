"""What a call costs when there is next to no arithmetic."""

import torch

import ragged_ops as ro
from tools.bench.workload import OURS, add

VOCAB = 128


def prepare(setting):
    logits, token_ids = setting.randn(2, VOCAB), torch.tensor([0, 7], device=setting.device)
    logprob = ro.build(ro.LogProbConfig(vocab_size=VOCAB, device=setting.device))
    batch = ro.RaggedBatch([0, 2], device=setting.device)
    row, target = logits[0], token_ids[1:]
    return {
        OURS: lambda: {"logprobs": logprob(logits, token_ids, batch).logprobs},
        "eager": lambda: {"logprobs": row.log_softmax(0).gather(0, target)},
    }


add("tiny-call", "A module call on one row of 128 logits", prepare)
