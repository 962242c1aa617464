"""A record's messages and template variables, checked and put in one form, and marks to stand in for their texts."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone
from reprlib import repr as brief
from typing import Any

from ragged_ops.scoring.records import Record, RecordError

NOT_VARIABLES = {"chat_template", "add_generation_prompt", "continue_final_message", "tokenize", "tools", "messages"}
"""These would change how a template is run, or on what."""
ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython", "observation", "environment")
"""A template prints any role, so a turn of "gpt" or "Assistant" would pass for context and go unscored."""
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
"""Servers write, and templates read, one or another."""
MARK = re.compile(r"zq7x\d+[a-z]\d*x7qz")
"""Letters and digits, which no template escapes or trims."""


class Joined(str):
    """A content that was given as several parts. Servers differ in what they put between them."""


def joined_turns(prompt: Any, completion: list[Any]) -> tuple[list[Any], int]:
    """The conversation, and the prompt's share of it. Preference sets often repeat the prompt in each completion."""
    if prompt is None:
        return messages_of("messages", completion), 1
    if completion and all(isinstance(each, str) for each in completion):
        raise RecordError("completion is a list of texts: to score each, say --field 'completion=completion[]'")
    if isinstance(prompt, str):
        turns = messages_of("completion", completion)
        for index, turn in enumerate(turns):
            if (turn["role"], turn.get("content")) == ("user", prompt):
                return turns, index + 1
        raise RecordError(f"prompt is text, so completion must be text too, not {brief(completion)}")
    before, turns = messages_of("prompt", prompt), messages_of("completion", completion)
    return (turns if turns[: len(before)] == before else before + turns), len(before)


def messages_of(name: str, turns: Any) -> list[Any]:
    if not isinstance(turns, list) or not turns:
        kinds = "a list of messages" if name == "messages" else "text or a list of messages"
        raise RecordError(f"{name} must be {kinds}, not {brief(turns)}")
    return [_message(name, turn) for turn in turns]


def calls_of(turn: Record) -> list[Record]:
    return turn.get("tool_calls") or []


def parsed(arguments: Any) -> Any:
    """OpenAI's API spells a call's arguments as JSON. Text that spells no object is left as the model wrote it."""
    if not isinstance(arguments, str):
        return arguments
    try:
        value = json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return arguments
    return value if isinstance(value, dict) else arguments


def template_variables(record: Mapping[str, Any]) -> Record:
    """What a chat template gets besides the messages."""
    variables = record.get("chat_template_kwargs") or {}
    if not isinstance(variables, Mapping) or variables.keys() & NOT_VARIABLES:
        raise RecordError(f"chat_template_kwargs must be an object of the template's variables, not {brief(variables)}")
    day = None
    with suppress(TypeError, ValueError, OverflowError, OSError):  # a server that keeps no time writes 0, or nothing
        day = datetime.fromtimestamp(record.get("created") or math.nan, timezone.utc).date().isoformat()
    return _given({"strftime_now": day}) | _given(variables) | {"tools": record.get("tools")}


def _given(fields: Mapping[str, Any]) -> Record:
    """Parquet gives every object every key that any has, and templates ask whether a key is there."""
    return {key: value for key, value in fields.items() if value is not None}


def _message(name: str, given: Any) -> Record:
    """Its content is text, any reasoning is under each of its names, and its calls are as OpenAI's API nests them."""
    turn = _given(given) if isinstance(given, Mapping) else {}
    if "function_call" in turn and not turn.get("tool_calls"):
        turn["tool_calls"] = [turn.pop("function_call")]
    content = turn.get("content") or turn.get("refusal") or turn.get("content")
    reasoning = next((turn[field] for field in REASONING_FIELDS if turn.get(field)), "")
    has_text = isinstance(content, str | list) or (content is None and (reasoning or turn.get("tool_calls")))
    if not isinstance(turn.get("role"), str) or not has_text:
        raise RecordError(f"each message in {name} needs a role and text as its content; got {brief(given)}")
    if turn["role"] not in ROLES:
        raise RecordError(f"{name} has the role {brief(turn['role'])}; valid roles: {', '.join(ROLES)}")
    if turn.get("weight", 1) not in (0, 1):
        raise RecordError(f"a message's weight must be 0 or 1, not {brief(turn['weight'])}")
    if not all(isinstance(turn.get(field, ""), str) for field in REASONING_FIELDS):
        raise RecordError(f"a message's reasoning must be text; got {brief(given)}")
    turn["content"], thoughts = _texts_of(content) if isinstance(content, list) else (content or "", "")
    if reasoning or thoughts:
        turn |= dict.fromkeys(REASONING_FIELDS, reasoning if thoughts in reasoning else reasoning + thoughts)
    if not isinstance(calls := turn.pop("tool_calls", []), list):
        raise RecordError(f"tool_calls must be a list, not {brief(calls)}")
    # Some templates take a turn that has the key for a call, even if the list is empty.
    return turn | ({"tool_calls": [_call(call) for call in calls]} if calls else {})


def _texts_of(parts: list[Any]) -> tuple[str, str]:
    """The content and the reasoning in a list of parts."""
    content, reasoning = list[str](), list[str]()
    for given in parts:
        part = _given(given) if isinstance(given, Mapping) else {"text": given}
        kind = str(part.get("type"))
        text = part.get("text", part.get(kind) if kind in (*REASONING_FIELDS, "refusal") else None)
        if not isinstance(text, str):
            raise RecordError(f"only text can be scored, and a message has another kind of part: {brief(parts)}")
        (reasoning if kind in REASONING_FIELDS else content).append(text)
    return (Joined if len(content) > 1 else str)("".join(content)), "".join(reasoning)


def _call(given: Any) -> Record:
    call = _given(given) if isinstance(given, Mapping) else {}
    function = call.get("function") or {key: call.get(key) for key in ("name", "arguments")}
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RecordError(f"each of tool_calls needs a function with a name; got {brief(given)}")
    function = _given(function)
    if not isinstance(function.setdefault("arguments", {}), Mapping | str):
        raise RecordError(f"a call's arguments must be an object or JSON text, not {brief(function['arguments'])}")
    return call | {"type": call.get("type", "function"), "function": function}


def mark(index: int, part: str = "t") -> str:
    """A stand-in for a message's text, which is found only where it was put.

    A real text may be empty, repeat another, or spell a part of the template.
    """
    return f"zq7x{index}{part}x7qz"


def marks_in(value: object) -> set[str]:
    return set(MARK.findall(str(value)))


def marked(turn: Record, index: int) -> Record:
    """The turn, with a mark in place of each thing that it says."""
    probe = dict(turn)
    if turn["content"].strip():
        probe["content"] = mark(index)
    if turn.get("reasoning_content", "").strip():
        probe |= dict.fromkeys(REASONING_FIELDS, mark(index, "r"))
    if calls_of(turn):
        probe["tool_calls"] = [_marked_call(call, index, number) for number, call in enumerate(calls_of(turn))]
    return probe


def all_marked(turns: list[Record]) -> list[Record]:
    return [marked(turn, index) for index, turn in enumerate(turns)]


def _marked_call(call: Record, index: int, number: int) -> Record:
    given, value = call["function"]["arguments"], mark(index, f"a{number}")
    if isinstance(given, str):
        arguments: Record | str = given if given.strip() in ("", "{}") else f'{{"key": "{value}"}}'
    else:
        arguments = {"key": value} if given else {}
    function = {"name": mark(index, f"n{number}"), "arguments": arguments}
    return call | (function if "name" in call else {}) | {"function": function}
