"""Entropy: how uncertain each row's distribution is, in nats."""

from torch import Tensor

from ragged_ops.batch import RaggedBatch
from ragged_ops.configs.head import EntropyConfig
from ragged_ops.modules.arguments import Mask, RowLayout, SupportArgument, Temperature
from ragged_ops.modules.head import HeadBase, Weights
from ragged_ops.registry import Registry
from ragged_ops.vocab.job import Job

__all__ = ["EntropyBase", "EntropyRegistry"]


class EntropyBase(HeadBase[EntropyConfig]):
    """Needs no targets. Where log-probs are wanted too, ask log-prob for `outputs=("entropy",)`: that is one pass."""

    def forward(
        self,
        x: Tensor,
        batch: RaggedBatch,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        gamma: Tensor | None = None,
        beta: Tensor | None = None,
        *,
        temperature: Temperature | None = None,
        mask: Mask | None = None,
        support: SupportArgument | None = None,
    ) -> Tensor:
        """`[rows]` entropies of `[tokens, model_dim]` hidden states, or of logits if the config has no `model_dim`."""
        layout = RowLayout.of_batch("x", x, batch, self.config.rows)
        return self._entropy(layout, x, (weight, bias, gamma, beta), temperature, mask, support)

    def _entropy(
        self,
        layout: RowLayout,
        x: Tensor,
        weights: Weights,
        temperature: Temperature | None,
        mask: Mask | None,
        support: SupportArgument | None,
    ) -> Tensor:
        config = self.config
        side, shard = self._logits(config, layout, x, weights, temperature, layout.mask(mask, config.vocab_size))
        job = Job("scores", (side,), config.vocab_size, shard, layout.support(support), outputs=("entropy",))
        return layout.unflatten(self.compute_scores(job)["entropy"])


EntropyRegistry = Registry("entropy", EntropyConfig, EntropyBase)
