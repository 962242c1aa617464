"""Record -> tokens: the ids that the model reads, and which of them are scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from reprlib import repr as brief
from typing import Any

from ragged_ops.scoring.records import RecordError

SHAPES = "prompt_ids and completion_ids, prompt and completion, messages, or text"


@dataclass(frozen=True)
class Tokens:
    """A sequence to score."""

    ids: list[int]
    scored: Sequence[int]
    """The positions of the scored tokens, ascending. Never 0: nothing predicts the first token."""
    flags: tuple[str, ...] = ()
    """Each is set to true in the record's scores."""


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading tokens two sequences share."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class Encoder:
    """Turns records into tokens. Without a tokenizer it takes only records that give ids."""

    def __init__(self, tokenizer: Any = None) -> None:
        self.tokenizer = tokenizer
        self._opening = [] if tokenizer is None else _opening_tokens(tokenizer)

    def __call__(self, record: Mapping[str, Any]) -> Tokens:
        given = {name for name, value in record.items() if value is not None}
        if {"prompt_ids", "completion_ids"} <= given:
            prompt = _ids(record, "prompt_ids")
            return _completion(prompt + _ids(record, "completion_ids"), len(prompt))
        if {"prompt", "completion"} <= given:
            return self._pair(record["prompt"], record["completion"], record.get("tools"))
        if "messages" in given:
            *prompt_turns, last = _messages("messages", record["messages"])
            if last["role"] != "assistant" or not prompt_turns:
                raise RecordError("messages must end with an assistant's turn that follows some other turn")
            return self._pair(prompt_turns, [last], record.get("tools"))
        if "text" in given:
            if not isinstance(record["text"], str):
                raise RecordError(f"text must be a string, not {brief(record['text'])}")
            ids = self._encode(record["text"])
            return Tokens(ids, range(max(len(self._opening), 1), len(ids)))
        raise RecordError(f"expected {SHAPES}; found {brief(sorted(map(str, given))) if given else 'no values'}")

    def _pair(self, prompt: Any, completion: Any, tools: Any) -> Tokens:
        if isinstance(prompt, str):
            if not isinstance(completion, str):
                raise RecordError(f"prompt is text, so completion must be text too, not {brief(completion)}")
            return self._joined(prompt, prompt + completion)
        turns = _messages("prompt", prompt)
        if isinstance(completion, str):
            continued = turns[-1]["role"] == "assistant"
            text = self._render(turns, tools, add_generation_prompt=not continued, continue_final_message=continued)
            return self._joined(text, text + completion)
        whole = self._render(turns + _messages("completion", completion), tools)
        return self._joined(self._render(turns, tools, add_generation_prompt=True), whole)

    def _joined(self, prompt: str, whole: str) -> Tokens:
        """The text is encoded whole, as the model would meet it, so a token may span the prompt's end."""
        prompt_ids, ids = self._encode(prompt), self._encode(whole)
        start = common_prefix(prompt_ids, ids)
        return _completion(ids, start, ("boundary_merged",) if start < len(prompt_ids) else ())

    def _encode(self, text: str) -> list[int]:
        self._require_tokenizer()
        try:
            text.encode()
            ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        except Exception as error:  # the tokenizers library raises the base class
            raise RecordError(f"the text cannot be tokenised: {error}") from error
        return ids if ids[: len(self._opening)] == self._opening else self._opening + ids

    def _render(self, turns: list[Any], tools: Any, **options: bool) -> str:
        self._require_tokenizer()
        if not self.tokenizer.chat_template:
            raise RecordError("this model's tokenizer has no chat template: give text or token ids, not messages")
        try:
            return str(self.tokenizer.apply_chat_template(turns, tools=tools, tokenize=False, **options))
        except Exception as error:  # a template is a program, and fails as it likes
            raise RecordError(f"the chat template refused these messages: {error}") from error

    def _require_tokenizer(self) -> None:
        if self.tokenizer is None:
            raise RecordError("there is no tokenizer: give prompt_ids and completion_ids")


def _opening_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a text, such as BOS. What it puts after one was never generated."""
    encoding = tokenizer("a", return_special_tokens_mask=True)
    added = encoding["special_tokens_mask"]
    return list(encoding["input_ids"][: common_prefix(added, [1] * len(added))])


def _completion(ids: list[int], start: int, flags: tuple[str, ...] = ()) -> Tokens:
    if ids and start == 0:
        flags = (*flags, "first_token_unscored")
    return Tokens(ids, range(max(start, 1), len(ids)), flags)


def _ids(record: Mapping[str, Any], name: str) -> list[int]:
    values = record[name].tolist() if hasattr(record[name], "tolist") else record[name]
    if not isinstance(values, list | tuple):
        raise RecordError(f"{name} must be a list of integers, not {brief(values)}")
    for value in values:
        if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
            raise RecordError(f"{name} must hold integers, not {brief(value)}")
    return list(map(int, values))


def _messages(name: str, turns: Any) -> list[Any]:
    if not isinstance(turns, list) or not turns:
        kinds = "a list of messages" if name == "messages" else "text or a list of messages"
        raise RecordError(f"{name} must be {kinds}, not {brief(turns)}")
    for turn in turns:
        has_role = isinstance(turn, Mapping) and isinstance(turn.get("role"), str)
        if not has_role or not (isinstance(turn.get("content"), str | list) or turn.get("tool_calls")):
            raise RecordError(f"each message in {name} needs a role and text as its content; got {brief(turn)}")
    return turns
