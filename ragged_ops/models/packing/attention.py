"""Our attention op in place of a Transformers model's own: along the paths of a pack, or under the model's own mask."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from ragged_ops.batch import RaggedBatch
from ragged_ops.configs import AttentionConfig
from ragged_ops.functional._cache import cached_module
from ragged_ops.key_index import KeyIndex
from ragged_ops.models.output_layer import as_matmul_input
from ragged_ops.models.packing.masks import as_rows, index_for
from ragged_ops.models.packing.packs import Pack
from ragged_ops.models.patch import Installation
from ragged_ops.models.profile import Profile, config_of
from ragged_ops.modules.attention import AttentionKernel

IMPLEMENTATION = "ragged_ops"
UNDERSTOOD = {"position_ids", "cache_position", "s_aux", "labels", "shift_labels", "num_items_in_batch", "seq_idx"}
UNDERSTOOD |= {"cu_seq_lens_q", "cu_seq_lens_k", "logits_indices", "logits_processor_args"}
"""The tensors that may reach attention beside its mask. `s_aux` holds sinks, and the others say nothing more."""
MAX_KEYS = 16_384
"""Without an index, each sequence gets a copy of the keys that it shares, so they are gathered this many at a time."""
MAX_KEPT = 4
"""Backward keeps those copies if they are at most this many times the queries' size. Otherwise it attends again."""


class Unpackable(Exception):
    """A model does not give in a pack what it gives each sequence alone. The message says why."""


@dataclass(frozen=True)
class _Span:
    """Consecutive sequences of a pack: the rows that their own rows attend to."""

    keys: Tensor | slice
    batch: RaggedBatch
    kv_batch: RaggedBatch


def _spans(pack: Pack, device: torch.device, max_keys: float) -> Iterator[_Span]:
    start, lengths, kv_lengths = 0, [], []
    keys: list[int] = []
    for index, (path, shared) in enumerate(zip(pack.paths, pack.shared, strict=True)):
        if len(path) > shared:
            lengths.append(len(path) - shared)
            kv_lengths.append(len(path))
            keys += path
        if keys and (len(keys) >= max_keys or index == len(pack.paths) - 1):
            queries = slice(start, start + sum(lengths))
            yield _Span(
                queries if lengths == kv_lengths else torch.tensor(keys, device=device),
                RaggedBatch.from_lengths(lengths, device=device),
                RaggedBatch.from_lengths(kv_lengths, device=device),
            )
            start, lengths, kv_lengths, keys = queries.stop, [], [], []


@contextmanager
def packed_attention(model: Any, pack: Pack, profile: Profile) -> Iterator[None]:
    """Inside, the model attends along the pack's paths. Afterwards it is as it was."""
    config, tree = model.config.get_text_config(), _Tree(profile, pack, model)
    token = _CURRENT.set(tree)
    try:
        with our_attention(config, tree.settings):
            yield
    finally:
        _CURRENT.reset(token)
    if tree.fault or not tree.layers:
        raise Unpackable(tree.fault or "it has no attention that can be replaced")
    if torch.is_grad_enabled():
        for layer in tree.layers:
            _serve_replays(layer, config, tree)


class _Tree:
    """One pass over a pack. It is no dataclass, since FSDP would copy that on its way into each layer."""

    def __init__(self, profile: Profile, pack: Pack, model: Any) -> None:
        self.profile, self.pack, self.device = profile, pack, model.device
        self.settings = (profile.config or config_of(model)).settings("attention")
        self._indices: dict[object, KeyIndex] = {}
        self.layers: set[nn.Module] = set()
        self.fault: str | None = None
        """Raised only after the pass, since a sharded model does not recover from half of one."""

    @cached_property
    def spans(self) -> list[_Span]:
        return list(_spans(self.pack, self.device, MAX_KEYS))

    def index(self, window: int | None, chunk_size: int | None) -> KeyIndex:
        if (window, chunk_size) not in self._indices:
            (span,) = _spans(self.pack, self.device, math.inf)
            rows = span.keys if isinstance(span.keys, Tensor) else None
            index = KeyIndex.of(span.batch, span.kv_batch, rows, sliding_window=window, chunk_size=chunk_size)
            self._indices[window, chunk_size] = index
        return self._indices[window, chunk_size]

    def attend(
        self, mask: "_Mask", q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, fields: dict[str, Any]
    ) -> Any:
        module = _module(self.settings | fields)
        self.profile.attention_configs.add(module.config)
        if isinstance(module, AttentionKernel) or sinks is not None or mask.chunk_size:
            return module(q, k, v, self.index(mask.window, mask.chunk_size), sinks=sinks)
        module = _module(self.settings | fields | {"sliding_window": mask.window})
        parts = []
        for span, queries in zip(self.spans, q.split([span.batch.num_tokens for span in self.spans]), strict=True):
            run = partial(_attend_span, module, span)
            copies = len(span.keys) * k.shape[1] * (k.shape[2] + v.shape[2]) if isinstance(span.keys, Tensor) else 0
            again = copies > MAX_KEPT * queries.numel() and torch.is_grad_enabled()
            parts.append(checkpoint(run, queries, k, v, use_reentrant=False) if again else run(queries, k, v))
        return torch.cat(parts) if len(parts) > 1 else torch.as_tensor(parts[0])


class _Mask:
    """Stands in for the `[tokens, tokens]` mask that a model asks for, and so reaches each layer, also in a replay."""

    def __init__(self, tree: _Tree, window: int | None, chunk_size: int | None) -> None:
        self.tree, self.window, self.chunk_size = tree, window, chunk_size


def _attend_span(module: Any, span: _Span, q: Tensor, k: Tensor, v: Tensor) -> Any:
    return module(q, _take(k, span.keys), _take(v, span.keys), span.batch, kv_batch=span.kv_batch)


def _take(tensor: Tensor, rows: Tensor | slice) -> Tensor:
    return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows.to(tensor.device))


def _module(fields: dict[str, Any]) -> Any:
    if fields["dropout"] and fields.get("batch_invariant"):  # a pass with noise has no bits to keep
        fields = fields | {"batch_invariant": False}
    return cached_module(AttentionConfig, **fields)


def our_attention(config: Any, settings: dict[str, Any]) -> Installation:
    """For one pass. `settings` select the op outside a pack."""
    index_of = lru_cache(maxsize=8)(index_for)  # its layers share a mask, which the caller may refill for the next pass
    return Installation(
        (AttentionInterface._global_mapping, {IMPLEMENTATION: partial(_attention, settings, index_of)}),
        (AttentionMaskInterface._global_mapping, {IMPLEMENTATION: partial(_mask)}),
        (vars(config), {"_attn_implementation_internal": IMPLEMENTATION}),  # the setter would reach sub-configs too
    )


def _serve_replays(layer: nn.Module, config: Any, tree: _Tree) -> None:
    """Gradient checkpointing runs a layer again in backward, when the config names the model's own attention again.

    These hooks name ours for such a call. They go when the tree does, which only a checkpoint's saved mask keeps alive.
    """
    ours, replay = weakref.ref(tree), ExitStack()

    def enter(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if any(isinstance(each, _Mask) and each.tree is ours() for each in (*args, *kwargs.values())):
            replay.enter_context(our_attention(config, {}))

    entering = layer.register_forward_pre_hook(enter, with_kwargs=True)
    leaving = layer.register_forward_hook(lambda *_: replay.close(), always_call=True)
    for hook in (entering, leaving):
        weakref.finalize(tree, hook.remove)


# Not a keyword argument of the forward, because some models do not pass those on.
_CURRENT: ContextVar[_Tree] = ContextVar("tree")


def is_packing() -> bool:
    return _CURRENT.get(None) is not None


def _mask(**request: Any) -> Any:
    if (tree := _CURRENT.get(None)) is None:
        return sdpa_mask(**request)
    if request.get("use_vmap"):  # Transformers sets it when a model adds a pattern of its own
        tree.fault = "its attention mask is neither causal, a sliding window nor chunks"
    size = request.get("local_size")
    is_chunked = size is not None and size == getattr(request["config"], "attention_chunk_size", None)
    return _Mask(tree, None, size) if is_chunked else _Mask(tree, size, None)


def _attention(
    settings: dict[str, Any],
    index_of: Callable[..., KeyIndex],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Transformers' attention interface: `[batch, heads, tokens, dim]` in, `[batch, tokens, heads, dim]` out."""
    with torch._C.DisableTorchFunction():  # no mode has anything to catch in here
        query, key, value = map(as_matmul_input, (query, key, value))
        (sequences, _, tokens, width), mask, sinks = query.shape, attention_mask, options.get("s_aux")
        q, (k, v, step) = query.transpose(1, 2).flatten(0, 1), as_rows(key, value)
        fields = {"head_dim": width, "dtype": q.dtype, "device": q.device, "scale": options.get("scaling")}
        fields |= {"softcap": options.get("softcap"), "dropout": options.get("dropout") or 0.0}
        extra = sorted(name for name, each in options.items() if isinstance(each, Tensor) and name not in UNDERSTOOD)
        fault = f"its attention also takes {', '.join(extra)}" if extra else None
        if (tree := mask.tree if isinstance(mask, _Mask) else _CURRENT.get(None)) is None:
            if fault or (mask is None and len(options.get("cu_seq_lens_q", ())) > 2):
                fault = fault or "it has cu_seq_lens_q and no mask"
                raise ValueError(f"our attention cannot serve this model: {fault}")
            causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
            index = index_of(mask, causal, sequences, tokens, key.shape[2], step, q.device)
            result = _module(settings | fields).forward(q, k, v, index, None, sinks)
            return result.unflatten(0, (sequences, tokens)), None
        tree.layers.add(module)
        if not isinstance(mask, _Mask):
            fault = "it makes its own attention mask"
        elif len(k) != len(q):
            fault = "its attention has more keys than there are tokens"
        tree.fault = tree.fault or fault
        result = q.new_zeros(*q.shape[:2], v.shape[2]) if tree.fault else tree.attend(mask, q, k, v, sinks, fields)
        return result[None].contiguous(), None
