"""A key that looks as if it changes what is scored is read, or the record is an error that names it."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ragged_ops.scoring.layouts.example import Example
from ragged_ops.scoring.layouts.paths import plain, spelled
from ragged_ops.scoring.layouts.values import Source, texts_in
from ragged_ops.scoring.records import RecordError

_OF_A_RECORD = re.compile(  # names as `plain` spells them, grouped by kind
    "(?P<system>system|(system|sys|developer)(prompt|message|msg|instructions?))"
    "|(?P<prompt>instructions?|input|context|documents|(chat|conversation)?history|promptmessages|prefill"
    "|(assistant|response)prefix|reasoning(content)?|thinking)"
    "|(?P<question>prompt|question|query|problem)"
    "|(?P<completion>(chosen|rejected|(non)?preferred)(messages|responses?|completion|output|answer|text)?)"
    "|(?P<loss_mask>(?!prompt|.*attention).*masks?)"
    "|(?P<variable>chattemplate|enablethinking|reasoningeffort)"
    "|(?P<tools>(rejected|available)tools|tool(schemas?|definitions))"
)
_ADVICE = {
    "prompt": "Build the prompt with --prompt-template",
    "question": "Name a prompt and a completion with --field",
    "variable": "Move it into chat_template_kwargs",
}
_SWITCH = re.compile("(step)?loss(mask|scale|weight)?|train(ing|able|on)?|weight")
_OF_A_TURN = re.compile(f"{_SWITCH.pattern}|.*mask(s|ed)?|train.*details?|thoughts?|(image|video|audio)s?")


def refuse_unread(record: Source, examples: list[Example], asked: set[str], is_read: Callable[[str], bool]) -> None:
    """`asked` are the fields that the user named. `is_read` is slow, so it is the last test."""
    for key, value in record.items():
        kind = value is not None and (match := _OF_A_RECORD.fullmatch(plain(str(key)))) and match.lastgroup
        if kind and _would_matter(kind, key, spelled(value), examples, asked) and not is_read(key):
            raise _unread(key, key, _ADVICE.get(kind, f"Name it with --field {kind}=PATH"))


def _would_matter(kind: str, key: str, value: Any, examples: list[Example], asked: set[str]) -> bool:
    """Not if the examples hold it already, or if ids or the user's own choice have settled what it could change."""
    first = examples[0]
    if kind == "loss_mask":
        return isinstance(value, list) and 0 in value and first.loss_mask is None
    if kind in ("tools", "variable"):
        given = first.chat.get("tools" if kind == "tools" else "chat_template_kwargs") or {}
        return bool(first.chat) and value not in (None, "", [], given) and key not in given
    settled = {
        "prompt": "template" in asked,
        "question": first.prompt is not None or isinstance(first.completion, list) or asked,
        "completion": len(examples) > 1 or asked & {"completion", "completion_ids", "messages"},
    }
    if settled.get(kind) or "text" in asked or isinstance(first.prompt or first.completion, tuple):
        return False
    held = "\n".join(texts_in([[each.prompt, each.completion] for each in examples]))
    return any(text.strip() not in held for text in texts_in(value))


def read_turn(given: Any, ignored: Collection[str]) -> Any:
    """The turn with a `weight` of 0 if some trainer's switch makes it context, and with each part's `text`."""
    if not isinstance(given, Mapping):
        return given
    turn = {key: value for key, value in given.items() if key != "weight" or key not in ignored}
    parts = turn["content"] if isinstance(turn.get("content"), list) else []
    for holder in (turn, *(part for part in parts if isinstance(part, Mapping) and part.get("type") == "text")):
        for key, value in list(holder.items()):
            if value is None or not _OF_A_TURN.fullmatch(name := plain(str(key))) or name in ignored:
                continue
            if _SWITCH.fullmatch(name) and holder is turn and (value == 0 or key == "weight"):
                turn["weight"] = 0 if turn.get("weight") == 0 else value
            elif value != 1 if _SWITCH.fullmatch(name) else value or name == "mask":
                raise _unread(f"a turn's {key}", key, "Only whole turns of text are scored; weight 0 leaves one out")
    return turn | {"content": list(map(_with_text, parts))} if parts else turn


def _with_text(part: Any) -> Any:
    """LLaMA-Factory keeps it under `value`."""
    is_text = isinstance(part, Mapping) and part.get("type") in ("text", "reasoning") and part.get("text") is None
    return {**part, "text": part["value"]} if is_text and "value" in part else part


def _unread(what: str, key: str, advice: str) -> RecordError:
    return RecordError(f"{what} may change what is scored, but is not read. {advice}, or say --field ignore={key}")
