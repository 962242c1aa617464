"""A vLLM model's logits as a recipe, and its prompts' log-probs from that."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.v1.worker.gpu.sample import prompt_logprob

from ragged_ops import functional as F
from ragged_ops.configs import OpsConfig
from ragged_ops.models.patch import Installation
from ragged_ops.models.recipe import Recipe
from ragged_ops.registry import check_selection


class UnservedError(Exception):
    """The engine has a setting or a model that only its own head serves. The message names it."""


class Head:
    def __init__(self, runner: Any, ops: OpsConfig, say: Callable[[str], None]) -> None:
        model, self.ops = runner.model_config, ops
        self._layers = [each for each in runner.model.modules() if type(each) is LogitsProcessor]
        obstacles = {
            "tensor parallelism": runner.parallel_config.tensor_parallel_size > 1,
            "LoRA": runner.lora_config,
            "speculative decoding": runner.speculative_config,
            "a watermark": runner.vllm_config.watermark_config,
            "a logprobs_mode of logits": model.logprobs_mode.endswith("logits"),
            "trace replay": model.enable_trace_replay,
            "return_sampling_mask": model.return_sampling_mask,
            "a count of NaNs": runner.sampler.compute_nans,
        }
        for name in (name for name, is_set in obstacles.items() if is_set):
            raise UnservedError(name)
        width = model.get_hidden_size()
        probe = torch.zeros(1, width, dtype=model.dtype, device=runner.device)
        for compute_logits in (runner.model.compute_logits, runner.model_state.compute_sample_logits):
            self.logits(compute_logits, probe)
        check_selection(ops, ("sample", "logprob"), say, dtype=model.dtype, device=runner.device, model_dim=width)
        if ops.batch_invariant:
            say("in vLLM only the head is batch-invariant. The model's layers run vLLM's own kernels.")

    def logits(self, compute_logits: Callable[[Tensor], Any], hidden: Tensor) -> Recipe:
        """The model's own code runs, and must return the very tensor that we give it in place of its logits."""
        recipes: list[Recipe] = []
        with torch.inference_mode(False):  # so that it counts edits
            stand_in = torch.empty(0, device="meta")

        def forward(layer: Any, lm_head: Any, hidden_states: Tensor, embedding_bias: Tensor | None = None) -> Tensor:
            method, size = getattr(lm_head, "quant_method", None), layer.org_vocab_size
            if isinstance(method, UnquantizedEmbeddingMethod | UnquantizedLinearMethod) and not layer.logits_as_input:
                softcap = layer.soft_cap and layer.soft_cap * layer.scale  # vLLM caps first, and then scales
                recipe = Recipe(hidden_states, lm_head.weight, embedding_bias, None, layer.scale, softcap)
                recipes.extend([recipe.columns(lambda columns: columns[:size])] * (len(lm_head.weight) >= size))
            return stand_in

        result = None
        changes = ((layer, {"forward": partial(forward, layer)}) for layer in self._layers)
        with Installation(*changes), suppress(IndexError, RuntimeError, TypeError):
            result = compute_logits(hidden)
        if result is not stand_in or stand_in._version or len(recipes) != 1:
            raise UnservedError("a head that is quantised, or that does more than project, scale and softcap")
        return recipes[0]

    def for_prompts(self, own: Callable[..., Any], compute_logits: Callable[[Tensor], Any], *args: Any) -> Any:
        """A method of vLLM's `PromptLogprobsWorker`, which passes our recipe wherever it would pass logits."""
        ours = {"compute_prompt_logprobs_with_chunking": self._prompt_logprobs, "compute_token_logprobs": self._of_ids}
        with Installation((vars(prompt_logprob), ours)):
            return own(partial(self.logits, compute_logits), *args)

    def _score(self, logits: Recipe, targets: Tensor, **options: Any) -> Any:
        return F.linear_logprobs(targets=targets, **logits.operands, **options, **self.ops.settings("logprob"))

    def _of_ids(self, logits: Recipe, ids: Tensor) -> Any:
        return self._score(logits, ids[:, 0], score_ids=ids).score_logprobs

    def _prompt_logprobs(self, ids: Tensor, hidden: Tensor, logits_of: Any, top: int, mode: str) -> tuple[Tensor, ...]:
        logits = logits_of(hidden)
        size = logits.vocab_size
        is_token = (ids >= 0) & (ids < size)  # an image's placeholder may be none
        options = {"outputs": "rank", "rank_ties": True, "top_logprobs": size if top < 0 else top}
        scores = self._score(logits, ids.clamp(0, size - 1), **options)
        ids, logprobs = with_top(ids, scores.logprobs.where(is_token, -inf), scores.top_ids, scores.top_logprobs)
        return ids.int(), logprobs, scores.rank.where(is_token, size + 1)


def with_top(ids: Tensor, logprobs: Tensor, top_ids: Tensor | None, top_logprobs: Any) -> tuple[Tensor, Tensor]:
    """vLLM's layout: each row's own token, and then the others."""
    if top_ids is None:
        return ids[:, None], logprobs[:, None]
    ids = torch.cat([ids[:, None], top_ids], 1)
    # vLLM makes a dict of each row, so padding must not take an id that the row holds.
    width = ids.shape[1]
    is_taken = ids.new_zeros(len(ids), width + 1).scatter_(1, ids.where((ids >= 0) & (ids < width), width), 1)
    ids[:, 1:] = top_ids.where(top_ids >= 0, is_taken.argmin(1, keepdim=True))
    return ids, torch.cat([logprobs[:, None], top_logprobs], 1)
