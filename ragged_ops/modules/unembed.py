"""Unembed: hidden states to logits."""

from torch import Tensor

from ragged_ops.batch import RaggedBatch
from ragged_ops.configs.head import UnembedConfig
from ragged_ops.modules.arguments import Mask, RowLayout, Temperature
from ragged_ops.modules.head import HeadBase, Weights
from ragged_ops.registry import Registry
from ragged_ops.vocab.job import Job

__all__ = ["UnembedBase", "UnembedRegistry"]


class UnembedBase(HeadBase[UnembedConfig]):
    """Projects the rows that the config names, and no others."""

    def forward(
        self,
        hidden: Tensor,
        weight: Tensor,
        batch: RaggedBatch,
        bias: Tensor | None = None,
        gamma: Tensor | None = None,
        beta: Tensor | None = None,
        *,
        temperature: Temperature | None = None,
        mask: Mask | None = None,
        gather: bool = False,
    ) -> Tensor:
        """`[rows, vocab]` logits in `logits_dtype`. With a shard, this rank's columns, or all of them if `gather`."""
        layout = RowLayout.of_batch("hidden", hidden, batch, self.config.rows)
        return self._unembed(layout, hidden, (weight, bias, gamma, beta), temperature, mask, gather)

    def _unembed(
        self,
        layout: RowLayout,
        hidden: Tensor,
        weights: Weights,
        temperature: Temperature | None,
        mask: Mask | None,
        gather: bool,
    ) -> Tensor:
        config = self.config
        side, shard = self._logits(config, layout, hidden, weights, temperature, layout.mask(mask, config.vocab_size))
        logits = self.compute_logits(Job("unembed", (side,), config.vocab_size, shard, gather=gather))
        return logits if side.rounding is None else logits.to(side.rounding)


UnembedRegistry = Registry("unembed", UnembedConfig, UnembedBase)
