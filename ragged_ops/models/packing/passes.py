"""The ways to run a model on some sequences: packed, after a cached prompt, padded, or one alone."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ragged_ops.models.deferred import recipe_of
from ragged_ops.models.output_layer import OutputLayer, logits_in
from ragged_ops.models.packing.attention import packed_attention
from ragged_ops.models.packing.packs import Pack, Scored
from ragged_ops.models.patch import Installation
from ragged_ops.models.profile import Profile
from ragged_ops.models.recipe import Recipe, joined
from ragged_ops.models.sharding import replays_layers, transformer_in

CACHES = ("cache", "past_key_values", "cache_params")
"""What models and releases call their cache."""
ROUTED = "output_router_logits"

Places = Iterable[tuple[int, int]]
"""Tokens of a pass, by row and column."""


class Passes:
    """The passes of one piece of work. Each gives the logits of its scored tokens, sequence by sequence."""

    def __init__(self, model: Any, profile: Profile, unscored: float | None = None) -> None:
        self.model, self.profile, self._head = model, profile, model.get_output_embeddings()
        self.unscored = unscored
        """What the last MLP gives the rows of a pack that are not scored. If None, it runs on them too."""
        self.call: Callable[..., Any] = model
        """What runs the model, such as the DDP that wraps it."""
        self.gives_hidden = self._head is None and not model.can_generate()
        """Whether the head's input stands in for the logits, as it must for a critic."""
        self.routers: list[list[Tensor]] | None = None
        """If a list, it gets each pass's router logits, with a row for each token of each sequence."""
        self.outputs: Any = None
        """The model's own, from the last pass."""
        self._layer = OutputLayer(self._head, profile.say)

    def alone(self, sequence: Scored, **inputs: Any) -> Recipe:
        """The model's own forward, on one whole sequence."""
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            inputs["logits_to_keep"] = len(sequence.inputs) - sequence.scored[0] + 1
        if sequence.offset:
            inputs["position_ids"] = self._tensor([range(sequence.offset, sequence.end)])
        return self._after(0, [sequence], inputs)

    def in_a_row(self, pack: Pack, **inputs: Any) -> Recipe:
        """The model's own attention must keep the sequences apart."""
        inputs["position_ids"] = self._tensor([pack.positions])
        read = ((0, row) for path in pack.paths for row in path)
        return self._run([pack.ids], ((0, row) for row in pack.scored_rows), read, inputs)

    def packed(self, pack: Pack, **inputs: Any) -> Recipe:
        with packed_attention(self.model, pack, self.profile), self._last_mlp_on(sorted(set(pack.scored_rows))):
            return self.in_a_row(pack, **inputs)

    def _last_mlp_on(self, rows: list[int]) -> Installation:
        """Where no attention follows the last layer's MLP, it runs only on the rows that are scored."""
        layers = getattr(self.model.get_decoder(), "layers", None) or [None]
        mlp: Any = getattr(layers[-1], "mlp", None)
        # A router's loss reads every row.
        routes = hasattr(mlp, "experts") or hasattr(self.model.config.get_text_config(), ROUTED)
        if self.unscored is None or mlp is None or routes or (torch.is_grad_enabled() and replays_layers(self.model)):
            return Installation()
        own, index = mlp.forward, self._tensor([rows])[0]

        def forward(x: Tensor, *others: Any, **options: Any) -> Any:
            if others or options or x.ndim != 3:
                return own(x, *others, **options)
            some = own(x[:, index.to(x.device)])
            every = some.new_full((*x.shape[:2], some.shape[2]), self.unscored)
            return every.index_copy(1, index.to(some.device), some)

        return Installation((mlp, {"forward": forward}))

    def padded(self, pack: Pack, **inputs: Any) -> Recipe:
        return self._after(0, pack.sequences, inputs)

    def cached(self, pack: Pack, **inputs: Any) -> Recipe:
        """What all the sequences share runs once, and the model's own cache carries it into a padded pass."""
        sequences = pack.sequences
        # A single token would take the model's decoding kernels, which may have no gradient.
        start = min(*pack.shared[1:], max(len(each.inputs) for each in sequences) - 2)
        scored = [(0, position - 1) for each in sequences for position in each.scored if position <= start]
        read = ((0, column) for _ in sequences for column in range(start))
        call, self.call = self.call, self.model  # DDP expects one forward a backward
        prompt = self._run([sequences[0].ids[:start]], scored, read, inputs | {"use_cache": True})
        self.call, name = call, next(name for name in CACHES if name in self.outputs)
        cache = self.outputs[name]
        cache.reorder_cache(self._tensor([[0] * len(sequences)])[0])
        cache.update_recurrent_state = lambda states, *_, **__: states  # it would overwrite what backward needs
        rest = self._after(start, sequences, inputs | {"use_cache": True, name: cache})
        is_late = torch.tensor([position > start for each in sequences for position in each.scored], device="cpu")
        order = is_late.byte().argsort(stable=True).argsort()
        return joined([prompt, rest]).rows(lambda rows: rows[order])

    def _after(self, start: int, sequences: Sequence[Scored], inputs: dict[str, Any]) -> Recipe:
        """A row for each sequence, from its token `start` on. In a causal model padding on the right needs no mask."""
        rows = [each.inputs[start:] for each in sequences]
        width = max(map(len, rows))
        filler = int(getattr(self.model.config, "pad_token_id", None) == 0)  # some models warn of their own
        scored = ((row, at - 1 - start) for row, each in enumerate(sequences) for at in each.scored if at > start)
        read = ((row, column) for row, ids in enumerate(rows) for column in range(len(ids)))
        return self._run([ids + [filler] * (width - len(ids)) for ids in rows], scored, read, inputs)

    def _tensor(self, rows: Iterable[Iterable[int]]) -> Tensor:
        return torch.tensor([list(row) for row in rows], dtype=torch.int64, device=self.model.device)

    def _run(self, ids: list[list[int]], scored: Places, read: Places, inputs: dict[str, Any]) -> Recipe:
        def picking(places: Places) -> Callable[[Tensor], Tensor]:
            rows, columns = torch.tensor(list(places), dtype=torch.int64, device="cpu").view(-1, 2).unbind(1)
            # Counted from the end, since a model may keep only the last rows, or put virtual tokens first.
            return lambda values: values.reshape(len(ids), -1, values.shape[-1])[rows, columns - len(ids[0])]

        hidden: list[Tensor] = []
        with ExitStack() as stack:
            if self.routers is not None:
                stack.enter_context(self._decoder.register_forward_hook(partial(self._route, picking(read))))
            if self.gives_hidden and self._head is None:
                stack.enter_context(self._decoder.register_forward_hook(lambda *call: hidden.append(call[2][0])))
            else:
                stack.enter_context(self._layer.deferring())
                if self.gives_hidden:
                    stack.enter_context(self._head.register_forward_pre_hook(lambda _, args: hidden.append(args[0])))
            self.outputs = self.call(input_ids=self._tensor(ids), **{"use_cache": False} | inputs)
        recipe: Recipe = Recipe(hidden[-1]) if self.gives_hidden else recipe_of(logits_in(self.outputs))
        return recipe.rows(picking(scored))

    @property
    def _decoder(self) -> Any:
        return transformer_in(self.model).base_model

    def _route(self, pick: Callable[[Tensor], Tensor], _: object, __: object, outputs: Any) -> None:
        """The model's own code then takes its loss over all the tokens so far, with no padding and nothing shared."""
        if self.routers is not None and getattr(outputs, "router_logits", None):
            self.routers.append([pick(layer) for layer in outputs.router_logits])
            outputs.router_logits = tuple(map(torch.cat, zip(*self.routers, strict=True)))
