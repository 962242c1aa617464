"""Our sampler in Transformers' continuous batching. Its scheduler, cache and forward pass stay its own."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from functools import partial, update_wrapper
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ragged_ops import functional as F
from ragged_ops.configs import SampleConfig
from ragged_ops.errors import describe_error
from ragged_ops.integrations._hosts import TRANSFORMERS
from ragged_ops.models.backbone.installation import MARK
from ragged_ops.models.deferred import recipe_of
from ragged_ops.models.output_layer import OutputLayer, logits_in
from ragged_ops.models.patch import by_name
from ragged_ops.models.profile import config_of, profile_of
from ragged_ops.modules.edits import PENALTIES
from ragged_ops.vocab.edits import TokenCounts, pack_bitmask

NUMBERS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, **PENALTIES}
"""What a request may set beside its seed, each with the value that switches it off."""
COPY_STEP = 0x9E3779B97F4A7C15
"""Between the seeds of a request's copies. It is large, so that they do not meet those of other requests."""
EAGER = {"use_cuda_graph": False, "use_async_batching": False, "default_compile_level": 0}
EAGER_ONLY = (*EAGER, "varlen_compile_config", "decode_compile_config")
"""Each step reads its requests on the host, which a captured or a pipelined step could not."""

_BATCH_OPTIONS: ContextVar[dict[str, Any] | None] = ContextVar("options", default=None)
"""Those of the running `generate_batch`, which passes no keywords on to its requests."""


def batching_changes(model: Any) -> dict[str, Any]:
    ours: dict[str, Any] = {"init_continuous_batching": partial(_create, model), "generate_batch": _generate_batch}
    return {name: update_wrapper(partial(ours[name], own), own) for name in ours if (own := getattr(model, name, None))}


def _generate_batch(own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = by_name(own, args, kwargs)
    options = {name: kwargs.pop(name) for name in ("seed", *NUMBERS) if name in kwargs}
    known = {*inspect.signature(own).parameters, "max_new_tokens"}
    strays = {} if "cache_implementation" in kwargs else {name: kwargs[name] for name in kwargs.keys() - known}
    for each in _by_request(options | strays, len(kwargs.get("inputs", ()))):
        _checked(each)  # now, since Transformers would only log the error
    token = _BATCH_OPTIONS.set(options)
    try:
        return own(*args, **kwargs)
    finally:
        _BATCH_OPTIONS.reset(token)


def _create(model: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with TRANSFORMERS.seams():
        from transformers import ContinuousBatchingConfig

        if (kept := getattr(model, "_cached_continuous_batching_manager", None)) is not None:
            if "add_request" not in vars(kept):
                raise RuntimeError("a manager from before install is kept: destroy_cached_continuous_batching_manager")
            return own(*args, **kwargs)
        _, kwargs = by_name(own, args, kwargs)
        asked = kwargs.get("generation_config") or model.generation_config
        settings = kwargs.get("continuous_batching_config") or getattr(asked, "continuous_batching_config", None)
        settings, rest = settings or ContinuousBatchingConfig(), copy(asked)
        vars(rest).update(dict.fromkeys(NUMBERS))
        unserved = [type(each).__name__ for each in model._get_logits_processor(rest)]
        if unserved := unserved + [name for name in EAGER_ONLY if getattr(settings, name)]:
            reason = f"our sampler does not serve {unserved[0]} in continuous batching"
            if _BATCH_OPTIONS.get() or config_of(model).batch_invariant:
                raise ValueError(f"{reason}, and Transformers' own has neither options by request nor fixed bits")
            profile_of(model).say(f"{reason}, so Transformers' own runs.")
            return own(**kwargs)
        if MARK in vars(model):  # our attention needs a mask
            settings = replace(settings, auto_switch_to_flash=False)
        manager = own(**kwargs | {"generation_config": rest, "continuous_batching_config": replace(settings, **EAGER)})
        _Sampler(manager, asked)
    return manager


def _by_request(options: dict[str, Any], count: int) -> list[dict[str, Any]]:
    """From one value for all requests, or a list."""
    if isinstance(seed := options.get("seed"), Integral):
        options = options | {"seed": [(int(seed) + place) % 2**64 for place in range(count)]}
    lists = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in options.items()}
    lists = {name: value if isinstance(value, list | tuple) else [value] * count for name, value in lists.items()}
    for name in (name for name, values in lists.items() if len(values) != count):
        raise ValueError(f"{name} has {len(lists[name])} values for {count} requests")
    return [{name: values[place] for name, values in lists.items()} for place in range(count)]


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """A bad number must fail its own request, and not the batch in which it would first be used."""
    options = {name: value for name, value in options.items() if value is not None}
    for name in options.keys() - {"seed", *NUMBERS}:
        raise ValueError(f"unknown option {name!r}; valid options: seed, {', '.join(NUMBERS)}")
    seed = options.pop("seed", None)
    if seed is not None and (type(seed) is bool or not isinstance(seed, Integral) or not -(2**63) <= int(seed) < 2**64):
        raise ValueError(f"seed must be a whole number that fits in 64 bits; got {seed!r}")
    try:
        config = SampleConfig(vocab_size=1, **options)
    except ValueError as error:
        raise ValueError(describe_error(error)) from None
    return {name: getattr(config, name) for name in options} | ({} if seed is None else {"seed": int(seed)})


class _Sampler:
    """Takes over a manager's requests, and the last part of each of its steps."""

    def __init__(self, manager: Any, asked: Any) -> None:
        self._add, self._get_processor = manager.add_request, manager._get_batch_processor
        self._add_several, self._copies = manager.add_requests, manager.num_return_sequences
        given = {name: getattr(asked, name, None) for name in (NUMBERS if asked.do_sample else PENALTIES)}
        self._defaults = NUMBERS | _checked(given) | ({} if asked.do_sample else {"temperature": 0.0})
        seed = manager.continuous_batching_config.seed
        self._seeds = None if seed is None else torch.Generator().manual_seed(seed)
        self._histories = _Histories()
        # Transformers would fork a request after its first token, which all the copies would then share.
        manager.num_return_sequences, manager.logit_processor.check_kwargs = 1, lambda options: None
        manager.add_request, manager.add_requests = self.add_request, self.add_requests
        manager._get_batch_processor = self._batch_processor

    def add_request(self, *args: Any, **kwargs: Any) -> Any:
        _, kwargs = by_name(self._add, args, kwargs)
        own = {name: kwargs.pop(name) for name in by_name(self._add, (None,) * 6, {})[1] if name in kwargs}
        options = self._defaults | _checked(kwargs)
        seed = options.pop("seed") if "seed" in options else int(torch.randint(2**62, (), generator=self._seeds))
        name = self._add(**own, **options, seed=seed % 2**64)
        for place in range(1, self._copies if name else 1):
            child = own | {"request_id": f"{name}__child#{place - 1}"}
            self._add(**child, **options, seed=(seed + COPY_STEP * place) % 2**64)
        return name

    def add_requests(self, inputs: list[list[int]], *args: Any, **kwargs: Any) -> list[str]:
        options = {name: kwargs.pop(name) for name in ("seed", *NUMBERS) if name in kwargs}
        each = _by_request((_BATCH_OPTIONS.get() or {}) | options, len(inputs))
        return [self._add_several([ids], *args, **kwargs, **own)[0] for ids, own in zip(inputs, each, strict=True)]

    def _batch_processor(self) -> Any:
        processor = self._get_processor()
        with TRANSFORMERS.seams():
            runner = processor.model_runner
            if runner.pad_inputs or not callable(runner._forward_process_and_sample):
                TRANSFORMERS.refuse("its continuous batching pads its steps")
        runner._forward_process_and_sample = partial(self._step, runner, processor.scheduler)
        return processor

    def _step(self, runner: Any, scheduler: Any, model: Any, inputs: Any, _: Tensor, __: Tensor, out: Tensor) -> None:
        with OutputLayer(model.get_output_embeddings(), profile_of(model).say).deferring():
            logits = recipe_of(logits_in(model(**inputs)))
        if not (states := [each.state for each in runner.inputs_and_outputs.requests_in_batch if each.has_new_token]):
            return
        rows = inputs["logits_indices"][: len(states)]
        logits = logits.rows(lambda x: x[0, : len(states)] if "logits_to_keep" in inputs else x[0, rows])
        options = {name: [each.logit_processor_kwargs[name] for each in states] for name in ("seed", *NUMBERS)}
        call: dict[str, Any] = {name: each for name, each in options.items() if set(each) != {NUMBERS.get(name)}}
        if penalised := call.keys() & PENALTIES.keys():
            call["history"] = self._histories.of(states, scheduler.active_requests, logits.vocab_size, rows.device)
        if reports := runner.return_logprobs and 0 in options["temperature"]:  # Transformers scores a greedy token too
            call |= {"outputs": "reported_logprobs", "report": "drawn"}
        call |= {"position": inputs["position_ids"][0, rows], **config_of(model).settings("sample")}
        drawn = logits.apply(F.linear_sample, F.sample, **call)
        if (drawn.token_ids < 0).any():
            raise ValueError("no token can be drawn from logits that are NaN or banned")
        if penalised:
            self._histories.add(call["history"].slots, drawn.token_ids)
        out[0, : len(states)] = drawn.token_ids
        if runner.return_logprobs:
            greedy = torch.tensor(options["temperature"], device=rows.device) == 0
            logprobs = drawn.reported_logprobs.where(greedy, drawn.logprobs) if reports else drawn.logprobs
            out[1, : len(states)] = logprobs.float().view(torch.int32)


class _Histories:
    """The counts of the requests that have penalties. Slot 0 serves the others, which never read it."""

    def __init__(self) -> None:
        self._slots: dict[str, tuple[Any, int]] = {}
        """Each request's state, and its slot."""
        self._generated = self._prompt = torch.empty(0, 0, dtype=torch.int32)

    def of(self, states: list[Any], active: dict[str, Any], vocab_size: int, device: torch.device) -> TokenCounts:
        self._slots = {name: pair for name, pair in self._slots.items() if active.get(name) is pair[0]}
        for state in states:
            has_penalty = any(state.logit_processor_kwargs[name] != off for name, off in PENALTIES.items())
            if has_penalty and state.request_id not in self._slots:
                slot = min(set(range(1, len(self._slots) + 2)) - {slot for _, slot in self._slots.values()})
                self._slots[state.request_id] = state, slot
                self._count(state.to_generation_output(), slot, vocab_size, device)
        slots = [self._slots.get(state.request_id, (None, 0))[1] for state in states]
        return TokenCounts(self._generated, self._prompt, torch.tensor(slots, device=device))

    def add(self, slots: Tensor, tokens: Tensor) -> None:
        self._generated[slots, tokens] += 1

    def _count(self, request: Any, slot: int, vocab_size: int, device: torch.device) -> None:
        def counts(ids: list[int]) -> Tensor:
            return torch.tensor(ids, dtype=torch.int64, device=device).bincount(minlength=vocab_size)[:vocab_size]

        words = -(-vocab_size // 32)
        if slot >= len(self._generated):
            self._generated, self._prompt = (
                torch.nn.functional.pad(table.to(device), (0, width - table.shape[1], 0, 2 * slot - len(table)))
                for table, width in ((self._generated, vocab_size), (self._prompt, words))
            )
        self._generated[slot] = counts(request.generated_tokens)
        self._prompt[slot] = pack_bitmask(counts(request.prompt_ids)[None] > 0, 0, words)[0]
