"""A draw: the argmax of z plus Gumbel noise, over the tokens at or above a floor. The state is

    FLOOR   the least y that the cuts keep     DRAWN  the best token's y     NOISE  its noise     TOKEN  its id
    KEPT    how many tokens are kept           SCORES and on: the state of `scores`, over the kept tokens

and then, if wanted, the state of `scores` for the distribution that is reported, and the kept tokens as a bitmask.
The argmax merges, so a token does not depend on tiles, threads or shards. Only a cut needs a whole row.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from ragged_ops.checks import require, require_of_rows
from ragged_ops.vocab import noise
from ragged_ops.vocab.cuts import find_floor
from ragged_ops.vocab.edits import Edits, pack_bitmask, unpack_bitmask
from ragged_ops.vocab.kernels import Staged, staged
from ragged_ops.vocab.logits import Logits, Rows, state_dtype
from ragged_ops.vocab.reduction import Job, Reduction
from ragged_ops.vocab.reductions.scores import PICKED, SUM, Scores
from ragged_ops.vocab.schedules import MIB, Driver, even_spans, whole_rows, widest
from ragged_ops.vocab.shard import VocabShard, all_reduce
from ragged_ops.vocab.tiles import Entries, Tile

FLOOR, DRAWN, NOISE, TOKEN, KEPT, SCORES = range(6)
COLUMNS = SCORES + PICKED
OUTPUTS = {"token_ids": torch.int64, "num_kept": torch.int64, "logprobs": torch.float32, "entropy": torch.float32}
"""The results that the kernel of a draw can write itself."""
REPORTED = ("raw_logprobs", "reported_logprobs", "rank")

MEMORY = 40 * MIB
"""For the logits of the rows that are held whole."""
CPU_ELEMENTS, DEVICE_ELEMENTS = 2**18, 2**23
"""How many logits PyTorch's own steps take at once. Their temporaries are 50 bytes each."""


def model_alone(side: Logits) -> Logits:
    return replace(side, temperature=1.0, mask=None, edits=None)


@dataclass
class Sample(Reduction):
    """Gives the fields of `Samples`. Each number may be a tensor with one value for each row."""

    columns = COLUMNS

    seed: int | Tensor
    stream: int | Tensor
    position: int | Tensor
    temperature: float | Tensor = 1.0
    """0 for a greedy row, which gets no noise. The logits' own temperature is positive there too."""
    top_k: int | Tensor = 0
    top_p: float | Tensor = 1.0
    min_p: float | Tensor = 0.0
    outputs: tuple[str, ...] = ()
    top_logprobs: int = 0
    score_ids: Tensor | None = None
    report: str = "model"
    rank_ties: bool = False
    min_p_first: bool = False
    finds_floor: bool = False
    """Whether `fold` gets whole rows, and finds their FLOOR first. Otherwise it takes the one in `data`."""

    def _column(self, value: float | Tensor, like: Tensor) -> Tensor:
        if isinstance(value, Tensor):
            return value[:, None]
        return like.new_full((len(like), 1), value, dtype=torch.int64 if isinstance(value, int) else like.dtype)

    def cuts(self) -> list[float | Tensor | None]:
        pairs = (self.top_k, 0), (self.top_p, 1), (self.min_p, 0)
        return [value if isinstance(value, Tensor) or value not in (off, -1) else None for value, off in pairs]

    @property
    def needs_whole_rows(self) -> bool:
        return any(cut is not None for cut in self.cuts()) or self.reports or "support" in self.outputs

    @property
    def reports(self) -> bool:
        """Whether any result describes the distribution that `report` names."""
        return self.top_logprobs > 0 or self.score_ids is not None or any(name in REPORTED for name in self.outputs)

    @property
    def reads_floor(self) -> bool:
        """Whether a step in PyTorch must know which tokens the cuts kept."""
        return "support" in self.outputs or (self.reports and self.report == "drawn")

    def scores(self, data: Tensor) -> Scores:
        """The part of a state that `scores` knows."""
        return Scores(("entropy",) if "entropy" in self.outputs else (), data=data[:, SCORES:COLUMNS])

    def report_of(self, token_ids: Tensor) -> Scores:
        """What is to be said about these drawn tokens."""
        ids, outputs = token_ids.clamp(min=0).long()[:, None], ["logprobs", *["rank"] * ("rank" in self.outputs)]
        if self.top_logprobs:
            outputs += "top_ids", "top_logprobs"
        if self.score_ids is not None:
            ids, outputs = torch.cat([ids, self.score_ids], 1), [*outputs, "score_logprobs"]
        return Scores(tuple(outputs), ids, top_k=self.top_logprobs, ties=self.rank_ties)

    def reported(self, side: Logits) -> Logits:
        """The logits that `report` names, before any cut. A greedy row's have a temperature of 1."""
        if self.report == "drawn":
            heat = side.temperature
            if isinstance(heat, Tensor) and isinstance(self.temperature, Tensor):
                heat = heat.where(self.temperature > 0, 1)
            return replace(side, temperature=heat)
        if self.report == "model":
            return model_alone(side)
        grammar = None if side.edits is None or side.edits.allowed is None else Edits(allowed=side.edits.allowed)
        return replace(side, temperature=1.0, edits=grammar)

    @property
    def _report_columns(self) -> slice:
        picks = 1 + (0 if self.score_ids is None else self.score_ids.shape[1])
        return slice(COLUMNS, COLUMNS + (PICKED + picks + 2 * self.top_logprobs) * self.reports)

    def _noise(self, start: int, width: int, like: Tensor) -> Tensor:
        seed, stream, position = (self._column(each, like) for each in (self.seed, self.stream, self.position))
        gumbel = noise.gumbel(noise.random_words(seed, stream, position, start, width), like.dtype)
        return gumbel.mul_(self._column(self.temperature, like) > 0)

    def defined_on(self, sides: Sequence[Logits]) -> Sequence[Logits]:
        return sides[0], self.reported(sides[0])

    def definition(self, *logits: Tensor) -> dict[str, Any]:
        z, reported = logits
        top_k, top_p, min_p = (self._column(each, z) for each in (self.top_k, self.top_p, self.min_p))
        defined = z.logsumexp(-1).isfinite()
        too_rare = z - z.amax(-1, keepdim=True) < min_p.log()
        z = z.masked_fill(too_rare & self.min_p_first, -inf)
        last = top_k.where(top_k > 0, z.shape[1]).clamp(max=z.shape[1]) - 1
        z = z.masked_fill(z < z.sort(descending=True).values.gather(1, last), -inf)
        ranked = z.sort(descending=True).values
        within = (ranked.softmax(-1).cumsum(-1) - ranked.softmax(-1) < top_p) | (top_p == 1)
        z = z.masked_fill(z < ranked.where(within, inf).amin(-1, keepdim=True), -inf)
        z = z.masked_fill(too_rare, -inf)
        if self.report == "drawn":
            reported = reported.masked_fill((z == -inf) & (self._column(self.temperature, z) > 0), -inf)
        tokens = (z + self._noise(0, z.shape[1], z)).argmax(-1, keepdim=True)
        others = torch.arange(z.shape[1], device=z.device) != tokens
        z = z.masked_fill(others & (self._column(self.temperature, z) == 0), -inf)
        kept = (z > -inf) & defined[:, None]
        support = kept.nonzero()[:, 1], torch.nn.functional.pad(kept.sum(-1).cumsum(0), (1, 0))
        result = {**Scores(("logprobs", "entropy"), tokens).definition(z), "num_kept": kept.sum(-1), "support": support}
        return self._wanted(tokens[:, 0], defined, result, self.report_of(tokens[:, 0]).definition(reported))

    def _wanted(self, tokens: Tensor, defined: Tensor, drawn: dict[str, Any], report: Any) -> dict[str, Any]:
        result = {"token_ids": tokens.where(defined, -1).long()}
        for name in ("logprobs", *(name for name in self.outputs if name not in REPORTED)):
            result[name] = drawn[name] if name in ("num_kept", "support") else drawn[name].where(defined, nan)
        return self._with_report(result, report) if self.reports else result

    def _with_report(self, drawn: dict[str, Tensor], report: dict[str, Tensor]) -> dict[str, Tensor]:
        result = drawn | {name: values for name, values in report.items() if name != "logprobs"}
        for name in self.outputs:
            if name in REPORTED:
                source, blank = ("rank", 0) if name == "rank" else ("logprobs", nan)
                result[name] = report[source].masked_fill(drawn["token_ids"] < 0, blank)
        return result

    def live_rows(self, vocab_size: int, may_wait: bool) -> None:
        temperature, top_p, min_p = self.temperature, self.top_p, self.min_p
        require_of_rows(
            (temperature >= 0) & (temperature < inf), "temperature must be finite and 0 or more", temperature
        )
        require_of_rows(self.position >= 0, "position must be 0 or more", self.position)
        require_of_rows(self.top_k >= -1, "top_k must be positive, or 0 or -1 for off", self.top_k)
        require_of_rows((top_p > 0) & (top_p <= 1), "top_p must lie in (0, 1]", top_p)
        require_of_rows((min_p >= 0) & (min_p <= 1), "min_p must lie in [0, 1]", min_p)
        if (ids := self.score_ids) is not None:
            require((ids >= -1) & (ids < vocab_size), f"score_ids must lie in [0, {vocab_size}) or be -1", ids)

    def layout(self, job: Job) -> tuple[int, torch.dtype]:
        if "support" in self.outputs and state_dtype(job.device) != torch.float64:
            raise ValueError(f"the sampler's support needs float64, which {job.device.type} lacks")
        return self._report_columns.stop + -(-job.vocab_size // 32) * ("support" in self.outputs), state_dtype(
            job.device
        )

    def empty_results(self, logits: Logits) -> dict[str, Tensor]:
        wanted = [name for name in ("token_ids", "logprobs", *self.outputs) if name in OUTPUTS]
        return {name: torch.empty(logits.x.count, dtype=OUTPUTS[name], device=logits.x.table.device) for name in wanted}

    def with_scores(self, drawn: dict[str, Tensor], logits: Logits, score: Callable[..., Any]) -> dict[str, Tensor]:
        """What a kernel has drawn, and the rest of the results. `score` is that backend's whole call of `Scores`."""
        if not self.reports:
            return drawn
        return self._with_report(drawn, score(self.report_of(drawn["token_ids"]), self.reported(logits)))

    def clear(self) -> None:
        self.data[:, FLOOR:NOISE] = -inf
        self.scores(self.data).clear()

    def run(self, driver: Driver) -> Tensor:
        state = driver.start(self)
        if not self.needs_whole_rows:
            driver.reduce(state)
            return state.data
        step = self._rows_at_once(driver)
        for block in whole_rows(driver, state, MEMORY):
            part, (logits,) = state.select(block.rows), block.logits
            for rows in even_spans(logits.x.count, step):
                part.select(rows)._draw(driver, logits.select(rows))
            if self.reports and self.report != "drawn":
                part._fill_report(driver, part.reported(logits))
        return state.data

    def _rows_at_once(self, driver: Driver) -> int:
        job = driver.job
        rows = (CPU_ELEMENTS if job.device.type == "cpu" else DEVICE_ELEMENTS) // widest(job)
        if job.shard or Sample not in driver.backend.reductions:  # PyTorch finds the cuts
            return max(rows, 2)
        return 8 * max(rows, 1) if self._stages(driver) else job.rows  # staging alone has fewer temporaries

    def _stages(self, driver: Driver) -> bool:
        """Whether PyTorch's steps read y too. It is then made once, so that they and a kernel compare the same bits."""
        return isinstance(driver.kernels, Staged) or driver.job.shard is not None or self.reads_floor

    def _draw(self, driver: Driver, side: Logits) -> None:
        """From this rank's columns of some whole rows."""
        state, shard = self.with_data(self.data[:, :COLUMNS]), driver.job.shard
        side = staged(driver.kernels, side) if self._stages(driver) else side
        step = driver.over(state.with_data(None), [side])  # type: ignore[arg-type]
        state.finds_floor = shard is None
        if shard is not None:
            state._find_floor(Tile(side), shard)
        if side.width:
            step.kernels.fold(state, [side])
        step.exchange(state)
        if "support" in self.outputs:
            y, words = Tile(side).y, self.data[:, self._report_columns.stop :]
            kept = pack_bitmask((y >= self.data[:, FLOOR, None]) & (y > -inf), side.start, words.shape[1])
            if shard is not None:
                all_reduce(shard, [kept])
            words.copy_(kept)
        if self.reports and self.report == "drawn":
            cut = (side.x.table < self.data[:, FLOOR, None]) & (self._column(self.temperature, self.data) > 0)
            self._fill_report(driver, replace(self.reported(side), mask=Rows(cut)))

    def _fill_report(self, driver: Driver, logits: Logits) -> None:
        self.data[:, self._report_columns] = driver.over(self.report_of(self.data[:, TOKEN]), [logits]).forward()

    def _find_floor(self, entries: Entries, shard: VocabShard | None) -> None:
        cuts = [cut if cut is None else self._column(cut, self.data) for cut in self.cuts()]
        self.data[:, FLOOR] = find_floor(entries, cuts, self.min_p_first, shard)

    def fold(self, sides: Sequence[Entries]) -> None:
        (entries,) = sides
        if self.finds_floor:
            self._find_floor(entries, None)
        kept = copy(entries)
        kept.y = y = entries.y.masked_fill(entries.y < self.data[:, FLOOR, None], -inf)
        self.scores(self.data).fold([kept])
        self.data[:, KEPT] += kept.sum(y > -inf)
        gumbel = self._noise(entries.logits.start, y.shape[1], self.data)
        best = (gumbel + (y.to(gumbel.dtype) - kept.max()[:, None]) * kept.sharpness).argmax(1, keepdim=True)
        found = [each.to(gumbel.dtype) for each in (y.gather(1, best), gumbel.gather(1, best), best)]
        found[-1] += entries.logits.start
        self._take_better(torch.cat(found, 1), entries.row_sharpness)

    def _take_better(self, later: Tensor, sharpness: float | Tensor) -> None:
        """`later` holds the DRAWN, NOISE and TOKEN of higher ids, which lose a tie."""
        ours = self.data[:, DRAWN : TOKEN + 1]
        lead = (later[:, 0] - ours[:, 0]) * sharpness + (later[:, 1] - ours[:, 1])
        ours.copy_(later.where(lead[:, None] > 0, ours))

    def merge(self, other: Tensor, sharpness: Sequence[float | Tensor]) -> None:
        self._take_better(other[:, DRAWN : TOKEN + 1], sharpness[0])
        self.data[:, KEPT] += other[:, KEPT]
        self.scores(self.data).merge(other[:, SCORES:COLUMNS], sharpness)

    def gradient(self, upstream: Tensor, sides: Sequence[Entries]) -> list[Tensor]:
        raise RuntimeError("a draw has no gradient: pass its token and its support to `logprobs`")

    def read(self, data: Tensor, sides: Sequence[Logits]) -> dict[str, Any]:
        tokens, defined = data[:, TOKEN], data[:, SCORES + SUM] > 0
        state = torch.cat([data[:, SCORES:COLUMNS], data[:, DRAWN, None]], 1)
        drawn: dict[str, Any] = Scores(("logprobs", *self.scores(data).outputs)).read(state, sides)
        greedy = self.temperature == 0
        if greedy is not False:  # all its mass is on one token
            greedy = self._column(self.temperature, data)[:, 0] == 0
            drawn = {name: values.masked_fill(greedy, 0) for name, values in drawn.items()}
        if "num_kept" in self.outputs:
            counts = data[:, KEPT] if greedy is False else data[:, KEPT].masked_fill(greedy, 1)
            drawn["num_kept"] = counts.where(defined, 0).long()
        if "support" in self.outputs:
            words, ids = data[:, self._report_columns.stop :].int(), tokens.long()[:, None]
            if greedy is not False:
                words = (
                    torch.zeros_like(words).scatter(1, ids // 32, (1 << ids % 32).int()).where(greedy[:, None], words)
                )
            drawn["support"] = unpack_bitmask(words * defined[:, None])
        report = self.reports and self.report_of(tokens).read(data[:, self._report_columns], [self.reported(sides[0])])
        return self._wanted(tokens, defined, drawn, report)
