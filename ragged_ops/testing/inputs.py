"""Random, repeatable arguments for any op's module."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf, nan
from typing import Any, Literal

import torch
from torch import Tensor

from ragged_ops.batch import RaggedBatch
from ragged_ops.configs import AttentionConfig, KLConfig, LogProbConfig, OpConfig, RotaryConfig, UnembedConfig
from ragged_ops.configs.head import HeadConfig


@dataclass(frozen=True)
class Recipe:
    """What a call's arguments look like, beyond what the config says."""

    lengths: tuple[int, ...] = (5, 0, 1, 7)
    prompt_lens: tuple[int, ...] | None = None
    offsets: tuple[int, ...] | None = None
    kv_lengths: tuple[int, ...] | None = None
    padding: int = 0
    """Rows after the last sequence."""
    strides: Literal["contiguous", "transposed", "sliced", "stepped"] = "contiguous"
    frozen: tuple[str, ...] = ()
    """Arguments whose names start so take no gradient."""
    heads: tuple[int, int] = (4, 2)
    positions: bool = False
    bias: bool = False
    row_temperature: bool = False
    mask: Literal["ids", "vocab", "rows"] | None = None
    ignored: int = 0
    """Ignore every n-th target. Its row then holds NaN."""
    score_ids: int = 0
    support: int = 0
    """The most ids in a row's support."""
    coarse: bool = False
    """Draw multiples of 1/4: logits tie, and a projection is exact, so it rounds to `logits_dtype` in one way only."""
    shift: float = 0.0
    """Added to every logit that is passed in."""
    impossible: bool = False
    """Give most tokens a logit of -inf."""
    undefined: bool = False
    """Give one row a NaN and, from logits, another nothing finite."""
    seed: int = 0


@dataclass
class Sample:
    """A call's arguments on the CPU, from which any of its sequences can be packed again."""

    recipe: Recipe
    per_token: dict[str, Tensor] = field(default_factory=dict)
    shared: dict[str, Any] = field(default_factory=dict)
    undefined_rows: list[int] = field(default_factory=list)

    def arguments(self, device: torch.device, order: Sequence[int] | None = None) -> dict[str, Any]:
        """The keyword arguments of a call: on everything, or on these sequences and no padding."""
        recipe = self.recipe
        arguments: dict[str, Any] = dict(self.per_token)
        layout = [recipe.lengths, recipe.prompt_lens, recipe.offsets, recipe.kv_lengths]
        if order is not None:
            for name, tensor in self.per_token.items():
                sizes = recipe.kv_lengths if recipe.kv_lengths and name in ("k", "v") else recipe.lengths
                pieces = tensor.split([*sizes, recipe.padding])
                arguments[name] = torch.cat([pieces[index] for index in order])
            layout = [each and tuple(each[index] for index in order) for each in layout]
        lengths, prompt_lens, offsets, kv_lengths = layout
        if "positions" in arguments:
            arguments["positions"] = arguments["positions"].movedim(0, -1)
        arguments = {name: _to(value, device) for name, value in (arguments | self.shared).items()}
        if (ids := arguments.get("support")) is not None:
            arguments["support"] = ids[ids >= 0], torch.nn.functional.pad((ids >= 0).sum(1).cumsum(0), (1, 0))
        if kv_lengths is not None:
            arguments["kv_batch"] = RaggedBatch.from_lengths(kv_lengths, device=device)
        return arguments | {"batch": RaggedBatch.from_lengths(lengths or (), prompt_lens, offsets, device=device)}


def _to(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value


def require_device(name: str) -> torch.device:
    """The device of this name, which must exist here."""
    device = torch.device(OpConfig(device=name).device)
    try:
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:  # which one depends on the device and on torch's build
        raise ValueError(f"the device {name} is not available here: {str(error).splitlines()[0]:.200}") from error
    return device


class _Drawer:
    """Fills a sample."""

    def __init__(self, config: OpConfig, recipe: Recipe) -> None:
        self.recipe, self.sample = recipe, Sample(recipe)
        self.dtype = getattr(torch, config.dtype)
        self.tokens = sum(recipe.lengths) + recipe.padding
        self.generator = torch.Generator().manual_seed(recipe.seed)

    def normal(self, *shape: int, std: float = 1.0, mean: float = 0.0) -> Tensor:
        wide = torch.promote_types(self.dtype, torch.float32)
        values = torch.empty(shape, dtype=wide).normal_(mean, std, generator=self.generator)
        return ((values * 4).round() / 4 if self.recipe.coarse else values).to(self.dtype)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator)

    def bans(self, *shape: int) -> Tensor:
        """The first half of the vocabulary, so that whole tiles are empty, and some more, but never the last token."""
        ids = torch.arange(shape[-1])
        return ((self.uniform(*shape) < 0.3) | (ids < len(ids) // 2)) & (ids != len(ids) - 1)

    def head(self, head: HeadConfig, name: str, suffix: str = "") -> None:
        """Logits, or hidden states and their weights."""
        recipe, vocab, width, weights = self.recipe, head.vocab_size, head.model_dim, {}
        if width is None:
            x = self.normal(self.tokens, vocab, std=3, mean=recipe.shift)
        else:
            x, weights = self.normal(self.tokens, width), {"weight": self.normal(vocab, width, std=3 / width**0.5)}
            if recipe.bias or recipe.impossible:
                weights["bias"] = self.normal(vocab)
            if head.norm:
                weights["gamma"] = self.normal(width, std=0.25, mean=1)
            if head.norm == "layer":
                weights["beta"] = self.normal(width, std=0.25)
        if recipe.impossible:
            logits = weights.get("bias", x)
            logits[self.bans(*logits.shape)] = -inf
            if suffix == "_q":  # KL is finite only where q allows all that p does
                logits[..., vocab // 2 :].nan_to_num_(neginf=0)
        if recipe.undefined:
            self.sample.undefined_rows = [1, 3]
            x[1, -1], x[3] = nan, -inf if width is None else nan
        x[self.tokens - recipe.padding :] = nan
        self.sample.per_token[name] = x
        self.sample.shared |= {key + suffix: value for key, value in weights.items()}

    def head_options(self, vocab: int) -> None:
        recipe, per_token = self.recipe, self.sample.per_token
        if recipe.row_temperature:
            per_token["temperature"] = 0.5 + self.uniform(self.tokens)
        if recipe.mask == "rows":
            per_token["mask"] = self.bans(self.tokens, vocab)
        elif recipe.mask:
            banned = self.bans(vocab)
            self.sample.shared["mask"] = banned if recipe.mask == "vocab" else banned.nonzero().flatten().tolist()
        if recipe.support:  # the last token, which is never banned, and others in no order; padded with -1
            others = self.uniform(self.tokens, vocab - 1).argsort(1)[:, : recipe.support - 1]
            others[self.uniform(*others.shape) < 0.3] = -1
            per_token["support"] = torch.cat([torch.full((self.tokens, 1), vocab - 1), others], 1)


def _unembed(draw: _Drawer, config: UnembedConfig) -> None:
    draw.head(config, "hidden")
    draw.head_options(config.vocab_size)


def _entropy(draw: _Drawer, config: HeadConfig) -> None:
    draw.head(config, "x")
    draw.head_options(config.vocab_size)


def _kl(draw: _Drawer, config: KLConfig) -> None:
    draw.head(config, "x_p", "_p")
    draw.head(config.head_q, "x_q", "_q")
    draw.head_options(config.vocab_size)


def _logprob(draw: _Drawer, config: LogProbConfig) -> None:
    _entropy(draw, config)
    recipe, per_token, vocab = draw.recipe, draw.sample.per_token, config.vocab_size
    ids = per_token["token_ids"] = draw.integers(0, vocab, draw.tokens)
    ids[2::5], ids[3::4] = 0, vocab - 1
    if recipe.score_ids:
        per_token["score_ids"] = draw.integers(0, vocab, draw.tokens, recipe.score_ids)
        per_token["score_ids"][::2, 0], per_token["score_ids"][::3, -1] = vocab - 1, -1
    if recipe.ignored:
        ids[1 :: recipe.ignored] = config.ignore_index
        per_token["x"][:: recipe.ignored] = nan


def _rotary(draw: _Drawer, config: RotaryConfig) -> None:
    for name, heads in zip("qk", draw.recipe.heads, strict=True):
        draw.sample.per_token[name] = draw.normal(draw.tokens, heads, config.head_dim)
    if draw.recipe.positions:
        axes = [len(config.mrope_section)] if config.mrope_section else []
        draw.sample.per_token["positions"] = draw.integers(0, 5000, draw.tokens, *axes)


def _attention(draw: _Drawer, config: AttentionConfig) -> None:
    recipe = draw.recipe
    keys = sum(recipe.kv_lengths or recipe.lengths) + recipe.padding
    draw.sample.per_token["q"] = draw.normal(draw.tokens, recipe.heads[0], config.head_dim)
    draw.sample.per_token |= {name: draw.normal(keys, recipe.heads[1], config.head_dim) for name in "kv"}


_DRAW: dict[str, Callable[[_Drawer, Any], None]] = {
    "attention": _attention,
    "entropy": _entropy,
    "kl": _kl,
    "logprob": _logprob,
    "rotary": _rotary,
    "unembed": _unembed,
}


def draw_sample(op: str, config: OpConfig, recipe: Recipe) -> Sample:
    drawer = _Drawer(config, recipe)
    _DRAW[op](drawer, config)
    return drawer.sample
