"""A causal LM, and the fastest way to run it that is checked to be right."""

from typing import Any

import torch

from ragged_ops.models.packing.attention import Unpackable
from ragged_ops.models.packing.check import (
    check_cache,
    check_leaks,
    check_pack,
    may_skip_last_mlp,
    random_ids,
    reads_ahead,
)
from ragged_ops.models.packing.lengths import context_length, steady_length
from ragged_ops.models.packing.packs import Pack, Scored, make_tree
from ragged_ops.models.packing.passes import Passes
from ragged_ops.models.profile import Profile, checking, profile_of
from ragged_ops.models.sharding import is_sharded, largest_of_ranks, replays_layers

FILLER = Scored([1, 1], [1])
"""Run by a rank that has nothing to run, since the others need its shards and its gradients."""
PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


class Runner:
    """On a sharded model, every rank must make the same calls."""

    def __init__(self, model: Any, profile: Profile | None = None) -> None:
        self.model, self.profile = model, profile or profile_of(model)
        self.refresh()

    def refresh(self) -> None:
        """Examine the model if it is in a state that is new, as after it got an adapter or a hook."""
        config = self.model.config.get_text_config()
        self.context_length, self.steady_length = context_length(config), steady_length(config)
        self.findings = self.profile.findings(self.model)
        if any(largest_of_ranks(self.model, not self.findings.vocab_size)):
            with checking(self.model):
                self._examine(self.passes())

    def passes(self) -> Passes:
        return Passes(self.model, self.profile, unscored=0 if self.findings.may_skip_last_mlp else None)

    @property
    def obstacle(self) -> str | None:
        """Why no sequences may share a pack."""
        cause = self.findings.obstacles.get("packed")
        return cause and f"cannot pack sequences for this model: {cause}"

    @property
    def packed_length(self) -> float:
        """The longest sequence that may share a pack."""
        return 0 if self.obstacle else self.steady_length

    def outgrows(self, pack: Pack, way: str = "packed") -> dict[tuple[str, str], int]:
        """The sizes in which a pack passes all that were checked."""
        sizes = {(way, "length"): max(map(len, pack.paths)), (way, "rows"): len(pack.ids)}
        return {key: size for key, size in sizes.items() if size > self.findings.checked.get(key, 0)}

    def check(self, pack: Pack | None, way: str = "packed") -> bool:
        """Whether this way may run the coming pack: it must give the longest and the last sequence their own logits."""
        obstacles = self.findings.obstacles
        grown = self.outgrows(pack, way) if pack and way not in obstacles else {}
        if any(largest_of_ranks(self.model, bool(grown))):
            pack, passes, fault = pack or make_tree({0: FILLER}), self.passes(), None
            try:
                with checking(self.model):
                    if way == "cached":
                        check_cache(passes)
                    check_pack(passes, getattr(passes, way), pack, (pack.longest, -1))
            except Unpackable as error:
                fault = str(error)
            if any(largest_of_ranks(self.model, fault is not None)):
                obstacles[way] = fault or "on another rank, a sequence differs from its run alone"
            self.findings.checked |= grown
        return way not in obstacles

    def probe(self, way: str) -> bool:
        """`check` on two short sequences with one prompt, for work that cannot itself be checked."""
        prompt, *endings = random_ids(self.model, 3)
        sequences = (Scored(prompt + ids[cut:], range(1, 2 * len(ids) - cut)) for cut, ids in enumerate(endings))
        return self.check(make_tree(dict(enumerate(sequences))), way)

    @property
    def may_cache(self) -> bool:
        """A checkpoint would replay a layer on a cache that has moved on, and ranks would differ in their passes."""
        return not (replays_layers(self.model) or is_sharded(self.model))

    def unknown_token(self, sequence: Scored, has_media: bool = False) -> str | None:
        """A complaint about an id that the model cannot read, or cannot predict."""
        embedded = getattr(self.model.get_input_embeddings(), "num_embeddings", self.findings.vocab_size)
        for ids, size in ((sequence.ids, embedded), (sequence.targets, min(embedded, self.findings.vocab_size))):
            if ids and not 0 <= min(ids) <= max(ids) < size:
                outside = next(token for token in ids if not 0 <= token < size)
                return f"token id {outside} is outside the model's vocabulary of {size}"
        for name in () if has_media else PLACEHOLDERS:
            if (token := getattr(self.model.config, name, None)) in sequence.ids:
                return f"token id {token} is the model's {name}, but no pixel_values or the like were given"
        return None

    def make_ready_for(self, length: int) -> None:
        """Before a sequence of this length runs alone. Dynamic rotary stays stretched until a short one comes."""
        if length > self.steady_length:
            if self.packed_length:
                self.profile.say(
                    f"this model's rotary changes past {self.steady_length} tokens. "
                    "Running longer sequences one at a time, which is slower."
                )
            with checking(self.model):
                self.passes().alone(FILLER)

    def _examine(self, passes: Passes) -> None:
        """Raises ValueError for a model that is not causal."""
        # glibc gives freed memory back to the system beyond twice the largest block, under 32 MiB, that it has mapped.
        # Mapping one such block saves each layer from faulting its activations in afresh.
        torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
        vocab_size, adapters = passes.alone(FILLER).vocab_size, _adapters(self.model)
        try:
            # These two depend on the whole row, in ways that a check's own tokens may not show.
            if any(getattr(each, "alora_invocation_tokens", None) for each in adapters):
                raise Unpackable("its activated LoRA looks for its invocation in the whole row")
            if self.model.training and getattr(self.model.get_input_embeddings(), "neftune_noise_alpha", None):
                raise Unpackable("NEFTune scales its noise by the length of the row")
            check_leaks(passes)
            self.findings.may_skip_last_mlp = may_skip_last_mlp(passes)
        except Unpackable as error:
            self.findings.obstacles["packed"] = str(error)
            if reads_ahead(passes):
                if not any(each.peft_type == "LILY" for each in adapters):
                    cause = "it sees the tokens that it should predict, so it cannot score"
                    raise ValueError(f"this model is not causal: {cause}") from None
                cause = "its Lily adapter reads the whole sequence, so a score depends on later tokens"
                self.findings.obstacles |= dict.fromkeys(("packed", "cached", "padded"), cause)
        self.findings.vocab_size = self.model.config.get_text_config().vocab_size if passes.gives_hidden else vocab_size


def _adapters(model: Any) -> list[Any]:
    """The configs of peft's active adapters."""
    configs = getattr(model, "peft_config", None) or {}
    active = getattr(model, "active_adapters", None)
    return [configs[name] for name in (active if isinstance(active, list) else configs) if name in configs]
