"""What a model saw and what it wrote, whichever tool saved them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ragged_ops.scoring.records import RecordError

Ids = tuple[int, ...]
Messages = list[Any]
"""In the form of OpenAI's chat API."""


@dataclass(frozen=True)
class Example:
    """One completion to score, or why there is none."""

    place: str
    """Such as "line 3, completion 2"."""
    error: RecordError | None = None
    prompt: str | Ids | Messages | None = None
    """None if `completion` is the whole text, sequence or conversation."""
    completion: str | Ids | Messages = ""
    rival: str | Messages | None = None
    """The other side of a pair that is to be encoded as TRL's `DPOTrainer` does."""
    as_text: "Example | None" = field(default=None, compare=False)
    """Beside token ids: the same record, read without them."""
    label: str | None = None
    """The path of one of two completions that `--field` named."""
    loss_mask: list[Any] | None = None
    """This and the next six are of its token ids: which are scored, which are padding, and where sequences start."""
    attention_mask: list[Any] | None = None
    prompt_mask: list[Any] | None = None
    position_ids: list[Any] | None = None
    seq_lengths: Ids | None = None
    length: int | None = None
    prompt_length: int | None = None
    chat: Mapping[str, Any] = field(default_factory=dict)
    """The `tools` and `chat_template_kwargs` for a chat template, and the Unix time when a reply was `created`."""
    without_template: tuple[str, str] | None = None
    """The prompt and the completion as text, for a model that has no chat template."""
    add_bos: bool = True
    stripped: bool = False
    """Its prompt went through the chat template, and was then saved without special tokens."""
    as_turn: bool = False
    """A text completion after messages is an assistant's whole turn, and so gets an end of turn."""
    ends_after: tuple[str, ...] = ()
    """For a message whose end of turn the model did not write: its texts, after the last of which scoring stops."""
    logprobs: object = None
    """The sampler's, unchecked, since only `diagnose` reads them."""
    stop_tokens: int = 1
    """How many of the last `logprobs` may be those of a stop that the completion's text lacks."""
    flags: tuple[str, ...] = ()
    """Each is set to true in the scores."""
    size: int = 0
    """Roughly the bytes that its record holds while it waits for its scores."""
