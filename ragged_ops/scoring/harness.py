"""The model `ragged` of lm-evaluation-harness. Importing this module registers it."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

try:
    from lm_eval.api.registry import register_model
    from lm_eval.models.huggingface import HFLM
except ImportError as error:
    raise ImportError("evaluations need lm-evaluation-harness: install ragged_ops[eval]") from error
import torch
from tqdm import tqdm

from ragged_ops.models.packing.packs import Scored
from ragged_ops.models.patch import Installation
from ragged_ops.scoring.encoding.sequence import Tokens
from ragged_ops.scoring.layouts.example import Example
from ragged_ops.scoring.running.loading import default_dtype
from ragged_ops.scoring.running.model import ScoringHead
from ragged_ops.scoring.running.results import Result
from ragged_ops.scoring.running.scorer import Scorer

__all__ = ["RaggedLM"]

Request = tuple[tuple[str, str] | None, list[int], list[int]]
"""Its texts, by which its answer is cached, and the ids of its context and of its continuation."""


@register_model("ragged")
class RaggedLM(HFLM):  # type: ignore[misc]
    """The harness's `hf` model, with its arguments, whose log-likelihoods come from a `Scorer`."""

    def __init__(self, *args: Any, max_batch_tokens: int | None = None, **kwargs: Any) -> None:
        self._names_dtype = kwargs.get("dtype") is not None
        super().__init__(*args, **kwargs)
        if self.backend != "causal":
            raise ValueError("the model ragged scores causal LMs; for an encoder and decoder, use --model hf")
        self._scorer = Scorer(self.model, max_batch_tokens=max_batch_tokens)
        self._head = ScoringHead(self._scorer.runner.backbone, {"outputs": ("argmax",)})

    def _create_model(self, *args: Any, dtype: Any = "auto", **kwargs: Any) -> None:
        super()._create_model(*args, dtype=dtype if self._names_dtype else default_dtype(self.device), **kwargs)

    def _loglikelihood_tokens(
        self, requests: Sequence[Request], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        """Each continuation's log-prob, and whether greedy decoding would write it."""
        order = sorted(range(len(requests)), key=lambda index: requests[index][1:])  # shared shots meet in one window
        runner = self._scorer.runner
        results = runner.run((self._prepared(*requests[index][1:]) for index in order), self._head, runner.watch())
        answers: list[Any] = [None] * len(requests)
        hidden = disable_tqdm or self.rank != 0
        with self._scoring():
            for index, result in zip(
                tqdm(order, "Running loglikelihood requests", disable=hidden), results, strict=True
            ):
                if result.error:
                    raise result.error
                texts, _, continuation = requests[index]
                is_greedy = result.columns["token_argmax"].tolist() == continuation
                answers[index] = result.columns["token_logprobs"].double().sum().item(), is_greedy
                if texts is not None:
                    self.cache_hook.add_partial("loglikelihood", texts, answers[index])
        return answers

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        """The harness would hand its windows over only `batch_size` at a time."""
        with Installation((self.__dict__, {"batch_size_per_gpu": sys.maxsize})):
            return list(super().loglikelihood_rolling(requests, disable_tqdm))

    def _scoring(self) -> AbstractContextManager[Any]:
        dtype = self.mixed_precision_dtype
        return torch.autocast(self.device.type, dtype) if dtype else nullcontext()

    def _prepared(self, context: list[int], continuation: list[int]) -> Result:
        if not context or not 0 < len(continuation) <= self.max_length:
            raise ValueError(
                f"a request needs a context, and a continuation of 1 to {self.max_length} tokens; "
                f"this one has {len(context)} and {len(continuation)}"
            )
        ids, backbone = (context + continuation)[-(self.max_length + 1) :], self._scorer.runner.backbone
        if len(ids) < len(context) + len(continuation):
            backbone.profile.say(f"some contexts are cut on the left, to fit the model's {self.max_length} tokens.")
        piece = Scored(ids, range(len(ids) - len(continuation), len(ids)), reads_last=False)
        if fault := backbone.unknown_token(piece):
            raise ValueError(fault)
        return Result(Example("a request"), Tokens(piece.ids, piece.scored), pieces=[piece])
