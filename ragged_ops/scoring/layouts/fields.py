"""A record as some tool saved it -> an example for each of its completions."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from reprlib import repr as brief
from typing import Any

from ragged_ops.scoring.layouts.datasets import pair_keys
from ragged_ops.scoring.layouts.example import Example
from ragged_ops.scoring.layouts.paths import Several, find, plain, roots
from ragged_ops.scoring.layouts.presets import BARE_REPLY, DEFAULT, PRESETS, Preset, preset_of
from ragged_ops.scoring.layouts.prompts import PromptTemplate, Requests
from ragged_ops.scoring.layouts.shapes import SHAPES, example_of, shape_of, typed
from ragged_ops.scoring.layouts.trainers import SAME_NAME
from ragged_ops.scoring.layouts.unread import refuse_unread
from ragged_ops.scoring.layouts.values import Source, Values, attempt, refuse
from ragged_ops.scoring.records import Entry, Record, RecordError, size_of

FIELDS = (*SAME_NAME, "system", "loss_mask", "prompt_mask", "length", "prompt_length", "ignore")
"""What `--field` may name."""
_PROMPTS = {"prompt", "prompt_ids", "plain_prompt", "stripped"}
_COMPLETIONS = {"completion", "completion_ids", "plain_completion", "ends_after", "label"}
_WHOLES = {"messages", "text", "token_ids"}
_EXPECTED = "prompt_ids and completion_ids, token_ids and loss_mask, prompt and completion, messages, or text"
_MEDIA = "images|image|videos|video|audios|audio"


class Fields:
    """Reads records by a preset, with `paths` in place of its own. With no preset, each record's keys choose one."""

    def __init__(
        self,
        preset: str | None = None,
        paths: Mapping[str, str] | None = None,
        *,
        prompt_template: str | None = None,
        chat: bool = False,
        requests: Iterable[Any] | None = None,
    ) -> None:
        if preset is not None and preset not in PRESETS:
            raise ValueError(f"unknown preset {preset!r}; valid presets: {', '.join(PRESETS)}")
        self.preset, self.paths, self._chat = preset, dict(paths or {}), chat
        for name, path in self.paths.items():
            if name not in FIELDS:
                raise ValueError(f"unknown field {name!r}; valid fields: {', '.join(FIELDS)}")
            if not isinstance(path, str) or not path.strip():
                raise ValueError(f"the field {name} needs a path, such as {name}=a.b")
        self._ignored = {plain(key) for key in self.paths.get("ignore", "").split(",")} - {""}
        self._wanted = {name: path for name, path in self.paths.items() if name != "ignore"}
        if prompt_template is not None and (rivals := self.paths.keys() & (_PROMPTS | _WHOLES)):
            raise ValueError(f"a prompt template and the field {min(rivals)} both give the prompt: choose one")
        self._template = None if prompt_template is None else PromptTemplate(prompt_template)
        self._requests = None if requests is None else Requests(requests)
        # A field that was asked for must not lose to one that merely has the usual name.
        self._asked = {*self._wanted, *(["prompt", "template"] if self._template else [])}
        self._unread = _PROMPTS | _WHOLES if self._asked & _PROMPTS else set()
        self._unread |= _COMPLETIONS | _WHOLES if self._asked & (_COMPLETIONS | _WHOLES) else set()
        self._unread |= {"prompt"} if "text" in self._asked else set()
        self._named = {*chain(*map(roots, self._wanted.values()), self._template.names if self._template else ())}
        self._unread |= {"system"} if {"system", "systemprompt"} & {*map(plain, self._named)} else set()
        named = [path for name, path in self.paths.items() if name in _COMPLETIONS | _WHOLES]
        self._labels = [part.strip() for part in named[0].split(",")] if named and "," in named[0] else []

    @property
    def settings(self) -> Record:
        """All that decides what is read, for a job file. What is not in use is None, as if an older one lacked it."""
        return {
            "preset": self.preset,
            "fields": self.paths,
            "prompt_template": self._template and self._template.source,
            "chat": self._chat or None,
            "requests": self._requests and self._requests.digest,
        }

    @property
    def columns(self) -> set[str]:
        """The top-level fields by which to know a table's header."""
        return self._named.union(*(preset.columns.split() for preset in (*PRESETS.values(), BARE_REPLY)))

    def examples(self, entry: Entry) -> list[Example]:
        """One for each completion, and at least one."""
        return self._split(entry)[0]

    def apply(
        self, score: Callable[[Iterable[list[Example]]], Iterator[Record | str]], entries: Iterable[Entry]
    ) -> Iterator[Record]:
        """Each record with what `score` gives its completions, which is scores or an error.

        The scores are in a list if the record is of a kind that has several.
        """
        waiting: deque[tuple[Entry, int, bool]] = deque()

        def examples() -> Iterator[list[Example]]:
            for entry in entries:
                parts, several = self._split(entry)
                waiting.append((entry, len(parts), several))
                yield parts

        outcomes = score(examples())
        for first in outcomes:
            entry, count, several = waiting.popleft()
            group = [first, *islice(outcomes, count - 1)]
            scores = [None if isinstance(each, str) else each for each in group]
            error = "; ".join(each for each in group if isinstance(each, str))
            yield entry.scored(scores if several else scores[0], error)

    def _split(self, entry: Entry) -> tuple[list[Example], bool]:
        size = size_of(entry.record)
        try:
            if entry.error:
                raise entry.error
            record = self._requests.joined(entry.values) if self._requests else entry.values
            record = {key: value for key, value in record.items() if plain(str(key)) not in self._ignored}
            preset, examples, several = self._examples(entry.place, record, size)

            def is_read(key: str) -> bool:
                """Whether the record gives other examples without it, so no layout has to list what it reads."""
                without = attempt(self._examples, entry.place, {**record, key: None}, size)
                return isinstance(without, RecordError) or _sound(without[1]) != _sound(examples)

            if sound := _sound(examples):
                refuse_unread(record, sound, self._asked, is_read)
            unlabelled = len(examples) == 2 and not examples[0].label
            if unlabelled and (keys := pair_keys(entry.record)) and not any(map(is_read, keys)):
                # The summary would take them for the pair that stands beside them.
                examples = [replace(each, label=f"completion {number}") for number, each in enumerate(examples, 1)]
        except RecordError as error:
            return [Example(entry.place, error, size=size)], False
        return preset.together(examples), several

    def _examples(self, where: str, record: Source, size: int) -> tuple[Preset, list[Example], bool]:
        preset, values = self._read(record)
        counts = {name: len(value) for name, value in values.items() if isinstance(value, Several)}
        if len(set(counts.values())) > 1:
            raise RecordError(f"its fields disagree on the number of completions: {counts}")
        examples, count = [], max(counts.values(), default=1)
        for index in range(count):
            own = typed({name: value[index] if name in counts else value for name, value in values.items()})
            place = f"{where}, completion {index + 1}" if count > 1 else where
            label = self._labels[index] if count == len(self._labels) else own.get("label")
            examples.append(replace(self._example(place, record, own, preset), size=size // count, label=label))
        return preset, examples, count > 1 or (bool(counts) and not preset.wrapped)

    def _read(self, record: Source) -> tuple[Preset, Values]:
        """By the first preset that knows the record, unless our own fields give a shape that is preferred."""
        asked = {name: find(record, path) for name, path in self._wanted.items()}
        if absent := [f"{name}={self.paths[name]}" for name, value in asked.items() if value is None]:
            raise RecordError(f"nothing is at {absent[0]}; {_found(record)}")
        if self._template:
            asked["prompt"] = self._template(record)

        def read(preset: Preset) -> Values:
            usual = {name: value for name, value in preset.read(record).items() if name not in self._unread}
            if asked.keys() & (_COMPLETIONS | _WHOLES):
                # The layout's own completions are not read, so what they all share no longer goes in step with them.
                usual = {name: _shared(value) for name, value in usual.items()}
            return {name: value for name, value in (usual | asked).items() if value is not None}

        if self.preset:
            return PRESETS[self.preset], read(PRESETS[self.preset])
        own = read(DEFAULT)
        preset, shape = preset_of(record), shape_of(typed(own))
        if preset is DEFAULT or shape in preset.defers_to:
            return DEFAULT, own
        try:
            theirs = read(preset)
        except RecordError:
            if shape in (None, ("text",), ("messages",)):  # which may be no more than the request that failed
                raise
            return DEFAULT, own
        is_better = SHAPES.index(shape or SHAPES[-1]) < SHAPES.index(shape_of(typed(theirs)) or SHAPES[-1])
        return (DEFAULT, own) if is_better else (preset, theirs)

    def _example(self, place: str, record: Source, values: Values, preset: Preset) -> Example:
        try:
            if (shape := shape_of(values)) is None:
                raise _no_shape(record, values, preset)
            example = example_of(place, values | {"ignore": self._ignored}, shape, self._chat)
            if example.chat and not self._asked & (_PROMPTS | _WHOLES):
                refuse(record, _MEDIA, "only text can be scored. If the model never saw it, say --field ignore=KEY")
        except RecordError as error:
            return Example(place, error)
        return example


def parse_paths(assignments: Iterable[str] | None) -> dict[str, str]:
    """From the command line's `NAME=PATH`."""
    pairs = [(name.strip(), path) for name, _, path in (each.partition("=") for each in assignments or ())]
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a field is given twice; join its paths with commas, as in completion=a,b or ignore=a,b")
    return dict(pairs)


def _sound(examples: list[Example]) -> list[Example]:
    return [each for each in examples if not each.error]


def _shared(value: Any) -> Any:
    return value[0] if isinstance(value, Several) and all(each == value[0] for each in value) else value


def _found(record: Source) -> str:
    names = [brief(name) + (" (null)" if value is None else "") for name, value in record.items()]
    return f"found {', '.join(names[:20])}" if names else "found no values"


def _no_shape(record: Source, values: Values, preset: Preset) -> RecordError:
    if "token_ids" in values:
        name = "input_ids" if preset is PRESETS["tokenized"] else "token_ids"
        return RecordError(
            f"nothing says which of {name} to score; {_found(record)}. Name a field with --field loss_mask=PATH or "
            f"--field prompt_length=PATH, or score them all with --field loss_mask={name}"
        )
    if preset is DEFAULT:
        return RecordError(f"expected {_EXPECTED}; {_found(record)}. {preset.advice}")
    if values.keys() & {"prompt", "prompt_ids"}:
        return RecordError(f"there is no completion; {_found(record)}. Name one with --field completion=PATH")
    return RecordError(f"there is no prompt; {_found(record)}. {preset.advice}")
