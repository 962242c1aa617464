"""The mixin that turns a backend's kernels into the ops over the vocabulary."""

from typing import Any

import torch
from torch import Tensor

from ragged_ops.vocab.autograd import KERNELS, run
from ragged_ops.vocab.divergence import read_divergence
from ragged_ops.vocab.job import Job
from ragged_ops.vocab.kernels import Kernels
from ragged_ops.vocab.parallel import VocabShard
from ragged_ops.vocab.scores import read_scores

__all__ = ["TunedHead"]


class TunedHead(Kernels):
    """Implements unembed, log-prob, entropy and KL on `Kernels`. It goes before the op's base in a backend's bases."""

    shardable = True
    config: Any
    shard: VocabShard | None

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        settings = f"{self.config.model_dump_json(exclude_defaults=True)}{self.shard}"
        self._kernels_name = f"{type(self).__module__}.{type(self).__qualname__}{settings}"
        KERNELS[self._kernels_name] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        KERNELS[self._kernels_name] = self

    def compute_scores(self, job: Job) -> dict[str, Tensor]:
        return read_scores(run(self, self._kernels_name, job), job)

    def compute_kl(self, job: Job) -> Tensor:
        dtype = torch.promote_types(job.sides[0].dtype, job.sides[1].dtype)
        return read_divergence(run(self, self._kernels_name, job)).to(dtype)

    def compute_logits(self, job: Job) -> Tensor:
        return run(self, self._kernels_name, job)
