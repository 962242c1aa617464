"""From what `generate` drew to the arguments with which `token_scores` gives the same log-probs."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from ragged_ops.batch import RaggedBatch
from ragged_ops.integrations.huggingface._processors import BANS, NUMBERS, as_options, penalized, split
from ragged_ops.integrations.huggingface.scores import Penalized


def cuts(processors: Sequence[Any]) -> bool:
    """Whether a replay needs the support. Made again from other logits, a cut could keep other tokens."""
    return any(NUMBERS.get(type(each), "temperature") != "temperature" for each in processors)


def unknown_inputs(inputs: dict[str, Any], mask: Tensor) -> list[str]:
    """Images are not among them, nor the token types that mark them: `token_scores` asks for those that it lacks."""
    has_media = any(value is not None for name, value in inputs.items() if name.startswith(("pixel_", "mm_encoder")))
    names = [name for name in ("inputs_embeds", "token_type_ids") if inputs.get(name) is not None and not has_media]
    positions: Any = inputs.get("position_ids")
    has_positions = positions is not None and positions.shape == mask.shape
    if has_positions and ((positions + 1 != mask.cumsum(1)) & (mask != 0)).any():
        names.append("position_ids")
    return names


@dataclass
class Record:
    """What a call of `generate` did."""

    sequences: Tensor
    prompt_mask: Tensor
    lengths: Tensor
    support: tuple[Tensor, Tensor] | None
    """With a row for each step of each sequence."""
    processors: Sequence[Any]
    vocab_size: int
    is_greedy: bool
    unknown: list[str]
    """The model's further inputs that a replay would leave out unnoticed."""

    def replay(self, chosen: Sequence[int] | None) -> tuple[Tensor, RaggedBatch, dict[str, Any]]:
        unfused, fused = ([], []) if self.is_greedy else split(self.processors)
        if unfused:
            raise ValueError(f"cannot replay these draws: log-prob has no option for {type(unfused[-1]).__name__}")
        if self.unknown:
            raise ValueError(f"cannot replay these draws: the model was also given {', '.join(self.unknown)}")
        if cuts(fused) and self.support is None:
            raise ValueError("cannot replay these draws: pass outputs='logprobs' to keep the tokens that each cut left")
        count, width = self.prompt_mask.shape
        every = RaggedBatch.from_lengths([1] * count, device=self.sequences.device)
        rows = every.select(range(count) if chosen is None else chosen)[0]
        ids, steps = self.sequences[rows], self.sequences.shape[1] - width
        drawn = torch.arange(steps, device=ids.device) < self.lengths[rows, None]

        def after(prompts: Tensor) -> tuple[Tensor, RaggedBatch]:
            kept = torch.cat([prompts, drawn], 1)
            return ids[kept], RaggedBatch.from_lengths(kept.sum(1), prompts.sum(1))

        options: dict[str, Any] = {}
        for each in fused:
            if NUMBERS.get(type(each)) == "temperature":
                options["temperature"] = each.temperature
            elif isinstance(each, RepetitionPenaltyLogitsProcessor):
                seen = penalized(each, self.sequences)[rows, :width]
                if not seen[:, -1].all():
                    raise ValueError("cannot replay these draws: their repetition penalty ignores a whole prompt")
                options |= {"repetition_penalty": each.penalty, "history": Penalized(*after(seen))}
        places, columns = drawn.nonzero().unbind(1)
        if self.is_greedy:
            options["support"] = ids[:, width:][drawn], torch.arange(len(places) + 1, device=ids.device)
        elif self.support is not None:
            options["support"] = _rows_of(*self.support, rows[places] * steps + columns)
        elif bans := [each for each in fused if isinstance(each, BANS)]:
            masks = (as_options(bans, self.sequences[:, : width + step], self.vocab_size) for step in range(steps))
            banned = [each["mask"].nonzero()[:, 0] for each in masks]
            offsets = RaggedBatch.from_lengths(list(map(len, banned)), device=ids.device).cu_seqlens
            tokens, offsets = _rows_of(torch.cat(banned), offsets, columns)
            options["logit_bias"] = tokens, torch.full(tokens.shape, -inf, device=ids.device), offsets
        return *after(self.prompt_mask[rows] != 0), options


def _rows_of(ids: Tensor, offsets: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    index, part = RaggedBatch(offsets).select(rows)
    return ids[index], part.cu_seqlens
