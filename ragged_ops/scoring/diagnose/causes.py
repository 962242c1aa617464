"""Tries each usual cause on a sample, and names one only if it removes the gap."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ragged_ops.scoring.diagnose import rounding
from ragged_ops.scoring.diagnose.penalty import Penalized, first_guess, fit_penalty
from ragged_ops.scoring.diagnose.sample import Reservoir, Sample, gaps
from ragged_ops.scoring.diagnose.settings import Distributions, Settings, fit, loss

FAMILIES = [
    ("top_k",),
    ("temperature",),
    ("top_p",),
    ("temperature", "top_k"),
    ("temperature", "top_p"),
    ("top_k", "top_p"),
    ("temperature", "top_k", "top_p"),
]
"""Simplest first. Greedy decoding is a top-k of 1 before it is a temperature near 0."""
SAMPLING = ("temperature", "truncation", "repetition_penalty")
SHIFTS = {
    (1, 1): "each of the sampler's log-probs belongs to the token after it",
    (-1, -1): "each of the sampler's log-probs belongs to the token before it",
    (1, 0): "the sampler read each token from its own position's logits, not from those before it",
    (-1, 0): "the sampler read each token from the logits of one position too early",
}
"""By the shift of the row and of the target."""
FIT_TOKENS = 192
TOKENS_PER_SETTING = 4
"""With fewer, a setting could fit by chance."""
NEGLIGIBLE = 1e-3
"""A gap that needs no explaining, such as that of log-probs written to three decimals."""
AGREE = "The log-probs agree."


@dataclass(frozen=True)
class Trial:
    """A cause with its fitted values, and the gaps that it leaves."""

    cause: str
    values: dict[str, Any]
    residuals: Tensor
    settings: Settings = field(default_factory=Settings)
    penalty: float = 1.0

    @property
    def loss(self) -> float:
        return loss(self.residuals).item()

    @property
    def largest(self) -> float:
        return self.residuals.abs().max().item()

    def beats(self, other: "Trial") -> bool:
        """By a margin that neither chance nor fitting the noise would give."""
        gains = loss(other.residuals[None]) - loss(self.residuals[None])
        significant = gains.mean() > rounding.SIGNIFICANT * gains.std() / math.sqrt(len(gains))
        return self.loss < 0.9 * other.loss and bool(significant)


@dataclass(frozen=True)
class Verdict:
    cause: str
    explanation: str
    values: dict[str, Any] = field(default_factory=dict)
    remaining: Tensor | None = None


class Investigation:
    """`given` is the temperature of our side, and `dtype` that in which our backbone ran."""

    def __init__(self, reservoir: Reservoir, vocab_size: int, given: Settings, dtype: torch.dtype) -> None:
        self.vocab_size, self.given, self.dtype = vocab_size, given, dtype
        self.trials: list[Trial] = []
        self.sample = reservoir.sample()
        self._unshifted = self._try_shift(self.sample, 0)
        self.shift = self._align(reservoir)
        self._rows = lru_cache(3)(lambda by: Distributions(replace(self.sample, repetition_penalty=by), vocab_size))
        self.rows = self._rows(1.0)
        self.stored = rounding.stored_in(self.sample.theirs)

    def verdict(self) -> Verdict:
        """The first cause that leaves no gap at all, or else the one that leaves only noise."""
        plain = Trial("none", {}, self.rows.residuals(self.given), self.given)
        if self._is_exact(plain):
            return self._exactly(plain)
        for dtype in rounding.HALVES:
            if trial := self._try_rounded_logits(dtype, plain):
                return self._found(trial, f"the sampler rounded its logits to {_name(dtype)}", dtype)
        fitted = []
        for trial in () if plain.largest <= NEGLIGIBLE else chain(self._try_settings(), self._try_penalties(plain)):
            if self._is_exact(trial):
                return self._exactly(trial)
            fitted.append(trial)
        return self._judge_noise(plain, fitted)

    def _align(self, reservoir: Reservoir) -> tuple[int, int] | None:
        """Go on with the neighbours' rows or targets, if they fit far better than the tokens' own."""
        samples = {shift: each for shift in SHIFTS if len(each := reservoir.sample(*shift)) >= TOKENS_PER_SETTING}
        trials = {shift: self._try_shift(each, shift[0]) for shift, each in samples.items()}
        if not trials:
            return None
        shift = min(trials, key=lambda shift: trials[shift].loss)
        self.trials.append(trials[shift])
        if not trials[shift].loss < self._unshifted.loss / 2:
            return None
        self.sample = samples[shift]
        return shift

    def _try_shift(self, sample: Sample, shift: int) -> Trial:
        ours = sample.score(temperature=self.given.temperature).logprobs
        return Trial("shift", {"shift": shift}, gaps(ours, sample.theirs))

    def _try_rounded_logits(self, dtype: torch.dtype, plain: Trial) -> Trial | None:
        ours = self.sample.score(temperature=self.given.temperature, logits_dtype=_name(dtype)).logprobs
        trial = Trial("rounding", {"dtype": _name(dtype)}, gaps(ours, self.sample.theirs), self.given)
        self.trials.append(trial)
        # A logit that lies halfway between two numbers may round either way.
        step = 2 * rounding.spacing(rounding.magnitudes(self.rows), dtype) / self.given.temperature
        exact = self._within_tolerance(trial)
        close = exact.double().mean() >= 0.9 and (exact | (trial.residuals.abs() <= step)).all()
        return trial if close and trial.loss < plain.loss / 4 else None

    def _try_settings(self) -> Iterator[Trial]:
        for free in FAMILIES:
            if self._informative >= TOKENS_PER_SETTING * len(free):
                settings = fit(self._few, self.given, free)
                cause = "temperature" if free == ("temperature",) else "truncation"
                values = {name: getattr(settings, name) for name in free}
                self.trials.append(Trial(cause, values, self.rows.residuals(settings), settings))
                yield self.trials[-1]

    def _try_penalties(self, plain: Trial) -> Iterator[Trial]:
        """Each family again, but only if a penalty improves on the best so far, since these fits take long."""
        if self._informative < 2 * TOKENS_PER_SETTING:
            return
        rows = Penalized(self._few.sample)
        nearest = min([plain, *(each for each in self.trials if each.cause in SAMPLING)], key=lambda each: each.loss)
        start = first_guess(rows, nearest.settings, "temperature" in nearest.values)
        if not start:
            return
        for free in ((), *FAMILIES):
            if self._informative >= TOKENS_PER_SETTING * (1 + len(free)):
                by, settings = fit_penalty(rows, start, self.given, free)
                values = {"repetition_penalty": by} | {name: getattr(settings, name) for name in free}
                residuals = self._rows(by).residuals(settings)
                self.trials.append(Trial("repetition_penalty", values, residuals, settings, by))
                yield self.trials[-1]

    @cached_property
    def _informative(self) -> int:
        """A repeated token counts once."""
        return len(self.rows.target.round(decimals=3).unique())

    @cached_property
    def _few(self) -> Distributions:
        """Settings are fitted on the tokens that we were least sure of, and then judged on all."""
        unsure = self.rows.at(self.given.temperature)[1][:, 0].argsort()[: 4 * FIT_TOKENS]
        chosen = unsure[:: math.ceil(len(unsure) / FIT_TOKENS)]
        return Distributions(self.sample.take(chosen).projected(), self.vocab_size)

    def _within_tolerance(self, trial: Trial) -> Tensor:
        rows = self._rows(trial.penalty)
        tolerance = rounding.float32_tolerance(rounding.magnitudes(rows), trial.settings.temperature)
        if self.stored:
            tolerance += torch.finfo(self.stored).eps * (1 + self.sample.theirs.abs().nan_to_num(posinf=0))
        if trial.settings.top_p:  # a nucleus that ends past the leaders is known to within one of its tokens
            last = rows.at(trial.settings.temperature)[1][:, -1].exp() / trial.settings.top_p
            tolerance += last * rows.under(trial.settings)[1].isinf()
        return trial.residuals.abs() <= tolerance

    def _is_exact(self, trial: Trial) -> bool:
        return bool(self._within_tolerance(trial).all())

    def _judge_noise(self, plain: Trial, fitted: list[Trial]) -> Verdict:
        """Nothing fits exactly. Take each further setting that clearly helps, and ask what is left."""
        best = simpler = plain
        for count in (1, 2, 3, 4):
            rivals = sorted((trial for trial in fitted if len(trial.values) == count), key=lambda trial: trial.loss)
            if rivals and rivals[0].beats(best):
                simpler, best = best, rivals[0]
        rows = self._rows(best.penalty)
        plausible = [dtype for dtype in rounding.HALVES if rounding.fits_noise(rows, best.settings, dtype)]
        for dtype in plausible:
            if dtype in (self.dtype, self.stored) or rounding.lies_on_grid(
                rows, self.rows.target, best.settings, dtype
            ):
                side = "the model here" if dtype == self.dtype else "the sampler"
                effect = "the rest and blurs the fitted values" if best.values else "the gap"
                note = f"{side} ran in {_name(dtype)}, which accounts for {effect}"
                return self._found(best, f"{note}. A change in the weights as small would not show", dtype)
        if best.largest <= NEGLIGIBLE:
            return self._found(best)
        if _dwarfs(simpler, best) or (self.shift and best is plain and _dwarfs(self._unshifted, plain)):
            return self._found(best, "a far smaller gap remains, of unknown cause")
        clue = self._clue(best if plausible or best.loss < plain.loss / 3 else plain, bool(plausible))
        return Verdict("unknown", f"None of the usual causes removes the gap. {clue}")

    def _clue(self, best: Trial, plausible: bool) -> str:
        if self._informative < TOKENS_PER_SETTING * len(FAMILIES[-1]):
            return "There are too few different tokens to try them all."
        if (share := self._within_tolerance(best).double().mean().item()) >= 0.5:
            clue = f"{share:.0%} of the tokens agree exactly: see what the others have in common."
        elif plausible:
            clue = "it is small enough for half precision but shows no sign of it: try more tokens, and the weights."
        else:
            clue = "it is not the gap that rounding makes: check the weights, the prompt's tokens, and other penalties."
        nearest = best.values | ({"shift": self.shift[0]} if self.shift else {})
        return f"After the nearest fit ({describe(nearest)}), {clue}" if nearest else _sentence(clue)

    def _exactly(self, trial: Trial) -> Verdict:
        note = f"the sampler's log-probs are stored in {_name(self.stored)}" if self.stored else ""
        return self._found(trial, note, self.stored)

    def _found(self, trial: Trial, note: str = "", dtype: torch.dtype | None = None) -> Verdict:
        """The verdict for a trial that holds. Of several causes, shift is named first and rounding last."""
        cause, values, parts = trial.cause, dict(trial.values), []
        if self.shift:
            cause, values["shift"] = "shift", self.shift[0]
            parts.append(SHIFTS[self.shift])
        if trial.cause in SAMPLING:
            parts.append(f"the sampler's log-probs were taken after {describe(trial.values)}")
        if dtype:
            cause, values["dtype"] = "rounding" if cause == "none" else cause, _name(dtype)
        sentences = [f"{_sentence(part)}." for part in (*parts, note) if part]
        return Verdict(cause, " ".join(sentences) or AGREE, values, trial.residuals)


def _dwarfs(before: Trial, after: Trial) -> bool:
    """Whether a trial removes nine tenths of the gap, also of the largest."""
    return after.loss <= before.loss / 10 and after.largest <= before.largest / 10


def describe(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]


def _name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")
