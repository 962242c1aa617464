"""Values under our own fields' names -> an example, from the best set of them that makes a sequence."""

import re
from dataclasses import replace
from reprlib import repr as brief
from typing import Any

from ragged_ops.scoring.layouts.example import Example
from ragged_ops.scoring.layouts.paths import spelled
from ragged_ops.scoring.layouts.turns import conversation, decoded, message, role_at, with_system
from ragged_ops.scoring.layouts.unread import read_turn
from ragged_ops.scoring.layouts.values import Values, attempt, count_of, ids_of, list_of, text_of, texts_in
from ragged_ops.scoring.records import Cell, RecordError

Shape = tuple[str, ...]
SHAPES: tuple[Shape, ...] = (
    ("prompt_ids", "completion_ids"),
    ("token_ids", "loss_mask"),
    ("token_ids", "prompt_length"),
    ("prompt", "completion_ids"),
    ("prompt", "completion"),
    ("messages",),
    ("prompt_ids", "completion"),
    ("text",),
)
"""The sets of fields that make a sequence. Ids come first: text does not always encode to what was sampled."""
_TEXTS = ("prompt", "completion", "text")
_LOOKS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*'?\{\s*["'](role|content|from)["']\s*:""")


def typed(values: Values) -> Values:
    """A table's cells as what their fields hold. A prompt or a completion stays text unless it spells messages."""
    if all(isinstance(values.get(name), Cell) and not values[name] for name in ("prompt", "completion")):
        values = values | {"prompt": None, "completion": None}  # a row of another shape
    own = {}
    for name, value in values.items():
        if isinstance(value, Cell) and name in ("prompt", "completion") and _LOOKS_LIKE_MESSAGES.match(value):
            value = spelled(value)
            value = [value] if isinstance(value, str) else value  # broken messages are not text
        elif name not in (*_TEXTS, "system"):
            value = spelled(value)
        if value is not None:
            own[name] = value
    return own


def shape_of(values: Values) -> Shape | None:
    return next((shape for shape in SHAPES if all(values.get(name) is not None for name in shape)), None)


def example_of(place: str, values: Values, shape: Shape, chat: bool) -> Example:
    """`chat` makes a text prompt the user's message."""
    example = Example(
        place, **{name: values[name] for name in ("add_bos", "logprobs", "stop_tokens") if name in values}
    )
    prompt = _piece(values, shape[0]) if shape[0].startswith("prompt") else None
    completion = _piece(values, shape[0] if prompt is None else shape[1])
    if shape == ("text",):
        _refuse_a_prompt_apart(values)
    elif shape == ("messages",):
        _refuse_a_further_completion(values, completion)
        completion = with_system(values.get("system"), completion)
    elif shape[0] == "prompt":
        system, is_whole = values.get("system"), role_at(completion, 0) in ("system", "user")
        if is_whole and (isinstance(prompt, str) or completion[: len(prompt or ())] == prompt):
            completion = with_system(system, completion)  # it repeats the prompt, and must go on doing so
        elif chat and isinstance(prompt, str) and "stripped" not in values:
            prompt = [message("user", prompt)]
        elif isinstance(prompt, str) and any(text.strip() not in prompt for text in texts_in(system)):
            raise RecordError(
                "a system prompt goes with messages: pass --chat to make the prompt a user's message. "
                "If the model never saw it, say --field ignore=system,system_prompt"
            )
        prompt = with_system(system, prompt)
    if isinstance(prompt, list) and isinstance(completion, str) and values.get("whole_turn"):
        plain = values.get("plain_prompt")
        example = replace(example, without_template=plain and (plain, completion))
        completion = [message("assistant", completion)]
    elif "plain_prompt" in values and "plain_completion" in values and not values.get("system"):
        example = replace(example, without_template=(values["plain_prompt"], values["plain_completion"]))
    for turns in (each for each in (prompt, completion) if isinstance(each, list)):  # our own lists, not the record's
        turns[:] = [read_turn(turn, values.get("ignore", ())) for turn in turns]
    if isinstance(prompt, list) or isinstance(completion, list) or "stripped" in values:
        tools = decoded(_needed(values, "tools")) or None  # given an empty list, some templates still speak of tools
        variables = decoded(_needed(values, "chat_template_kwargs")) or None
        given = {"tools": tools, "chat_template_kwargs": variables, "created": values.get("created")}
        example = replace(example, chat=given)
    return replace(
        example,
        as_text=_as_text(place, values, shape, chat) if "ids" in shape[0] + shape[-1] else None,
        as_turn=chat and role_at(prompt, -1) != "assistant",
        stripped="stripped" in values,
        prompt=prompt,
        completion=completion,
        ends_after=values.get("ends_after", ()) if isinstance(completion, list) else (),
        flags=values.get("flags", ()),
        **_masks(values, shape),
    )


def _as_text(place: str, values: Values, shape: Shape, chat: bool) -> Example:
    """The record without its ids. If that is no example, its texts still serve to check the ids."""
    dropped = ("loss_mask", "prompt_length", *(() if "token_ids" in shape else ("text",)))
    rest = {name: value for name, value in values.items() if not name.endswith("_ids") and name not in dropped}
    text = attempt(example_of, place, rest, own, chat) if (own := shape_of(rest)) else RecordError("there is no text")
    return text if isinstance(text, Example) else Example(place, text, rest.get("prompt"), rest.get("completion", ""))


def _needed(values: Values, name: str) -> Any:
    if isinstance(value := values.get(name), RecordError):
        raise value
    return value


def _piece(values: Values, name: str) -> Any:
    """Ids, text or messages."""
    value = _needed(values, name)
    if name.endswith("_ids"):
        return ids_of(name, value)
    if name == "text" or (name != "messages" and isinstance(value, str)):
        return text_of(name, value)
    turns = conversation(value)
    if not isinstance(turns, list | tuple):
        kinds = "a list of messages" if name == "messages" else "text or a list of messages"
        cause = "prompt is text, so completion must be text too" if name == "completion" else None
        cause = cause if cause and isinstance(values.get("prompt"), str) else f"{name} must be {kinds}"
        raise RecordError(f"{cause}, not {brief(value)}")
    if turns and name != "messages" and all(type(each) is int for each in turns):
        raise RecordError(f"{name} is a list of integers: if they are token ids, say --field {name}_ids=PATH")
    return list(turns)


def _masks(values: Values, shape: Shape) -> Values:
    if "loss_mask" in values and not {"token_ids", "completion_ids"} & {*shape}:
        raise RecordError("a loss mask needs token ids: text may not encode to the tokens that it was made for")
    given: Values = {}
    if any(name.endswith("_ids") for name in shape):
        lists = ("loss_mask", "attention_mask", "prompt_mask", "position_ids")
        given = {name: list_of(name, _needed(values, name), "numbers") for name in lists if name in values}
        given["seq_lengths"] = ids_of("seq_lengths", values["seq_lengths"]) if "seq_lengths" in values else None
    return given | {name: count_of(name, values.get(name)) for name in ("length", "prompt_length")}


def _refuse_a_prompt_apart(values: Values) -> None:
    if isinstance(values.get("prompt"), str) and values["prompt"].strip() not in values["text"]:
        raise RecordError(
            "text does not hold the prompt: say --field completion=text to score it after the prompt, "
            "or --field text=text to score it alone"
        )


def _refuse_a_further_completion(values: Values, turns: list[Any]) -> None:
    """Unless it only repeats the conversation's end, it is what was meant to be scored."""
    completion = values.get("completion")
    if isinstance(completion, list):
        repeats = attempt(conversation, completion) == turns[-len(completion) :]
    else:
        last = turns[-1].get("content") if role_at(turns, -1) else None
        repeats = last in (completion, [{"type": "text", "text": completion}])
    if "completion_ids" in values or (completion and not repeats):
        raise RecordError(
            "there is a completion beside messages: say --field prompt=messages to score it after them, "
            "or --field messages=messages to score their own turns"
        )
