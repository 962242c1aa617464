"""A chat template as a function of the messages alone: the same on any day, and fed the spelling that it reads."""

import json
import re
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from itertools import product
from reprlib import repr as brief
from typing import Any

from ragged_ops.scoring.encoding.chat.messages import MARK, REASONING_FIELDS, all_marked, calls_of, marks_in, parsed
from ragged_ops.scoring.records import Record, RecordError

DEFAULT_DATE = "2024-07-26"
MAX_PROBES = 64
"""How many renderings of marks are remembered. Records of one shape share them."""

# Transformers hands a template only data, so the clock is replaced by a macro that looks each code up.
_STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{% set now = namespace(text=format) %}"
    "{% for code, value in stopped_clock %}{% set now.text = now.text.replace(code, value) %}{% endfor %}"
    "{{ now.text }}{% endmacro %}\n"
)
_PYTHON_SPELLING = re.compile(rf"'(key|text)': '{MARK.pattern}'")
"""What a template that expects text makes of an object or a list."""
_DATE_CODES = [f"%{flag}{letter}" for letter in "aAbBcCdDeFGhHIjmMpRSTuUVwWxXyYzZf" for flag in ("", "-")]


@dataclass(frozen=True)
class Template:
    """A tokenizer's template, with one record's variables."""

    tokenizer: Any
    source: str
    variables: Record
    probes: dict[str, str]
    has_date: bool = False
    """Whether the record gave the date."""
    content_as_parts: bool = False
    arguments_as_text: bool = False

    @classmethod
    def of(cls, tokenizer: Any, variables: Record, probes: dict[str, str]) -> "Template":
        if not tokenizer.chat_template:
            raise RecordError("this model's tokenizer has no chat template: give text or token ids, not messages")
        try:
            source = tokenizer.get_chat_template(tools=variables.get("tools"))
        except ValueError as error:
            raise RecordError(str(error)) from error
        variables, has_date = dict(variables), "strftime_now" in variables
        date = variables.pop("strftime_now", DEFAULT_DATE)
        if "strftime_now" in source:
            source, variables["stopped_clock"] = _STOPPED_CLOCK + source, _date_codes(str(date))
        return cls(tokenizer, source, variables, probes, has_date)

    def suited_to(self, turns: list[Record]) -> "Template":
        """With the first spelling of content and arguments in which the template prints the most of these turns."""
        probe = all_marked(turns)
        wanted = marks_in([(turn["content"], calls_of(turn)) for turn in probe])
        best, most = self, -1
        for as_parts, as_text in product((False, True), (False, True) if any(map(calls_of, turns)) else (False,)):
            template = replace(self, content_as_parts=as_parts, arguments_as_text=as_text)
            try:
                text = template.probe(probe, ask=turns[-1]["role"] != "assistant")
            except RecordError:
                continue
            if (count := len(wanted & marks_in(_PYTHON_SPELLING.sub("", text)))) > most:
                best, most = template, count
            if most == len(wanted):
                break
        return best

    def render(self, turns: list[Record], ask: bool = False, **options: bool) -> str:
        """With `ask`, the text goes on to ask for the assistant's next turn."""
        messages = [self._spelt(turn) for turn in turns]
        settings = {"chat_template": self.source, "tokenize": False, "add_generation_prompt": ask}
        try:
            text = self.tokenizer.apply_chat_template(messages, **settings, **self.variables, **options)
        except Exception as error:  # a template is a program, and fails as it likes
            raise RecordError(f"the chat template refused these messages: {error}") from error
        return str(text)

    def probe(self, turns: list[Record], ask: bool = False) -> str:
        """`render`, for turns of marks."""
        key = repr((hash(self.source), self.variables, self.content_as_parts, self.arguments_as_text, turns, ask))
        if key not in self.probes:
            if len(self.probes) >= MAX_PROBES:
                self.probes.clear()
            self.probes[key] = self.render(turns, ask)
        return self.probes[key]

    def leaves_out_context(self, turns: list[Record]) -> bool:
        """Whether the prompt after these turns lacks a message, a call or a tool. Old reasoning is meant to go."""
        probe = all_marked(turns)
        text = self.probe(probe, ask=True)
        said = [{key: value for key, value in turn.items() if key not in REASONING_FIELDS} for turn in probe]
        tools = [tool.get("function", tool) for tool in self.variables.get("tools") or () if isinstance(tool, dict)]
        names = [str(tool.get("name") or "") for tool in tools if isinstance(tool, dict)]
        return bool(marks_in(said) - marks_in(text)) or any(name not in text for name in names)

    def assumes_date(self, turns: list[Record]) -> bool:
        """Whether the prompt after these turns shows the default date."""
        if self.has_date or "stopped_clock" not in self.variables:
            return False
        later = replace(self, variables=self.variables | {"stopped_clock": _date_codes("2025-03-01")})
        return later.probe(probe := all_marked(turns), ask=True) != self.probe(probe, ask=True)

    def _spelt(self, turn: Record) -> Record:
        message = {key: value for key, value in turn.items() if key != "weight"}
        if self.content_as_parts:
            message["content"] = [{"type": "text", "text": turn["content"]}]
        if calls_of(turn):
            message["tool_calls"] = [self._spelt_call(call) for call in calls_of(turn)]
        return message

    def _spelt_call(self, call: Record) -> Record:
        arguments = call["function"]["arguments"]
        if not self.arguments_as_text:
            arguments = parsed(arguments)
        elif not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        spelt = {"arguments": arguments}
        return call | (spelt if "name" in call else {}) | {"function": call["function"] | spelt}


@lru_cache(maxsize=MAX_PROBES)
def _date_codes(date: str) -> list[tuple[str, str]]:
    try:
        moment = datetime.fromisoformat(date)
    except ValueError as error:
        raise RecordError(f"strftime_now must be a date such as {DEFAULT_DATE}, not {brief(date)}") from error
    padded = {code: moment.strftime(code.replace("-", "")) for code in _DATE_CODES}
    return [(code, text.lstrip("0 ") or "0" if "-" in code else text) for code, text in padded.items()]
