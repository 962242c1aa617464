"""What a sampler does to single tokens' logits: a bias, penalties for a row's history, and a grammar's bitmask."""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from ragged_ops.tracing import untraced

__all__ = ["TokenCounts"]

START, PROMPT_END, END = range(3)
GATHER_BITS = 0x0102040810204080
"""Times eight bytes that are each 0 or 1, it gathers them as the bits of the top byte."""


@dataclass(slots=True)
class Runs:
    """Token ids, of which each row has one run. Runs may overlap, as the histories of one sequence's tokens do."""

    ids: Tensor
    bounds: Tensor
    """`[rows, 3]` places in `ids`: the START of a row's run, its PROMPT_END and its END."""
    keys: Tensor
    """id * len(ids) + place, sorted. Two searches in it count an id in any run."""
    firsts: Tensor
    """`ids`, with -1 for each that its sequence has had before."""
    overlap: bool

    @classmethod
    def of(cls, ids: Tensor, sequences: Tensor, bounds: Tensor, overlap: bool = False) -> "Runs":
        """`sequences` names each id's sequence. A run starts where its sequence does."""
        ordered, places = ids.sort(stable=True)
        repeats = torch.zeros_like(ids, dtype=torch.bool)
        repeats[places[1:]] = (ordered[1:] == ordered[:-1]) & (sequences[places[1:]] == sequences[places[:-1]])
        return cls(ids, bounds, ordered * ids.shape[0] + places, ids.masked_fill(repeats, -1), overlap)

    def search(self, rows: Tensor, ids: Tensor) -> list[Tensor]:
        """For each bound of these rows, how many keys come before these ids at that place."""
        return [torch.searchsorted(self.keys, ids * len(self.ids) + bound[rows]) for bound in self.bounds.unbind(1)]

    def tally(self, rows: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Whether these rows have had these ids, and how often after their prompts."""
        start, prompt_end, end = self.search(rows, ids)
        return end > start, end - prompt_end

    def select(self, rows: slice | Tensor) -> "Runs":
        return replace(self, bounds=self.bounds[rows])

    def pairs(self, low: int, high: int) -> tuple[Tensor, Tensor]:
        """The row and the id of each distinct token of each run, among the ids from `low` to `high`."""
        first, last = int(self.bounds[:, START].min()), int(self.bounds[:, END].max())
        places = ((self.firsts[first:last] >= low) & (self.firsts[first:last] < high)).nonzero()[:, 0] + first
        starts, _, ends = torch.searchsorted(places, self.bounds.contiguous()).unbind(1)
        counts = ends - starts
        rows = torch.repeat_interleave(counts)
        return rows, self.ids[places[torch.arange(len(rows)) + (ends - counts.cumsum(0))[rows]]]

    def covering(self, low: int, high: int) -> tuple[Tensor, Tensor]:
        """`pairs` and some more, in a number that the host knows without waiting for the device."""
        count, places = len(self.bounds), torch.arange(len(self.ids), device=self.ids.device)
        if self.overlap:
            return _every_pair(count, low, high, self.ids.device)
        rows = torch.searchsorted(self.bounds[:, END].contiguous(), places, right=True)
        return rows.clamp_(max=count - 1), self.ids.clamp(low, high - 1)


def _every_pair(rows: int, low: int, high: int, device: torch.device) -> tuple[Tensor, Tensor]:
    places = torch.arange(rows * (high - low), device=device)
    return places // (high - low), places % (high - low) + low


@dataclass(slots=True)
class TokenCounts:
    """A `history` as engines keep it, with a *slot* for each request. A step then costs the same at any length."""

    generated: Tensor
    """int32 `[slots, vocab]`: how often each token has followed the prompt."""
    prompt: Tensor
    """int32 `[slots, ceil(vocab / 32)]`: a bitmask of the prompt's tokens, laid out as `allowed` is."""
    slots: Tensor
    """The slot of each row."""

    overlap = True

    def tally(self, rows: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        slots = self.slots[rows]
        written = self.generated[slots, ids].clamp(min=0)
        return (written > 0) | ((self.prompt[slots, ids // 32] >> ids % 32) & 1 == 1), written

    def select(self, rows: slice | Tensor) -> "TokenCounts":
        return replace(self, slots=self.slots[rows])

    def pairs(self, low: int, high: int) -> tuple[Tensor, Tensor]:
        seen = (self.generated[self.slots, low:high] > 0) | ~_absent(self.prompt[self.slots], low, high - low)
        rows, columns = seen.nonzero().unbind(1)
        return rows, columns + low

    def covering(self, low: int, high: int) -> tuple[Tensor, Tensor]:
        return _every_pair(len(self.slots), low, high, self.slots.device)


@dataclass(slots=True)
class Edits:
    """They come after the scale and the softcap, and before the temperature."""

    biased: Runs | None = None
    biases: Tensor | None = None
    """One for each of `biased.ids`."""
    history: Runs | TokenCounts | None = None
    penalties: Tensor | None = None
    """`[rows, 3]`: for repetition, presence and frequency."""
    allowed: Tensor | None = None
    """`[rows, words]` of int32, in which bit `id % 32` of word `id // 32` allows `id`."""

    @property
    def sources(self) -> list[Runs | TokenCounts]:
        """What names the tokens whose logits change."""
        return [each for each in (self.biased, self.history) if each and (type(each) is not Runs or len(each.ids))]

    def select(self, rows: slice | Tensor) -> "Edits":
        biased, history = self.biased and self.biased.select(rows), self.history and self.history.select(rows)
        penalties, allowed = (None if each is None else each[rows] for each in (self.penalties, self.allowed))
        return Edits(biased, self.biases, history, penalties, allowed)

    def within(self, allowed: Tensor) -> "Edits":
        """These edits, with only the tokens that this bitmask allows too."""
        if self.allowed is not None:
            allowed = allowed & torch.nn.functional.pad(self.allowed, (0, allowed.shape[1] - self.allowed.shape[1]))
        return replace(self, allowed=allowed)

    def apply(self, y: Tensor, rows: Tensor, ids: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The edited y of these ids in these rows, and its slope. `scale` is what y has yet to be multiplied by."""
        slope = torch.ones_like(y)
        if self.biased is not None and self.biases is not None and len(self.biases):
            start, _, end = self.biased.search(rows, ids)
            place = self.biased.keys[start.clamp(max=len(self.biases) - 1)] % len(self.biases)
            y = y + (self.biases[place] / scale).where(end > start, 0).to(y.dtype)
        if self.history is not None and self.penalties is not None and any(self.history is x for x in self.sources):
            seen, written = self.history.tally(rows, ids)
            repetition, presence, frequency = self.penalties[rows].unbind(-1)
            slope = torch.where(y > 0, 1 / repetition, repetition).where(seen, 1).to(y.dtype)
            y = y * slope - ((presence * (written > 0) + frequency * written) / scale).to(y.dtype)
        return y, slope

    def bans(self, rows: Tensor, ids: Tensor) -> Tensor:
        """Whether the bitmask bans these ids in these rows."""
        assert self.allowed is not None
        words = torch.nn.functional.pad(self.allowed, (0, 1))
        return (words[rows, (ids // 32).clamp(max=words.shape[1] - 1)] >> ids % 32) & 1 == 0

    def banned_columns(self, start: int, width: int) -> Tensor:
        """`bans` of every row for a run of ids."""
        assert self.allowed is not None
        return _absent(self.allowed, start, width)


def _absent(bitmask: Tensor, start: int, width: int) -> Tensor:
    """`[rows, width]` flags, True for each id from `start` on whose bit is 0. It takes a byte at a time."""
    first, count = start // 32, -(-(start + width) // 32) - start // 32
    words = bitmask[:, first : first + count]
    words = torch.nn.functional.pad(words, (0, count - words.shape[1]))
    packed = words.flatten().clone(memory_format=torch.contiguous_format)  # a lone word may keep any stride
    flags = _flags(words.device).index_select(0, packed.view(torch.uint8).int())
    return flags.view(torch.bool).view(len(words), 32 * count)[:, start % 32 : start % 32 + width]


@cache
def _flags(device: torch.device) -> Tensor:
    """For each byte, eight bools in an int64: True where its bit is 0."""
    with untraced():
        bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device)
        return (bits & 1 == 0).view(torch.int64)[:, 0]


def pack_bitmask(members: Tensor, start: int, words: int) -> Tensor:
    """`[rows, words]` int32 from bool `[rows, width]` members, whose first column is the id `start`."""
    flags = members.new_zeros(len(members), 32 * words)
    flags[:, start : start + members.shape[1]] = members
    return (flags.view(torch.int64) * GATHER_BITS >> 56).to(torch.uint8).view(torch.int32)


def unpack_bitmask(words: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's members as `(ids, offsets)`. It waits for the device."""
    rows, places = words.nonzero().unbind(1)
    which, bits = (words[rows, places, None] >> torch.arange(32, device=words.device) & 1).nonzero().unbind(1)
    offsets = torch.searchsorted(rows[which], torch.arange(len(words) + 1, device=words.device))
    return places[which] * 32 + bits, offsets
