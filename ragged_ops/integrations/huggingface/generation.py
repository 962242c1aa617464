"""`model.generate` with our sampler.

Transformers' own loop runs, with its caches, streamers and ranks. It is told to be greedy, and its only logits
processor is ours, which draws the tokens and returns scores that are highest at them.
"""

import inspect
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass
from functools import update_wrapper
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, StoppingCriteriaList
from transformers.generation.configuration_utils import GenerationMode
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from ragged_ops import functional as F
from ragged_ops.batch import RaggedBatch
from ragged_ops.checks import require_of_rows
from ragged_ops.integrations.huggingface._processors import as_options, split
from ragged_ops.integrations.huggingface._replay import Record, cuts, unknown_inputs
from ragged_ops.models.deferred import recipe_of
from ragged_ops.models.output_layer import OutputLayer
from ragged_ops.models.prefill import shared_prefill
from ragged_ops.models.profile import config_of, profile_of

Output = Literal["logprobs", "entropy", "num_kept", "raw_logprobs", "support"]
REPLAYED = {"temperature", "history", "repetition_penalty", "backend", "batch_invariant", "logits_dtype"}
"""The sampler's options that log-prob takes beside a support."""


@dataclass
class _Draws:
    lengths: Tensor | None = None
    logprobs: Tensor | None = None
    entropy: Tensor | None = None
    num_kept: Tensor | None = None
    raw_logprobs: Tensor | None = None
    support: tuple[Tensor, Tensor] | None = None


@dataclass
class DecoderOnlyDraws(_Draws, GenerateDecoderOnlyOutput):
    """Transformers' outputs of a causal LM, and what `generate` was asked for about each token."""

    def replay(self, sequences: Sequence[int] | None = None) -> tuple[Tensor, RaggedBatch, dict[str, Any]]:
        """The `token_ids`, `batch` and `options` with which `token_scores` gives the log-probs of these draws.

        `sequences` chooses some of them. Raises `ValueError` if a logits processor has no equal among the options.
        """
        return vars(self)["_record"].replay(sequences)  # type: ignore[no-any-return]


@dataclass
class EncoderDecoderDraws(_Draws, GenerateEncoderDecoderOutput):
    """Transformers' outputs of an encoder-decoder model, and what `generate` was asked for about each token."""


class _GivenTheUsualArguments:
    """Transformers withholds `streamer`, `synced_gpus`, `assistant_model` and `tokenizer` from a custom function.

    A streamer would then wait for ever, and stop strings would fail. It reads the function's signature just after it
    has set them aside, so that is when they are put back among the keywords. Nothing in Transformers is patched.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        update_wrapper(self, function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code.co_name == "_extract_generation_mode_kwargs":
                usual = frame.f_locals["generation_mode_kwargs"]
                frame.f_locals["kwargs"].update(usual=usual, tokenizer=usual.get("tokenizer"))
                break
        return inspect.signature(self._function)


@_GivenTheUsualArguments
def generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    *,
    seed: int | Sequence[int] | Tensor | None = None,
    outputs: Output | Sequence[Output] = (),
    backend: str = "auto",
    tokenizer: Any = None,
    usual: dict[str, Any] | None = None,
    **model_kwargs: Any,
) -> Any:
    """Sample with the fused sampler: pass this function as `model.generate(..., custom_generate=generate)`.

    `seed`, `outputs` and `backend` are then further keywords of `model.generate`. With one `seed` for each returned
    sequence, a sequence's tokens do not depend on the others in its batch. `usual` is filled in for you.

    `outputs` names fields of `Samples`. The result is then Transformers' output object with each of them as
    `[sequences, new tokens]`, and 0 after a sequence has stopped. Its `lengths` count each sequence's new tokens, the
    stop token included. Its `support` has a row for each entry of such a tensor, flattened. For a causal
    LM, its `replay()` gives the arguments with which `token_scores` finds the same log-probs.

    Raises `ValueError` for a way of decoding other than sampling and greedy, such as beam search.
    """
    outputs = (outputs,) if isinstance(outputs, str) else tuple(outputs)
    if unknown := [name for name in outputs if name not in get_args(Output)]:
        raise ValueError(f"unknown output {unknown[0]!r}; valid outputs: {', '.join(get_args(Output))}")
    if reason := why_unserved(model, generation_config, (usual := usual or {}).get("assistant_model")):
        raise ValueError(f"{reason}: leave out custom_generate, seed and outputs")
    model_kwargs |= {name: usual[name] for name in ("streamer", "synced_gpus") if name in usual}

    config: Any = copy(generation_config)
    config.return_dict_in_generate = config.return_dict_in_generate or bool(outputs)
    positions = _last_positions(model, input_ids, config, model_kwargs)
    options = config_of(model).settings("sample") | ({} if backend == "auto" else {"backend": backend})
    is_decoder, is_greedy = not model.config.is_encoder_decoder, not config.do_sample
    replays = is_decoder and bool(outputs)
    kept = ("support",) if replays and not is_greedy and cuts(logits_processor) else ()
    sampler = _Sampler(logits_processor, config, positions, tuple({*outputs, *kept}), options | {"seed": seed})
    mask: Any = model_kwargs.get("attention_mask")
    mask = mask if getattr(mask, "shape", None) == input_ids.shape else torch.ones_like(input_ids)
    unknown_to_a_replay = unknown_inputs(model_kwargs, mask)
    config.disable_compile = config.disable_compile or config_of(model).batch_invariant
    # Transformers' compiled forward is one graph, which cannot hold deferred logits.
    defers = not sampler.needs_logits and not model._valid_auto_compile_criteria(model_kwargs, config)
    config.do_sample, config.output_scores = False, False
    with ExitStack() as stack:
        if is_decoder and config.num_return_sequences > 1:
            stack.enter_context(shared_prefill(model))
        if defers:
            stack.enter_context(OutputLayer(model.get_output_embeddings(), profile_of(model).say).deferring())
        result = model._sample(input_ids, sampler, _Criteria(stopping_criteria, sampler), config, **model_kwargs)
    if not config.return_dict_in_generate:
        return result

    steps = result.sequences.shape[1] - input_ids.shape[1]  # the loop may have taken one more, and undone it
    drawn = sampler.gathered(steps)
    fields = {name: drawn[name] for name in (*outputs, "lengths") if outputs}
    fields = dict(result) | fields | {"scores": sampler.scores and sampler.scores[:steps]}
    if not is_decoder:
        return (EncoderDecoderDraws if outputs else type(result))(**fields)
    result, support = DecoderOnlyDraws(**fields), drawn["support"] if kept else None
    sampling = list(logits_processor), sampler.vocab_size, is_greedy
    vars(result)["_record"] = Record(result.sequences, mask, drawn["lengths"], support, *sampling, unknown_to_a_replay)
    return result


def why_unserved(model: Any, config: GenerationConfig, assistant: Any) -> str | None:
    mode = config.get_generation_mode(assistant)
    if mode not in (GenerationMode.SAMPLE, GenerationMode.GREEDY_SEARCH):
        return f"the fused sampler serves sampling and greedy decoding, not {mode.value.replace('_', ' ')}"
    if type(model)._sample is not GenerationMixin._sample:
        return f"{type(model).__name__} has a sampling loop of its own"
    return None


def _last_positions(model: Any, input_ids: Tensor, config: Any, model_kwargs: dict[str, Any]) -> Tensor:
    """Of each prompt's last token. Padding is not counted, so it does not change the draws."""
    mask: Tensor | None = model_kwargs.get("decoder_" * model.config.is_encoder_decoder + "attention_mask")
    if mask is not None:
        return (mask.count_nonzero(1).to(input_ids.device) - 1).clamp(min=0)
    length = getattr(config, "_mask_length", input_ids.shape[1])  # Transformers drops a mask that is all ones
    return input_ids.new_full((len(input_ids),), max(length - 1, 0))


class _Sampler:
    """The loop's logits processor, and the record of its draws."""

    def __init__(
        self, processors: Any, config: Any, positions: Tensor, outputs: tuple[str, ...], options: dict[str, Any]
    ) -> None:
        self.scores: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_scores else None
        # Greedy decoding takes the very scores that Transformers would, so that even a near tie falls the same way.
        # A trainer's bits come first, and its logits are not rounded.
        self._greedy = not config.do_sample and not options.get("batch_invariant")
        unfused, self._fused = (processors, []) if self._greedy or self.scores is not None else split(processors)
        self._unfused: Any = LogitsProcessorList(unfused)
        returns_logits = self.scores is not None or (config.return_dict_in_generate and config.output_logits)
        self.needs_logits = bool(unfused or self._greedy or returns_logits)
        self.running = torch.ones_like(positions, dtype=torch.bool)
        self._positions, self._outputs = positions, outputs
        self._options: dict[str, Any] = options | {"outputs": [name for name in outputs if name != "logprobs"]}
        self._options |= {"temperature": 0, "seed": 0} if not config.do_sample else {}
        self._steps: list[tuple[Tensor, Any]] = []

    def __call__(self, input_ids: Tensor, logits: Any) -> Any:
        self.vocab_size = vocab_size = logits.shape[1]
        options = self._options | as_options(self._fused, input_ids, vocab_size)
        options["position"] = self._positions + len(self._steps)
        raw = logits.clone() if self._unfused and "raw_logprobs" in self._outputs else None
        logits = self._unfused(input_ids, logits)
        samples = recipe_of(logits).apply(F.linear_sample, F.sample, **options)
        if options.get("batch_invariant") and samples.support and options.get("temperature") != 0:
            # After a cut, the sampler sums in another order than a replay does.
            same = {name: value for name, value in options.items() if name in REPLAYED}
            same |= {"targets": samples.token_ids, "support": samples.support, "ignore_index": -1}
            samples.logprobs = recipe_of(logits).apply(F.linear_logprobs, F.logprobs, **same).logprobs
        if raw is not None:
            samples.raw_logprobs = F.logprobs(raw, samples.token_ids, ignore_index=-1).logprobs
        self._steps.append((self.running, samples if self._outputs else None))
        if self.scores is not None:
            self.scores += (logits,)
        if self._greedy:
            return logits
        tokens = samples.token_ids.to(input_ids.device)
        require_of_rows(
            (tokens >= 0) | ~self.running, "no token can be drawn from logits that are NaN or banned", tokens
        )
        return tokens.new_zeros(len(tokens), vocab_size, dtype=torch.uint8).scatter_(1, tokens.clamp(min=0)[:, None], 1)

    def gathered(self, steps: int) -> dict[str, Any]:
        """The outputs of the first `steps` steps, by sequence."""
        running = torch.stack([mask for mask, _ in self._steps[:steps]], 1)
        fields: dict[str, Any] = {"lengths": running.sum(1)}
        for name in self._outputs:
            parts = [getattr(samples, name) for _, samples in self._steps[:steps]]
            if name == "support":
                fields[name] = _by_sequence(parts, running)
            else:
                fields[name] = torch.stack(parts, 1).to(running.device).where(running, 0)
        return fields


def _by_sequence(supports: list[tuple[Tensor, Tensor]], running: Tensor) -> tuple[Tensor, Tensor]:
    """Each step's support as one, with a row for each entry of `running` that is empty where it is False."""
    counts = torch.stack([offsets.diff() for _, offsets in supports], 1).to(running.device)
    rows = torch.arange(running.numel(), device=running.device).view_as(running)
    owners, order = rows.T.flatten().repeat_interleave(counts.T.flatten()).sort(stable=True)
    ids = torch.cat([ids for ids, _ in supports]).to(running.device)[order]
    return ids[running.flatten()[owners]], torch.nn.functional.pad((counts * running).flatten().cumsum(0), (1, 0))


class _Criteria(StoppingCriteriaList):
    """The loop's stopping criteria, which end each of the sampler's steps."""

    def __init__(self, criteria: StoppingCriteriaList, sampler: _Sampler) -> None:
        super().__init__(criteria)
        self._criteria, self._sampler = criteria, sampler

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        sampler = self._sampler
        stopped = self._criteria(input_ids, sampler.scores, **kwargs)
        sampler.running = sampler.running & ~stopped
        return stopped
