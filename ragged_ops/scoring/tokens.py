"""Record -> tokens: the ids that the model reads, and which of them are scored."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, pairwise
from numbers import Real
from reprlib import repr as brief
from typing import Any

from ragged_ops.scoring.records import RecordError
from ragged_ops.scoring.values import count_of, ids_of, joined_turns, list_of, messages_of

SHAPES = "prompt_ids and completion_ids, token_ids and loss_mask, prompt and completion, messages, or text"
PREFERENCE = (
    ("prompt_ids", "completion_ids"),
    ("token_ids", "loss_mask"),
    ("token_ids", "prompt_length"),
    ("prompt", "completion_ids"),
    ("prompt", "completion"),
    ("messages",),
    ("text",),
)
"""The sets of fields that make a sequence. Ids come first: text does not always encode to what was sampled."""
MAX_TEXT = 4_000_000
MAX_TURNS = 500
"""Each turn's place is found by encoding all that comes before it."""
IGNORED_LABEL = -100
LOWEST_LOGPROB = -9999
"""What OpenAI's API and vLLM write for -inf."""


@dataclass(frozen=True)
class Tokens:
    """A sequence to score."""

    ids: list[int]
    scored: Sequence[int]
    """The positions of the scored tokens, ascending. Never 0: nothing predicts the first token."""
    flags: tuple[str, ...] = ()
    """Each is set to true in the record's scores."""
    breaks: tuple[int, ...] = ()
    """Where `ids` starts afresh, if it holds several sequences end to end."""

    def sequences(self) -> list["Tokens"]:
        if not self.breaks:
            return [self]
        return [
            Tokens(self.ids[start:end], [position - start for position in self.scored if start <= position < end])
            for start, end in pairwise((0, *self.breaks, len(self.ids)))
        ]


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading tokens two sequences share."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def shape_of(record: Mapping[str, Any]) -> tuple[str, ...] | None:
    """The fields from which a record's tokens come."""
    return next((shape for shape in PREFERENCE if all(record.get(name) is not None for name in shape)), None)


def sampler_logprobs(record: Mapping[str, Any], tokens: Tokens) -> list[float]:
    """The record's own `logprobs`, one for each scored token. Null, as strict JSON writes -inf, is read as that."""
    if record.get("logprobs") is None:
        raise RecordError("there are no logprobs; name their field with --field logprobs=PATH")
    values = list_of(record, "logprobs", "numbers")
    if len(values) != len(tokens.scored):
        by_position = _by_position(record, "logprobs", len(tokens.ids), len(tokens.scored))
        values = [by_position[position] for position in tokens.scored]
    for value in values:
        if value is not None and (isinstance(value, bool) or not isinstance(value, Real)):
            raise RecordError(f"logprobs must hold numbers, not {brief(value)}")
    return [-math.inf if value is None or value <= LOWEST_LOGPROB else float(value) for value in values]


class Encoder:
    """Turns records into tokens. Without a tokenizer it takes only records that give ids."""

    def __init__(self, tokenizer: Any = None) -> None:
        self.tokenizer = tokenizer
        self._opening = [] if tokenizer is None else _opening_tokens(tokenizer)

    def __call__(self, record: Mapping[str, Any]) -> Tokens:
        shape = shape_of(record)
        if shape is None:
            given = sorted(str(name) for name, value in record.items() if value is not None)
            raise RecordError(f"expected {SHAPES}; found {brief(given) if given else 'no values'}")
        if shape[0] == "token_ids":
            return _unpadded(record)
        if shape[0] == "prompt_ids":
            prompt = ids_of(record, "prompt_ids")
            if (stated := count_of(record, "prompt_length")) not in (None, len(prompt)):
                raise RecordError(f"the prompt had {stated} tokens, but {len(prompt)} ids are given for it")
            return _masked(record, _completion(prompt + ids_of(record, "completion_ids"), len(prompt)))
        if shape[-1] != "completion_ids" and record.get("loss_mask") is not None:
            raise RecordError("a loss mask needs token ids: text may not encode to the tokens that it was made for")
        tokens = self._from_text(record, shape, self._opening if record.get("add_bos", True) else [])
        stated = count_of(record, "prompt_length")
        differs = stated is not None and tokens.scored and max(stated, 1) != tokens.scored[0]
        flags = (*tokens.flags, "retokenized", *(["prompt_length_differs"] if differs else []))
        return _masked(record, replace(tokens, flags=flags))

    def _from_text(self, record: Mapping[str, Any], shape: tuple[str, ...], opening: list[int]) -> Tokens:
        encode, tools = partial(self._encode, opening=opening), record.get("tools")
        if shape == ("text",):
            if not isinstance(record["text"], str):
                raise RecordError(f"text must be a string, not {brief(record['text'])}")
            ids = encode(record["text"])
            return Tokens(ids, range(max(len(opening), 1), len(ids)))
        if shape == ("messages",):
            return self._conversation(messages_of("messages", record["messages"]), 1, tools, encode)
        prompt, completion = record["prompt"], record[shape[1]]
        if shape[1] == "completion_ids":
            ids = encode(self._prompt_text(prompt, tools))
            return _completion(ids + ids_of(record, "completion_ids"), len(ids))
        if isinstance(completion, str):
            # The text is encoded whole, as the model would meet it, so a token may span the prompt's end.
            text = self._prompt_text(prompt, tools)
            ids = encode(text + completion)
            return _completion(ids, *_boundary(encode(text), ids))
        return self._conversation(*joined_turns(prompt, completion), tools, encode)

    def _prompt_text(self, prompt: Any, tools: Any) -> str:
        if isinstance(prompt, str):
            return prompt
        turns = messages_of("prompt", prompt)
        continued = turns[-1]["role"] == "assistant"
        return self._render(turns, tools, add_generation_prompt=not continued, continue_final_message=continued)

    def _conversation(self, turns: list[Any], first: int, tools: Any, encode: Callable[[str], list[int]]) -> Tokens:
        """Scores what the template writes for each of the assistant's turns, from `turns[first]` on."""
        own = [index for index in range(first, len(turns)) if turns[index]["role"] == "assistant"]
        if not own:
            raise RecordError("there is nothing to score: no assistant's turn follows some other turn")
        if len(own) > MAX_TURNS:
            raise RecordError(f"a conversation may have at most {MAX_TURNS} turns of the assistant; give token ids")
        whole = self._render(turns[: own[-1] + 1], tools)
        ids, scored, flags = encode(whole), set[int](), set[str]()
        for index in own:
            before, end = self._render(turns[:index], tools, add_generation_prompt=True), len(ids)
            if index != own[-1]:
                through = self._render(turns[: index + 1], tools)
                if not whole.startswith(through):  # some templates close a whole conversation with an EOS
                    through = through.removesuffix(self.tokenizer.eos_token or "")
                if not (whole.startswith(before) and whole.startswith(through)):
                    return _apart(self._conversation(turns[: each + 1], each, tools, encode) for each in own)
                end, merged = _boundary(encode(through), ids)
                flags.update(merged)
            start, merged = _boundary(encode(before), ids)
            scored.update(range(max(start, 1), end))
            flags.update(merged)
        return Tokens(ids, sorted(scored), tuple(flags))

    def _encode(self, text: str, opening: list[int]) -> list[int]:
        self._require_tokenizer()
        if len(text) > MAX_TEXT:
            raise RecordError(f"a record's text may have at most {MAX_TEXT:,} characters; this has {len(text):,}")
        try:
            text.encode()
            ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        except Exception as error:  # the tokenizers library raises the base class
            raise RecordError(f"the text cannot be tokenised: {error}") from error
        return ids if ids[: len(opening)] == opening else opening + ids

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


def _apart(turns: Iterable[Tokens]) -> Tokens:
    """For a template that rewrites a turn once others follow it: no one sequence holds what the model wrote."""
    ids, scored, starts, flags = list[int](), list[int](), [], {"turns_scored_apart"}
    for turn in turns:
        starts.append(len(ids))
        scored += [len(ids) + position for position in turn.scored]
        ids += turn.ids
        flags.update(turn.flags)
        if len(ids) > MAX_TEXT:
            raise RecordError(f"its turns, each with its own context, come to over {MAX_TEXT:,} tokens")
    return Tokens(ids, scored, tuple(sorted(flags)), tuple(starts[1:]))


def _boundary(prompt: list[int], ids: list[int]) -> tuple[int, tuple[str, ...]]:
    """Scoring starts at the first token that differs from the prompt's own."""
    start = common_prefix(prompt, ids)
    return start, ("boundary_merged",) if start < len(prompt) else ()


def _unpadded(record: Mapping[str, Any]) -> Tokens:
    ids = list(compress(ids_of(record, "token_ids"), _real(record)))
    start = count_of(record, "prompt_length") or 0
    if start > len(ids):
        raise RecordError(f"prompt_length is {start}, but there are only {len(ids)} tokens")
    return _masked(record, _completion(ids, start))


def _real(record: Mapping[str, Any]) -> list[bool]:
    """Which of `token_ids` are not padding."""
    size, length = len(record["token_ids"]), count_of(record, "length")
    if length is not None and length > size:
        raise RecordError(f"length is {length}, but there are only {size} token_ids")
    mask = [1] * size if record.get("attention_mask") is None else list_of(record, "attention_mask", "0 and 1")
    if len(mask) != size or any(value not in (0, 1) for value in mask):
        raise RecordError(f"attention_mask must be a 0 or a 1 for each of the {size} token_ids, not {brief(mask)}")
    return [bool(value) and (length is None or position < length) for position, value in enumerate(mask)]


def _by_position(record: Mapping[str, Any], name: str, size: int, scored: int) -> list[Any]:
    """A list with a value for each token of the sequence, or of its completion, as one for each of `size` tokens."""
    values, shape = list_of(record, name, "numbers"), shape_of(record) or ("",)
    if shape[0] == "token_ids" and len(values) == len(record["token_ids"]):
        return list(compress(values, _real(record)))
    if shape[-1] == "completion_ids":
        scored = len(record["completion_ids"])
    elif shape[0] == "token_ids" and record.get("prompt_length") is not None:
        scored = size - int(record["prompt_length"])
    if len(values) not in (size, scored):
        raise RecordError(f"{name} has {len(values)} values, for a completion of {scored} tokens in {size}")
    return [0] * (size - len(values)) + values


def _masked(record: Mapping[str, Any], tokens: Tokens) -> Tokens:
    """Only the tokens that `loss_mask` keeps. It holds 0 and 1, or is labels: each token's id, or -100."""
    if record.get("loss_mask") is None:
        return tokens
    mask = _by_position(record, "loss_mask", len(tokens.ids), len(tokens.ids))
    if any(value not in (0, 1) for value in mask):
        start = len(mask) - min(len(mask), len(record["loss_mask"]))
        for value, token in zip(mask[start:], tokens.ids[start:], strict=True):
            if value not in (IGNORED_LABEL, token):
                raise RecordError(f"loss_mask must hold 0 and 1, or each token's own id and -100; got {brief(value)}")
        mask = [position >= start and value != IGNORED_LABEL for position, value in enumerate(mask)]
    flags = tuple(flag for flag in tokens.flags if flag != "first_token_unscored" or mask[0])
    return Tokens(tokens.ids, [position for position in tokens.scored if mask[position]], flags)
