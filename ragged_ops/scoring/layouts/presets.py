"""The layouts by name: how each one's records are known, and the function that reads them."""

from collections.abc import Callable
from dataclasses import dataclass

from ragged_ops.scoring.layouts import datasets, servers, trainers
from ragged_ops.scoring.layouts.example import Example
from ragged_ops.scoring.layouts.paths import find
from ragged_ops.scoring.layouts.shapes import Shape
from ragged_ops.scoring.layouts.values import Source, Values

__all__ = ["PRESETS", "Preset"]


@dataclass(frozen=True)
class Preset:
    """How one tool saves generations."""

    read: Callable[[Source], Values]
    knows: Callable[[Source], bool]
    columns: str
    """The fields by which a table's header is told from its title."""
    defers_to: tuple[Shape, ...] = ()
    """A record that has one of these in our own fields keeps it, though this layout's may be as good."""
    advice: str = "Name other fields with --field"
    """For a record that lacks a prompt or a completion."""
    wrapped: bool = False
    """Its lists hold one completion, whose scores need no list."""
    together: Callable[[list[Example]], list[Example]] = list
    """For a tool in which a record's completions depend on each other."""


def _has(*paths: str) -> Callable[[Source], bool]:
    return lambda record: all(find(record, path) is not None for path in paths)


_PAIRED = (("prompt", "completion"),)
_WRITTEN = (*_PAIRED, ("messages",))
_NO_REQUEST = "A reply needs its request: give the batch's input with --requests FILE, or add the request as body"

DEFAULT = Preset(
    trainers.trl,
    lambda record: False,
    " ".join([*trainers.SAME_NAME, "loss_mask completion_mask prompt_mask"]),
    advice="Name other fields with --field, --prompt-template or --preset",
)
_BATCH = Preset(servers.openai, servers.is_batch, "custom_id response body", advice=_NO_REQUEST)
PRESETS = {
    "trl": DEFAULT,
    "areal": Preset(trainers.areal, _has("prompt", "completion", "prompt_len", "seqlen"), "prompt_len"),
    "verl": Preset(trainers.verl, trainers.is_verl, "input output"),
    "verl-generation": Preset(trainers.verl_generation, _has("prompt", "responses"), "responses"),
    "sharegpt": Preset(datasets.sharegpt, datasets.is_sharegpt, "conversations conversation", defers_to=_WRITTEN),
    "alpaca": Preset(datasets.alpaca, datasets.is_alpaca, "instruction input output history", defers_to=_WRITTEN),
    "hh-rlhf": Preset(datasets.hh_rlhf, datasets.is_hh_rlhf, "chosen rejected"),
    "preference": Preset(
        datasets.preference,
        datasets.is_preference,
        "chosen rejected chosen_ids rejected_ids chosen_input_ids rejected_input_ids "
        + datasets.OTHER_REJECTED.replace("|", " "),
    ),
    "trl-dpo": Preset(datasets.trl_dpo, lambda record: False, "chosen rejected", together=datasets.as_rivals),
    "nemo-rl": Preset(trainers.nemo_rl, _has("token_ids", "token_loss_mask"), "token_loss_mask", wrapped=True),
    "vllm": _BATCH,
    "openai": _BATCH,
    "sglang": Preset(
        servers.sglang,
        _has("output_ids|meta_info.output_token_logprobs|meta_info.prompt_tokens"),
        "output_ids meta_info",
        advice="Add the request's input_ids or prompt to the record",
    ),
    "tokenized": Preset(trainers.tokenized, _has("input_ids"), "input_ids labels assistant_masks"),
}
"""The layouts by name. The first that knows a record reads it."""
BARE_REPLY = Preset(servers.openai, servers.is_reply, "choices", defers_to=_PAIRED, advice=_NO_REQUEST)


def preset_of(record: Source) -> Preset:
    """The first that knows the record."""
    return next((each for each in (*PRESETS.values(), BARE_REPLY) if each.knows(record)), DEFAULT)
