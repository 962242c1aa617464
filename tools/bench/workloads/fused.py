"""Log-probs and entropy of hidden states, through the head."""

from functools import partial

import torch

from tools.bench import heads
from tools.bench.workload import OURS, add


def prepare(setting, dtype, passes):
    hidden, weight, targets = heads.head(setting, dtype=dtype)
    scorers = {
        OURS: heads.ours_fused,
        "eager": heads.eager_fused,
        "torch.compile": torch.compile(heads.one_exp_fused),
        "TRL": heads.trl_fused,
        "Liger": heads.liger_fused,
        "F.linear_cross_entropy (no entropy)": heads.pytorch_fused,
    }
    yardsticks = {"bare matmul": heads.yardstick(torch.mm, hidden.detach(), weight.detach().T)}
    if dtype == torch.bfloat16 and setting.device.type == "cpu":
        # Every peer spends its time in the same bf16 matmul, which many CPUs emulate slowly: two show it.
        scorers = {name: scorers[name] for name in (OURS, "torch.compile", "TRL")}
        yardsticks = {"ours in float32": heads.yardstick(heads.ours_fused, hidden.float(), weight.float(), targets)}
    calls = {name: passes(score, hidden, weight, targets) for name, score in scorers.items()}
    return calls | (yardsticks if passes is heads.forward else {})


for name, dtype in heads.DTYPES.items():
    title, tolerance = f"Fused, 512 rows x 896, {name}", heads.TOLERANCES[name]
    add(f"fused-{name}", title, partial(prepare, dtype=dtype, passes=heads.forward), tolerance=tolerance)
    add(
        f"fused-{name}-backward",
        f"{title}, with backward",
        partial(prepare, dtype=dtype, passes=heads.forward_backward),
        tolerance=tolerance,
        devices=("cuda",) if dtype == torch.bfloat16 else None,
    )
