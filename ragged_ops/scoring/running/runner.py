"""Tokens -> columns: records are cut to fit the context, packed, run, and handed back in order."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ragged_ops.models.packing.packs import Pack, Scored, make_packs
from ragged_ops.models.recipe import Recipe
from ragged_ops.scoring.encoding.sequence import Tokens
from ragged_ops.scoring.records import FORWARD_FAILED, RecordError
from ragged_ops.scoring.running.identity import Watch
from ragged_ops.scoring.running.model import Backbone
from ragged_ops.scoring.running.reference import Reference
from ragged_ops.scoring.running.results import Columns, Result

MAX_WINDOW_TOKENS, MAX_WINDOW_BYTES = 1 << 20, 32 << 20
"""A window of long records closes early, so that memory is bounded whatever their size."""

Finish = Callable[[Recipe, Tensor], Columns]
"""Makes columns of the backbone's logits and their targets."""
Window = deque[tuple[Result, Scored | None]]
"""Pieces, each with its result. None stands after a result's last."""


@dataclass
class Runner:
    backbone: Backbone
    max_batch_tokens: int
    reorder_window: int
    reference: Reference | None = None
    map_packs: Callable[..., Iterator[Any]] = map
    """Runs the packs. Under torchrun it shares them among all the ranks."""

    def watch(self, tokenizer: Any = None) -> Watch:
        """Over the models as they are now."""
        self.backbone.refresh()
        return Watch([self.backbone.model, *([self.reference.model] if self.reference else [])], tokenizer)

    def run(self, results: Iterable[Result], finish: Finish, watch: Watch) -> Iterator[Result]:
        """Fill in each result's columns, or its error. Each is yielded as soon as it is whole.

        The work is lazy, so `watch` must date from the call that asked for it.
        """

        def run_pack(pack: Pack) -> dict[int, Columns | RecordError]:
            with watch:
                return self.run_pack(pack, finish)

        parts: list[Columns] = []
        for window in self._windows(results):
            pieces = [piece for _, piece in window if piece]
            outcomes = self._outcomes(pieces, run_pack)
            while window:
                result, piece = window.popleft()  # so that its columns live no longer than the caller wants them
                if piece is None:
                    names = parts[0] if parts else {}
                    result.columns = {name: torch.cat([part[name] for part in parts]) for name in names}
                    parts = []
                    yield result
                elif isinstance(outcome := next(outcomes), RecordError):
                    result.error = result.error or outcome
                else:
                    parts.append(outcome)

    def _windows(self, results: Iterable[Result]) -> Iterator[Window]:
        window, records, tokens, size = Window(), 0, 0, 0
        for result in results:
            for piece in chain(result.pieces, [None]):
                window.append((result, piece))
                if piece:
                    tokens += len(piece.ids)
                else:
                    records, size = records + 1, size + result.example.size
                if records >= self.reorder_window or tokens >= MAX_WINDOW_TOKENS or size >= MAX_WINDOW_BYTES:
                    yield window
                    window, records, tokens, size = Window(), 0, 0, 0
        yield window

    def _outcomes(self, pieces: list[Scored], run_pack: Callable[[Pack], Any]) -> Iterator[Columns | RecordError]:
        """In the pieces' order. Packs run in the order that their pieces are due."""
        packs = make_packs(pieces, self.max_batch_tokens, self.backbone.packed_length)
        finished = self.map_packs(run_pack, packs)
        done: dict[int, Columns | RecordError] = {}
        for member in range(len(pieces)):
            while member not in done:
                done |= next(finished)
            yield done.pop(member)

    def run_pack(self, pack: Pack, finish: Finish) -> dict[int, Columns | RecordError]:
        """The outcome of each of the pack's members."""
        try:
            logits, theirs = self.backbone(pack), self.reference.logits(pack) if self.reference else None
        except (IndexError, RuntimeError) as error:  # out of memory, or past a limit that its config does not state
            return dict.fromkeys(pack.members, RecordError(f"{FORWARD_FAILED}: {error}"))
        targets = torch.tensor([target for each in pack.sequences for target in each.targets]).to(logits.hidden.device)
        counts = [len(sequence.scored) for sequence in pack.sequences]
        columns = finish(logits, targets)
        if self.reference and theirs is not None:
            columns |= self.reference.compare(logits, theirs, targets)
        split = {name: column.split(counts) for name, column in columns.items()}
        return {member: {name: split[name][index] for name in split} for index, member in enumerate(pack.members)}


class Cutter:
    """Fits sequences to the context of all the `backbones`. With `slide`, each window is `stride` past the last."""

    def __init__(self, backbones: Sequence[Backbone], max_length: int | None, slide: bool, stride: int | None) -> None:
        self._backbones, self._max_length = backbones, max_length
        self._slide, self._stride = slide or stride is not None, stride
        if stride and self._context == math.inf:
            raise ValueError("this model states no context, so a stride needs the windows' length: pass --max-length")
        if stride and stride > self._context:
            raise ValueError(f"a stride of {stride} would skip tokens: the context is {self._context}")

    @property
    def _context(self) -> float:
        return min(*(backbone.context_length for backbone in self._backbones), self._max_length or math.inf)

    def __call__(self, tokens: Tokens) -> Iterator[Scored]:
        """Raises `RecordError` at once, for an id outside the vocabulary or a sequence that does not fit."""
        sequences, context = [Scored(each.ids, each.scored) for each in tokens.sequences()], self._context
        for sequence in sequences:
            for fault in filter(None, (backbone.unknown_token(sequence) for backbone in self._backbones)):
                raise RecordError(fault)
            if len(sequence.ids) > context and not self._slide:
                raise RecordError(
                    f"{len(sequence.ids)} tokens do not fit in the context of {context}; "
                    "ask for sliding windows (--sliding-windows or --stride) to score it in pieces"
                )
        return (
            piece
            for each in sequences
            for piece in _sliding_windows(each, int(min(context, len(each.ids))), self._stride)
        )


def _sliding_windows(sequence: Scored, length: int, stride: int | None) -> Iterator[Scored]:
    """Windows of `length` tokens that score each scored token once. Lazily, since together they may be huge."""
    done, overlap = 0, max(length - (stride or length // 2), 1)
    while done < len(sequence.scored):
        start = sequence.scored[done] - overlap if sequence.scored[done] >= length else 0
        start = max(min(start, len(sequence.ids) - length), 0)
        end = bisect_left(sequence.scored, start + length)
        yield Scored(sequence.ids[start : start + length], [position - start for position in sequence.scored[done:end]])
        done = end
