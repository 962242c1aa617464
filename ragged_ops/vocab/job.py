"""One call of an op over the vocabulary, as plain data."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ragged_ops.vocab.logits import Logits
from ragged_ops.vocab.parallel import VocabShard
from ragged_ops.vocab.stats import PICKED
from ragged_ops.vocab.support import Support


@dataclass(slots=True)
class Job:
    """What to compute. Shapes and dtypes are already checked; the values of tensors are not."""

    kind: Literal["scores", "kl", "unembed"]
    sides: tuple[Logits, ...]
    """The logits, or p and q."""
    vocab_size: int
    shard: VocabShard | None = None
    support: Support | None = None
    targets: Tensor | None = None
    """`[rows]`"""
    ignore_index: int = -100
    score_ids: Tensor | None = None
    """`[rows, k]`, padded with -1."""
    outputs: tuple[str, ...] = ()
    top_k: int = 0
    gather: bool = False
    """Whether a sharded unembed returns the whole vocabulary."""

    @property
    def rows(self) -> int:
        return self.sides[0].x.count

    @property
    def device(self) -> torch.device:
        return self.sides[0].x.table.device

    @property
    def picks(self) -> int:
        """How many ids a row have their logit returned."""
        return (self.targets is not None) + (0 if self.score_ids is None else self.score_ids.shape[1])

    @property
    def best(self) -> int:
        """How many of the likeliest tokens a row are tracked."""
        return self.top_k or int("argmax" in self.outputs)

    @property
    def stats_width(self) -> int:
        return PICKED + self.picks + 2 * self.best
