"""The configs of the ops over the vocabulary."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from ragged_ops.configs.base import FieldError, LogitsDType, OpConfig, Positive, Size, off_at

__all__ = ["HeadConfig"]

Output = Literal["entropy", "logsumexp", "argmax", "rank", "mean_logit", "log_sum_sq_probs"]
SampleOutput = Literal["entropy", "num_kept", "raw_logprobs", "reported_logprobs", "rank", "support"]
Report = Literal["model", "allowed", "drawn"]
RowChoice = Literal["last", "all", "scored"]
Count = Annotated[int, Field(ge=0, lt=2**63), off_at(0)]
Factor = Annotated[Positive, off_at(1.0)]


def refuse_cuts(options: Mapping[str, Any]) -> None:
    """Refuse the sampler's cuts in a log-prob's options. Made again from other logits, they could keep other tokens."""
    for name in ("top_k", "top_p", "min_p"):
        if name in options:
            raise FieldError(
                f"{name} is an option of the sampler, and log-prob does not cut. To score over the tokens that the "
                "sampler kept, sample with outputs='support' and pass that as support. To get the likeliest tokens, "
                "set top_logprobs",
                name,
            )


_SEVERAL = BeforeValidator(lambda value: () if value is None else (value,) if isinstance(value, str) else value)


class HeadConfig(OpConfig):
    """How hidden states become logits: norm, projection, bias, scale, softcap, temperature, in that order."""

    vocab_size: Size
    """The whole vocabulary, also when the head is sharded."""
    model_dim: Size | None = None
    """The width of the hidden states. Set it to fuse the head in; leave it out to pass logits."""
    norm: Literal["rms", "layer"] | None = None
    """A norm of the hidden states, whose weights each call passes as `gamma` and `beta`."""
    eps: Annotated[float, Field(ge=0)] = 1e-5
    """The norm's epsilon."""
    logit_scale: Factor = 1.0
    """Multiplies the logits."""
    softcap: Positive | None = None
    """c in c * tanh(z / c)."""
    temperature: Factor = 1.0
    """Divides the logits. A call may override it."""
    logits_dtype: Annotated[LogitsDType, off_at("float32")] = "float32"
    """Round the logits to this dtype after the bias, as a sampler that stores them in it does."""

    @model_validator(mode="after")
    def _norm_needs_hidden_states(self) -> "HeadConfig":
        if self.norm and self.model_dim is None:
            raise ValueError("norm applies to hidden states: set model_dim too")
        return self


class UnembedConfig(HeadConfig):
    """Hidden states to logits."""

    model_dim: Size
    """The width of the hidden states."""
    rows: RowChoice = "last"
    """Which rows to project: each sequence's last, all, or those that predict a scored token."""


class RankingConfig(HeadConfig):
    """What log-prob and the sampler can say about the other tokens of a row."""

    top_logprobs: Count = 0
    """Also return this many likeliest tokens a row, with their log-probs."""
    rank_ties: bool = False
    """Whether `rank` also counts the tokens that are exactly as likely, as vLLM's does."""

    @model_validator(mode="after")
    def _top_logprobs_fit(self) -> "RankingConfig":
        if self.top_logprobs > self.vocab_size:
            raise ValueError(f"top_logprobs is {self.top_logprobs}, but the vocabulary has {self.vocab_size} tokens")
        return self


class LogProbConfig(RankingConfig):
    """The log-probability of each scored token, and more from the same pass."""

    outputs: Annotated[tuple[Output, ...], _SEVERAL] = ()
    """What to return beside the log-probs."""
    ignore_index: Annotated[int, Field(ge=-(2**63), lt=2**63)] = -100
    """A token with this id gives 0, costs no work and is left out of means."""

    @model_validator(mode="wrap")
    @classmethod
    def _refuse_cuts(cls, data: Any, validate: Callable[[Any], Any]) -> Any:
        if isinstance(data, dict):
            refuse_cuts(data)
        return validate(data)


class SampleConfig(RankingConfig):
    """One token for each row. A call may override each number of the sampler, also row by row."""

    rows: RowChoice = "last"
    """Which rows to draw from: each sequence's last, all, or those that predict a scored token."""
    temperature: Annotated[float, Field(ge=0), off_at(1.0)] = 1.0
    """Divides the logits. 0 is greedy."""
    top_k: Annotated[int, Field(ge=-1, lt=2**63), off_at(0)] = 0
    """Keep this many likeliest tokens, and any tied with the last. 0 and -1 keep all."""
    top_p: Annotated[float, Field(gt=0, le=1), off_at(1.0)] = 1.0
    """Of those, keep a token while the mass above it is below this share."""
    min_p: Annotated[float, Field(ge=0, le=1), off_at(0.0)] = 0.0
    """Of those, keep the tokens with at least this share of the likeliest one's probability."""
    min_p_first: bool = False
    """Whether min-p cuts before top-k and top-p, as in vLLM, and not after them."""
    repetition_penalty: Factor = 1.0
    """Divides the positive logits of the history's tokens, prompt included, and multiplies the negative ones."""
    presence_penalty: Annotated[float, off_at(0.0)] = 0.0
    """Subtracted once from each token that follows the prompt in the history."""
    frequency_penalty: Annotated[float, off_at(0.0)] = 0.0
    """Subtracted from such a token as often as it occurs."""
    outputs: Annotated[tuple[SampleOutput, ...], _SEVERAL] = ()
    """What to return beside the tokens and their log-probs."""
    report: Report = "model"
    """The distribution that `rank`, `reported_logprobs`, `top_logprobs` and `score_ids` describe: the model alone, the
    model over the tokens that `mask` and `allowed` leave, or the one drawn from."""

    @model_validator(mode="after")
    def _raw_means_the_model(self) -> "SampleConfig":
        if "raw_logprobs" in self.outputs and self.report != "model":
            raise ValueError(f"raw_logprobs needs report='model'; with {self.report!r}, ask for reported_logprobs")
        return self


class EntropyConfig(HeadConfig):
    """The entropy of each row's distribution."""

    rows: RowChoice = "all"
    """Which rows: each sequence's last, all, or those that predict a scored token."""


class DivergenceConfig(HeadConfig):
    """Two distributions, p and q. The head's fields describe p, and q unless overridden."""

    rows: RowChoice = "all"
    """Which rows: each sequence's last, all, or those that predict a scored token."""
    model_dim_q: Size | Literal["same"] | None = "same"
    """The width of q's hidden states, or null if q comes as logits."""
    norm_q: Literal["rms", "layer", "same"] | None = "same"
    """The norm of q's hidden states."""
    logit_scale_q: Positive | Literal["same"] = "same"
    """The scale of q's logits."""
    softcap_q: Positive | Literal["same"] | None = "same"
    """The softcap of q's logits."""
    temperature_q: Positive | Literal["same"] = "same"
    """The temperature of q."""

    @property
    def head_q(self) -> HeadConfig:
        """The head of q, with every "same" filled in."""
        shared = {name: getattr(self, name) for name in HeadConfig.model_fields}
        own = {name: value for name in shared if (value := getattr(self, f"{name}_q", "same")) != "same"}
        return HeadConfig(**shared | own)

    @model_validator(mode="after")
    def _q_is_a_valid_head(self) -> "DivergenceConfig":
        if self.model_dim_q is None and (self.norm if self.norm_q == "same" else self.norm_q):
            raise ValueError("q comes as logits, which take no norm: set norm_q to null")
        return self


class KLConfig(DivergenceConfig):
    """KL(p || q) of each row over the whole vocabulary. The head's fields describe p, and q unless overridden."""


class JSDConfig(DivergenceConfig):
    """The Jensen-Shannon divergence of each row. The head's fields describe p, and q unless overridden."""

    beta: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The share of p in the mixture m. The result is beta * KL(p || m) + (1 - beta) * KL(q || m)."""
    memory_mib: Positive = 192
    """The most memory for the logits that a fused call holds at once. A lower value is slower."""
