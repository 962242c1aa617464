"""A second model that reads the same tokens, and the exact KL of the first from it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ragged_ops.configs import KLConfig, LogProbConfig
from ragged_ops.models.packing.packs import Pack
from ragged_ops.models.recipe import Recipe
from ragged_ops.registry import shared_module
from ragged_ops.scoring.running.model import Backbone, ScoringHead
from ragged_ops.scoring.running.results import Columns

BASE = "base"
COLUMNS = ("token_reference_logprobs", "token_kl")
SAMPLE_TEXT = "The  Café's 12345 bees,\n\tflew 東."
_REWRITES_THE_BASE = ("pissa", "olora", "loftq", "corda", "lora_ga")


class Reference:
    """`model` is another causal LM, or `BASE` for the model of `own` with its adapters off."""

    def __init__(self, model: Any, own: ScoringHead, tokenizer: Any, backbone_of: Callable[[Any], Backbone]) -> None:
        if isinstance(model, str) and model != BASE:
            raise ValueError(f"reference must be a model or {BASE!r}; Scorer.from_pretrained loads one by its name")
        self.is_base, self._own = isinstance(model, str), own
        self.model = own.backbone.model if self.is_base else model
        if self.is_base:
            _require_an_intact_base(self.model)
        self._active: Callable[[], Any] = partial(_adapters_off, self.model) if self.is_base else nullcontext
        with self._active():
            self.backbone = backbone_of(self.model)
            self._head = ScoringHead(self.backbone, own.settings | {"outputs": (), "top_logprobs": 0})
        sizes = own.config.vocab_size, self._head.config.vocab_size
        if sizes[0] != sizes[1]:
            told = f"the model has {sizes[0]:,} logits and the reference has {sizes[1]:,}"
            if tokenizer is None or min(sizes) < len(tokenizer):
                raise ValueError(f"{told}, so they cannot be compared")
            self.backbone.profile.say(f"{told}. Those past {min(sizes):,} are no tokens, so the KL leaves them out.")

    def logits(self, pack: Pack) -> Recipe:
        with self._active():
            return self.backbone(pack)

    @torch.no_grad()
    def compare(self, own: Recipe, theirs: Recipe, targets: Tensor) -> Columns:
        logprobs = self._head(theirs, targets.to(theirs.hidden.device))["token_logprobs"]
        op = _kl_op(own.config.replace(**self._own.settings), self._head.config)
        (x_p, p), (x_q, q) = _side(op.config, own, "p"), _side(op.config, theirs, "q")
        return dict(zip(COLUMNS, (logprobs, op(x_p, x_q, None, **p, **q).cpu()), strict=True))


def require_one_tokenizer(own: Any, theirs: Any) -> None:
    """Chat templates may differ, since both models read what the first one's renders."""
    if own is None or theirs is None:
        return
    if different := own.get_vocab().items() ^ theirs.get_vocab().items():
        token, index = min(different, key=lambda item: item[::-1])
        cause = f"only one of them has {token!r} at id {index}"
    elif len({tuple(each.encode(SAMPLE_TEXT, add_special_tokens=False)) for each in (own, theirs)}) > 1:
        cause = "they split one text into different tokens"
    else:
        return
    raise ValueError(f"the model's tokenizer and the reference's differ: {cause}. Score with each model separately")


def _kl_op(p: LogProbConfig, q: LogProbConfig) -> Any:
    fields = p.model_dump(include=set(KLConfig.model_fields))
    fields |= {f"{name}_q": getattr(q, name) for name in ("model_dim", "logit_scale", "softcap")}
    return shared_module(KLConfig(**fields | {"vocab_size": min(p.vocab_size, q.vocab_size)}))


def _side(config: KLConfig, logits: Recipe, side: str) -> tuple[Tensor, dict[str, Any]]:
    """One side's arguments of the KL op, cut to the ids that both sides have."""
    logits = logits.columns(lambda x: x[: config.vocab_size].to(config.device)).rows(lambda x: x.to(config.device))
    x = logits.hidden[:, : config.vocab_size] if logits.weight is None else logits.hidden
    return x, {f"{name}_{side}": getattr(logits, name) for name in ("weight", "bias", "lora")}


def _require_an_intact_base(model: Any) -> None:
    configs = getattr(model, "peft_config", None)
    if not configs:
        raise ValueError(f"the reference {BASE!r} is the model less its adapter, and this model has none")
    for config in configs.values():
        start = str(getattr(config, "init_lora_weights", ""))
        if getattr(config, "bias", "none") not in ("none", None) or start.startswith(_REWRITES_THE_BASE):
            raise ValueError("this adapter changes its base model's own weights: name that model as the reference")


@contextmanager
def _adapters_off(model: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for parameter in model.parameters():  # switching an adapter on makes it trainable
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
        if hasattr(model, "disable_adapter"):
            undo.enter_context(model.disable_adapter())
        else:  # Transformers loaded the adapter, and its own switch does not turn modules_to_save on again
            for layer in model.modules():
                if getattr(layer, "disable_adapters", None) is False:
                    layer.enable_adapters(False)
                    undo.callback(layer.enable_adapters, True)
        yield
