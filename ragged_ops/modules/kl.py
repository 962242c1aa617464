"""KL: the exact divergence of one distribution from another, row by row, in nats."""

from torch import Tensor

from ragged_ops.batch import RaggedBatch
from ragged_ops.configs.head import KLConfig
from ragged_ops.modules.arguments import Mask, RowLayout, SupportArgument, Temperature
from ragged_ops.modules.head import HeadBase, Weights
from ragged_ops.registry import Registry
from ragged_ops.vocab.job import Job
from ragged_ops.vocab.parallel import VocabShard

__all__ = ["KLBase", "KLRegistry"]


class KLBase(HeadBase[KLConfig]):
    """KL(p || q). Each side is logits or a head of its own."""

    def __init__(self, config: KLConfig, shard: VocabShard | None = None) -> None:
        super().__init__(config, shard)
        self._head_q = config.head_q

    def forward(
        self,
        x_p: Tensor,
        x_q: Tensor,
        batch: RaggedBatch,
        *,
        weight_p: Tensor | None = None,
        weight_q: Tensor | None = None,
        bias_p: Tensor | None = None,
        bias_q: Tensor | None = None,
        gamma_p: Tensor | None = None,
        gamma_q: Tensor | None = None,
        beta_p: Tensor | None = None,
        beta_q: Tensor | None = None,
        temperature: Temperature | None = None,
        temperature_q: Temperature | None = None,
        mask: Mask | None = None,
        support: SupportArgument | None = None,
    ) -> Tensor:
        """`[rows]` divergences. `mask` and `support` apply to both sides, and `temperature` unless q has its own."""
        layout = RowLayout.of_batch("x_p", x_p, batch, self.config.rows)
        p, q = (x_p, (weight_p, bias_p, gamma_p, beta_p)), (x_q, (weight_q, bias_q, gamma_q, beta_q))
        return self._divergence(layout, p, q, temperature, temperature_q, mask, support)

    def _divergence(
        self,
        layout: RowLayout,
        p: tuple[Tensor, Weights],
        q: tuple[Tensor, Weights],
        temperature: Temperature | None,
        temperature_q: Temperature | None,
        mask: Mask | None,
        support: SupportArgument | None,
    ) -> Tensor:
        config = self.config
        self.check_inputs(p=p[0], q=q[0])
        if q[0].shape[:-1] != layout.shape:
            raise ValueError(f"p has {list(layout.shape)} rows, but q has {list(q[0].shape[:-1])}")
        if temperature_q is None and config.temperature_q == "same":
            temperature_q = temperature
        banned = layout.mask(mask, config.vocab_size)
        side_p, shard = self._logits(config, layout, *p, temperature, banned)
        side_q, shard_q = self._logits(self._head_q, layout, *q, temperature_q, banned)
        if shard != shard_q:
            raise ValueError("p and q must be sharded alike")
        job = Job("kl", (side_p, side_q), config.vocab_size, shard, layout.support(support))
        return layout.unflatten(self.compute_kl(job))


KLRegistry = Registry("kl", KLConfig, KLBase)
