"""Log-prob: how likely each token was, and whatever else the same pass can tell."""

from torch import Tensor

from ragged_ops.batch import RaggedBatch
from ragged_ops.checks import as_integers
from ragged_ops.configs.head import LogProbConfig
from ragged_ops.modules.arguments import Mask, RowLayout, SupportArgument, Temperature
from ragged_ops.modules.head import HeadBase, Weights
from ragged_ops.registry import Registry
from ragged_ops.vocab.job import Job
from ragged_ops.vocab.scores import TokenScores

__all__ = ["LogProbBase", "LogProbRegistry"]


class LogProbBase(HeadBase[LogProbConfig]):
    """Scores each token from the row before it, unless it is first in its sequence or lies in the prompt."""

    def forward(
        self,
        x: Tensor,
        token_ids: Tensor,
        batch: RaggedBatch,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        gamma: Tensor | None = None,
        beta: Tensor | None = None,
        *,
        temperature: Temperature | None = None,
        mask: Mask | None = None,
        score_ids: Tensor | None = None,
        support: SupportArgument | None = None,
    ) -> TokenScores:
        """`x` is `[tokens, model_dim]` hidden states, or logits if the config has no `model_dim`. Ids are unshifted."""
        layout = RowLayout.of_batch("x", x, batch, "scored")
        token_ids = as_integers("token_ids", token_ids, layout.device)
        if token_ids.ndim != 1:
            raise ValueError(f"token_ids must be packed as [tokens], not {list(token_ids.shape)}")
        batch.check_rows("token_ids", token_ids)
        targets = token_ids.index_select(0, as_integers("rows", batch.scored_tokens, layout.device))
        scores = self._score(layout, x, targets, (weight, bias, gamma, beta), temperature, mask, score_ids, support)
        scores.batch = batch.scored
        return scores

    def _score(
        self,
        layout: RowLayout,
        x: Tensor,
        targets: Tensor,
        weights: Weights,
        temperature: Temperature | None,
        mask: Mask | None,
        score_ids: Tensor | None,
        support: SupportArgument | None,
    ) -> TokenScores:
        config = self.config
        vocab_size, ignore_index = config.vocab_size, config.ignore_index
        ignored = targets == ignore_index if config.norm else None
        side, shard = self._logits(config, layout, x, weights, temperature, layout.mask(mask, vocab_size), ignored)
        kept, ids = layout.support(support), layout.score_ids(score_ids)
        job = Job("scores", (side,), vocab_size, shard, kept, targets, ignore_index, ids, config.outputs, config.top_k)
        fields = {name: layout.unflatten(values) for name, values in self.compute_scores(job).items()}
        return TokenScores(**fields, targets=layout.unflatten(targets), ignore_index=ignore_index)  # type: ignore[arg-type]


LogProbRegistry = Registry("logprob", LogProbConfig, LogProbBase)
