"""Records with a sampler's log-probs in, a report on how and why they differ from the model's out."""

import heapq
import math
from array import array
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ragged_ops.scoring.diagnose.causes import AGREE, Investigation, Verdict
from ragged_ops.scoring.diagnose.rounding import float32_tolerance
from ragged_ops.scoring.diagnose.sample import Reservoir, Sample, gaps, histories_at, sampler_logprobs
from ragged_ops.scoring.diagnose.settings import Settings
from ragged_ops.scoring.encoding.texts import token_texts
from ragged_ops.scoring.layouts.fields import Fields
from ragged_ops.scoring.records import Entry, Record, RecordError
from ragged_ops.scoring.running.results import Result
from ragged_ops.scoring.running.scorer import Scorer

QUANTILES = {"min": 0, "p1": 0.01, "p5": 0.05, "p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1}
BAND = (0.9, 1.1)
WORST_SHOWN, ERRORS_SHOWN = 10, 5


class Comparison:
    """Every token's gap, the worst of them in full, and a sample of rows on which to try causes."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        head = scorer.head.weights
        self.reservoir = Reservoir(head and head | scorer.config.model_dump(include={"logit_scale", "softcap"}))
        self.gaps = array("f")
        self.worst: list[tuple[float, Record]] = []
        self.agrees = True
        self.records = self.retokenized = self.failed = 0
        self.errors: list[str] = []

    def add(self, result: Result) -> None:
        try:
            if result.error:
                raise result.error
            if theirs := sampler_logprobs(result.example, result.tokens, self.scorer.tokenizer):
                self._compare(result, torch.tensor(theirs, dtype=torch.float64))
        except RecordError as error:
            self.failed += 1
            self.errors = [*self.errors, f"{result.example.place}: {error}"][:ERRORS_SHOWN]
        else:
            self.records += 1
            self.retokenized += "retokenized" in result.tokens.flags

    def _compare(self, result: Result, theirs: Tensor) -> None:
        if not (theirs <= 1e-2).all():
            raise RecordError(f"logprobs holds {theirs.max():.4g}, which is not the log of a probability")
        head, temperature = self.reservoir.head, self.scorer.config.temperature
        rows, targets = (result.columns[name][: len(theirs)] for name in ("rows", "targets"))
        rows = rows.to(head["weight"]) if head else rows
        histories = histories_at(result.tokens.ids, result.tokens.scored[: len(theirs)], result.tokens.breaks)
        record = Sample(rows, targets.to(rows.device), theirs, head, histories)
        ours: Any = record.score(temperature=temperature, outputs=("logsumexp", "rank"))
        if ours.logprobs.isnan().any():
            raise RecordError(f"the model's logits are NaN in {self.scorer.config.dtype}")
        differences = gaps(ours.logprobs, theirs)
        magnitudes = temperature * torch.maximum(ours.logsumexp.abs(), (ours.logsumexp + ours.logprobs).abs())
        self.agrees &= bool((differences.abs() <= float32_tolerance(magnitudes, temperature)).all())
        self.gaps.extend(differences.tolist())
        self.reservoir.add(record, result.tokens.scored[: len(theirs)], differences)
        for index in differences.abs().topk(min(WORST_SHOWN, len(theirs))).indices.tolist():
            size = abs(differences[index].item())
            if len(self.worst) < WORST_SHOWN or size > self.worst[-1][0]:
                token = self._token(result, index) | {
                    "rank": ours.rank[index].item(),
                    "sampler_logprob": theirs[index].item(),
                    "logprob": ours.logprobs[index].item(),
                    "ratio": differences[index].exp().item(),
                }
                self.worst = heapq.nlargest(WORST_SHOWN, [*self.worst, (size, token)], key=lambda pair: pair[0])

    def _token(self, result: Result, index: int) -> Record:
        ids, position, tokenizer = result.tokens.ids, result.tokens.scored[index], self.scorer.tokenizer
        text = None if tokenizer is None else next(token_texts(tokenizer, ids, range(position, position + 1)))
        return {"place": result.example.place, "index": index, "token_id": ids[position], "text": text}


@torch.no_grad()
def compare(scorer: Scorer, records: Iterable[Mapping[str, Any] | Entry], layout: Fields | None = None) -> Record:
    """The report that `ragged-ops diagnose --json` prints. The backbone sees each record once."""
    seen = Comparison(scorer)
    for result in scorer.rows(records, layout):
        seen.add(result)
    if not seen.gaps:
        raise ValueError("\n".join(["there is no token to compare", *seen.errors]))
    verdict, trials = Verdict("none", AGREE), []
    if not seen.agrees:
        given, vocab_size = Settings(scorer.config.temperature), scorer.config.vocab_size
        investigation = Investigation(seen.reservoir, vocab_size, given, scorer.runner.backbone.model.dtype)
        verdict, trials = investigation.verdict(), investigation.trials
    return {
        "cause": verdict.cause,
        **verdict.values,
        "explanation": verdict.explanation,
        "records": seen.records,
        **_statistics(torch.from_numpy(np.array(seen.gaps))),
        "worst_tokens": [token for _, token in seen.worst],
        "trials": [{"cause": each.cause, "values": each.values, **_sizes(each.residuals)} for each in trials],
        "remaining": None if verdict.remaining is None else _statistics(verdict.remaining),
        "retokenized": seen.retokenized,
        "failed": seen.failed,
        "errors": seen.errors,
    }


def _sizes(differences: Tensor) -> Record:
    return {"mean_abs_gap": differences.abs().mean().item(), "max_abs_gap": differences.abs().max().item()}


def _statistics(differences: Tensor) -> Record:
    ratios = np.quantile(differences.double().exp().numpy(), list(QUANTILES.values()), method="nearest")
    outside = (differences < math.log(BAND[0])) | (differences > math.log(BAND[1]))
    return {
        "tokens": len(differences),
        "ratio_quantiles": dict(zip(QUANTILES, ratios.tolist(), strict=True)),
        "share_outside": outside.double().mean().item(),
        **_sizes(differences),
    }
