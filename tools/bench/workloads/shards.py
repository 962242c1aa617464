"""A vocabulary split over two single-threaded ranks on this machine."""

import os
import tempfile
from contextlib import suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
import torch.distributed as dist

import ragged_ops as ro
from ragged_ops import functional as F
from tools.bench import heads
from tools.bench.workload import OURS, add

ALONE, DEEPSPEED = "ours on one rank", "DeepSpeed vocab_parallel_ops"


def ours(op, *inputs, **options):
    scores = op(*inputs, outputs=("entropy",), **options)
    return {"logprobs": scores.logprobs, "entropy": scores.entropy}


def deepspeed(logits, targets, shard):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    from deepspeed.ops.triton_ops import vocab_parallel_ops as ops

    if not deepspeed.comm.is_initialized():
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles for over a minute
        deepspeed.init_distributed("gloo", verbose=False)
    bounds = shard.start, shard.start + shard.local_size, shard.vocab_size
    return {
        "logprobs": ops.vocab_parallel_logprobs(logits, targets, shard.group, *bounds),
        "entropy": ops.vocab_parallel_entropy(logits, shard.group),
    }


def serve(rank, store, pipe, setting, fused):
    """Run each call that the pipe names, until it closes."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    hidden, weight, targets = heads.head(setting)
    shard = ro.VocabShard.from_local(len(weight) // 2)
    if fused:
        op, whole, own = F.linear_logprobs, (hidden, weight, targets), (hidden, weight.chunk(2)[rank], targets)
    else:
        logits = setting.randn(len(hidden), len(weight), std=2)
        op, whole, own = F.logprobs, (logits, targets), (logits.chunk(2, 1)[rank].contiguous(), targets)
    calls = {
        OURS: partial(ours, op, *own, shard=shard),
        ALONE: partial(ours, op, *whole) if rank == 0 else dict,
        DEEPSPEED: partial(deepspeed, *own, shard),
    }
    with suppress(EOFError):
        while name := pipe.recv():
            try:
                pipe.send({key: values.numpy() for key, values in calls[name]().items()})
            except ImportError as error:
                pipe.send(error)
    dist.destroy_process_group()


class Ranks:
    """Two processes that last as long as this object."""

    def __init__(self, setting, fused):
        context, self.folder, self.pipes = get_context("spawn"), tempfile.TemporaryDirectory(), []
        store = Path(self.folder.name, "store").as_uri()
        for rank in range(2):
            near, far = context.Pipe()
            context.Process(target=serve, args=(rank, store, far, setting, fused), daemon=True).start()
            self.pipes.append(near)

    def run(self, name):
        for pipe in self.pipes:
            pipe.send(name)
        first, _ = [pipe.recv() for pipe in self.pipes]
        if isinstance(first, Exception):
            raise first
        return {key: torch.from_numpy(values) for key, values in first.items()}


def prepare(setting, fused):
    ranks = Ranks(setting, fused)
    return {name: partial(ranks.run, name) for name in (OURS, ALONE, *([] if fused else [DEEPSPEED]))}


add("shards-fused", "Fused, 512 rows, on two single-threaded ranks", partial(prepare, fused=True), devices=("cpu",))
add(
    "shards-logits",
    "From logits, 512 rows, on two single-threaded ranks",
    partial(prepare, fused=False),
    devices=("cpu",),
)
