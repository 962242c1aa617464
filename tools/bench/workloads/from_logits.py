"""Log-probs and entropy of logits that already exist."""

from functools import partial

import torch

from ragged_ops import functional as F
from tools.bench import heads
from tools.bench.workload import OURS, add


def ours(logits, targets):
    scores = F.logprobs(logits, targets, outputs=("entropy",))
    return {"logprobs": scores.logprobs, "entropy": scores.entropy}


def trl(logits, targets):
    from trl.trainer.utils import selective_log_softmax_and_entropy

    return dict(zip(["logprobs", "entropy"], selective_log_softmax_and_entropy(logits, targets), strict=True))


def prepare(setting, dtype, passes):
    rows, vocab = setting.size(heads.ROWS, 8), setting.size(heads.VOCAB, 1000)
    logits, targets = (
        setting.randn(rows, vocab, std=2, dtype=dtype),
        torch.randint(vocab, [rows], device=setting.device),
    )
    scorers = {OURS: ours, "eager": heads.eager, "torch.compile": torch.compile(heads.one_exp), "TRL": trl}
    read = heads.yardstick(torch.sum, logits.detach().view(torch.float32))  # every byte, with no conversion
    return {name: passes(score, logits, targets) for name, score in scorers.items()} | {"a read": read}


for suffix, work, passes in [("", "", heads.forward), ("-backward", ", with backward", heads.forward_backward)]:
    for name, dtype in heads.DTYPES.items():
        add(
            f"logits-{name}{suffix}",
            f"From logits, 512 rows, {name}{work}",
            partial(prepare, dtype=dtype, passes=passes),
            tolerance=heads.TOLERANCES[name],
        )
