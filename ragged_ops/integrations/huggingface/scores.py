"""Differentiable scores and hidden states of a ragged batch under a whole model, with each shared prefix run once."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ragged_ops.batch import RaggedBatch
from ragged_ops.checks import as_integers
from ragged_ops.configs.head import LogProbConfig, RowChoice, refuse_cuts
from ragged_ops.functional._head import LOGITS, module_for
from ragged_ops.functional._options import LogProbOptions, check_options
from ragged_ops.models.packing.packs import Scored, make_tree, split_tree
from ragged_ops.models.profile import config_of
from ragged_ops.models.ragged import Result, input_names, run_batch, split_ids
from ragged_ops.models.recipe import Recipe
from ragged_ops.vocab.results import TokenScores


class Penalized(NamedTuple):
    """A `history` with the batch's own scored tokens, after what a sampler's penalty saw of their prompts."""

    token_ids: Tensor
    batch: RaggedBatch


def token_scores(model: nn.Module, token_ids: Tensor, batch: RaggedBatch, **options: Any) -> TokenScores:
    """The scores that a causal LM gives each sequence alone, for the batch's scored tokens.

    `token_ids` is `[tokens]`, laid out as `batch` says. `options` are those of `functional.linear_logprobs`, with one
    row for each scored token where they have rows. Penalties find each token's history in `batch`. The model's other
    inputs, such as `pixel_values` or `output_router_logits`, go to the model.
    `model` may be wrapped by peft, DDP, FSDP or DeepSpeed. Every rank must then make this call, if need be with an
    empty batch.
    """
    refuse_cuts(options)
    inputs = {name: options.pop(name) for name in input_names(model) & options.keys()}
    check_options(LogProbOptions, options)
    token_ids = as_integers("token_ids", token_ids)
    result = run_batch(model, token_ids, batch, "scored", inputs)
    scores = _score(result, token_ids, batch, config_of(model).settings("logprob") | options)
    return replace(scores, batch=batch.scored, aux_loss=result.aux_loss)


def hidden_states(
    model: nn.Module, token_ids: Tensor, batch: RaggedBatch, *, rows: RowChoice = "scored", **inputs: Any
) -> Tensor:
    """The input of a model's head, with the row that predicts each scored token. It runs as `token_scores` does.

    A critic, a reward model or a bare decoder works too, and gives its last hidden states. With `rows="last"` the
    result has the row of each sequence's last token, and with `rows="all"` that of every token.
    """
    if unknown := sorted(inputs.keys() - input_names(model)):
        raise ValueError(f"{unknown[0]!r} is not an input that can be passed on to this model")
    result = run_batch(model, as_integers("token_ids", token_ids), batch, rows, inputs, hidden=True)
    return result.logits.hidden[result.order]


def micro_batches(token_ids: Tensor, batch: RaggedBatch, max_tokens: int) -> list[list[int]]:
    """The indices of all the sequences, in lists for `batch.select` that each cost at most `max_tokens`.

    A shared prefix counts once, and what shares one stays together if it fits. A longer sequence gets a list alone.
    What runs padded, as images do, shares nothing and so costs more.
    """
    if max_tokens < 1:
        raise ValueError(f"max_tokens must be at least 1; got {max_tokens}")
    every = zip(split_ids(as_integers("token_ids", token_ids), batch), batch.host_offsets, strict=True)
    tree = make_tree({member: Scored(ids, [len(ids)], offset) for member, (ids, offset) in enumerate(every)})
    return sorted(map(sorted, split_tree(tree, max_tokens)))


def _score(result: Result, token_ids: Tensor, batch: RaggedBatch, options: dict[str, Any]) -> TokenScores:
    logits, order, history = result.logits, result.order, options.get("history")
    if isinstance(history, Penalized) or (history is None and any(name.endswith("_penalty") for name in options)):
        # A penalty reads each token's history, which the op finds if the rows are laid out as the batch is.
        token_ids, batch = options.pop("history", None) or (token_ids, batch)
        places = batch.scored_rows.to(order.device)
        spread = logits.rows(lambda x: x.new_zeros(len(token_ids), x.shape[1]).index_copy(0, places, x[order]))
        return _apply_head(spread, token_ids, options, batch)
    targets = token_ids.to(order.device)[batch.scored_tokens.to(order.device)]
    values = (value for name, value in options.items() if name not in ("outputs", "backend_options"))
    if not all(isinstance(each, str | int | float | None) for each in values):
        return _apply_head(logits.rows(lambda x: x[order]), targets, options)
    # No option tells sequences apart, so a row that predicts one target for several of them is scored once.
    pairs, copies = torch.unique(order * logits.vocab_size + targets, return_inverse=True)
    scores = _apply_head(logits.rows(lambda x: x[pairs // logits.vocab_size]), pairs % logits.vocab_size, options)
    return TokenScores(**tree_map_only(Tensor, lambda values: values[copies.to(values.device)], vars(scores)))


def _apply_head(logits: Recipe, ids: Tensor, options: dict[str, Any], batch: RaggedBatch | None = None) -> TokenScores:
    """`ids` are the rows' targets or, with a batch, their own tokens."""
    options = logits.operands | options
    hidden, weight, bias, lora = (options.pop(name, None) for name in ("hidden", "weight", "bias", "lora"))
    module, call = module_for(LogProbConfig, hidden, LOGITS if weight is None else weight, options, bias)
    call |= {"weight": weight, "bias": bias, "lora": lora}
    ids = ids.to(hidden.device)
    scores: TokenScores = module.aligned(hidden, ids, **call) if batch is None else module(hidden, ids, batch, **call)
    return scores
