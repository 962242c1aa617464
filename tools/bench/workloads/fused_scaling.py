"""How the fused forward's time follows the rows and the threads."""

import torch

from tools.bench import heads
from tools.bench.workload import OURS, add


def by_rows(setting):
    hidden, weight, targets = heads.head(setting, 1024)

    def on(share):
        rows = len(hidden) // share
        return heads.yardstick(heads.ours_fused, hidden[:rows], weight, targets[:rows])

    return {OURS: on(4), "ours on 512 rows": on(2), "ours on 1,024 rows": on(1)}


def by_threads(setting):
    run = heads.yardstick(heads.ours_fused, *heads.head(setting))

    def on_one_thread():
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            run()
        finally:
            torch.set_num_threads(threads)

    return {OURS: run, "ours on one thread": on_one_thread}


add("scaling-rows", "Fused, 256 rows, against more rows", by_rows)
add("scaling-threads", "Fused, 512 rows, against one thread", by_threads, devices=("cpu",))
