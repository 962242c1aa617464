"""The memory that the fused head needs beyond its inputs and results."""

from functools import partial

from tools.bench import heads
from tools.bench.workload import OURS, add

PEERS = {"eager": heads.eager_fused, "TRL": heads.trl_fused, "Liger": heads.liger_fused}


def prepare(setting, rows, passes):
    inputs = heads.head(setting, rows)
    # At 16,384 rows the logits alone are 10 GB, and each peer would take a CPU minutes.
    peers = PEERS if rows <= 1024 or setting.device.type != "cpu" else {}
    return {name: passes(score, *inputs) for name, score in ({OURS: heads.ours_fused} | peers).items()}


for suffix, work, passes in [("", "", heads.forward), ("-backward", ", with backward", heads.forward_backward)]:
    for rows in (1024, 16_384):
        title = f"Extra memory, fused, {rows:,} rows{work}"
        add(f"memory-{rows // 1024}k{suffix}", title, partial(prepare, rows=rows, passes=passes), metric="memory")
