"""Records in, scored records out."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from ragged_ops.configs import LogProbConfig, OpConfig, OpsConfig
from ragged_ops.configs.base import UNSTATED
from ragged_ops.configs.file import SETTINGS, AnyConfig, as_config
from ragged_ops.models.profile import Profile
from ragged_ops.scoring.encoding.sequence import Tokens
from ragged_ops.scoring.encoding.tokens import Encoder
from ragged_ops.scoring.layouts.example import Example
from ragged_ops.scoring.layouts.fields import Fields
from ragged_ops.scoring.layouts.values import attempt
from ragged_ops.scoring.records import Entry, Record, RecordError, entries_of
from ragged_ops.scoring.running.identity import Watch, describe_model
from ragged_ops.scoring.running.loading import load_model, load_tokenizer
from ragged_ops.scoring.running.model import Backbone, ScoringHead
from ragged_ops.scoring.running.reference import BASE, COLUMNS, Reference, require_one_tokenizer
from ragged_ops.scoring.running.results import Result
from ragged_ops.scoring.running.runner import Cutter, Runner

OF_THE_MODEL = ("vocab_size", "model_dim", "norm", "logit_scale", "softcap", "dtype")


class Scorer:
    """Scores records with a Transformers causal LM. The model is left as it was found.

    `config` is a config file, or its contents, whose sections for `logprob` and layers choose backends and options;
    `backend` and `temperature` override its `logprob`. `max_batch_tokens` bounds a forward pass, and
    `reorder_window` the records that are read ahead to find shared prompts. A record longer than the model's
    context, or than `max_length`, is an error unless `sliding_windows` or their `stride` is set. `top_k` adds each
    token's likeliest alternatives. `reference` is a model with the same tokenizer to compare with, or "base" for this
    one less its adapter.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        config: AnyConfig = None,
        backend: str | None = None,
        temperature: float | None = None,
        max_batch_tokens: int | None = None,
        reorder_window: int = 1024,
        max_length: int | None = None,
        sliding_windows: bool = False,
        stride: int | None = None,
        top_k: int | None = None,
        reference: Any = None,
    ) -> None:
        if max_batch_tokens is None:
            max_batch_tokens = 2048 if model.device.type == "cpu" else 16_384
        _require_at_least(1, max_batch_tokens=max_batch_tokens, reorder_window=reorder_window, stride=stride)
        _require_at_least(2, max_length=max_length)
        self.model, self.tokenizer = model, tokenizer
        ops = as_config(config)

        def backbone_of(model: Any) -> Backbone:
            return Backbone(model, Profile(logging.getLogger("ragged_ops.scoring"), ops))

        backbone = backbone_of(model)
        chosen = _logprob_settings(ops, backend=backend, temperature=temperature, top_logprobs=top_k)
        self.head, say = ScoringHead(backbone, chosen), backbone.profile.say
        _say_what_differs(ops.logprob, [self.config], say)
        _say_what_differs(ops.attention, list(backbone.profile.attention_configs), say)
        second = None if reference is None else Reference(reference, self.head, tokenizer, backbone_of)
        self.runner = Runner(backbone, max_batch_tokens, reorder_window, second)
        self.windows = {"max_length": max_length, "sliding_windows": sliding_windows, "stride": stride}
        self._encode = Encoder(tokenizer, max_length)
        self._cut = Cutter([backbone, *([second.backbone] if second else [])], max_length, sliding_windows, stride)

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | Path,
        *,
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        tokenizer: str | Path | None = None,
        reference: str | Path | None = None,
        **options: Any,
    ) -> "Scorer":
        """Load a model and its tokenizer. On a CPU, the default device, it runs in float32 unless told otherwise.

        `tokenizer` names another in place of its own, and `reference` a second model, or is "base".
        """
        ops = as_config(options.pop("config", None))
        if ops.logprob:
            dtype = dtype or (ops.logprob.dtype if "dtype" in ops.logprob.model_fields_set else None)
            device = device or ops.logprob.device
        source = {"revision": revision, "trust_remote_code": trust_remote_code}
        model = load_model(name_or_path, dtype, device or "cpu", **source)
        if not tokenizer:
            own = load_tokenizer(name_or_path, **source)
        elif (own := load_tokenizer(tokenizer, trust_remote_code=trust_remote_code)) is None:
            raise ValueError(f"{str(tokenizer)!r} holds no tokenizer")
        if reference is not None and reference != BASE:
            require_one_tokenizer(own, load_tokenizer(reference, trust_remote_code=trust_remote_code))
            reference = load_model(reference, model.dtype, model.device, trust_remote_code=trust_remote_code)
        return cls(model, own, config=ops, reference=reference, **options)

    @property
    def backend(self) -> str:
        """The name of the log-prob backend."""
        return str(self.head.op.backend)

    @property
    def config(self) -> LogProbConfig:
        """The log-prob op's config. Its `model_dim` is None if the head could not be fused."""
        return self.head.config

    def score(
        self,
        records: Iterable[Mapping[str, Any] | Entry],
        *,
        preset: str | None = None,
        fields: Mapping[str, str] | None = None,
        prompt_template: str | None = None,
        chat: bool = False,
        requests: Iterable[Mapping[str, Any]] | None = None,
    ) -> Iterator[Record]:
        """Each record with its `scores`, lazily and in order. A bad record gets None, and an `error`.

        `preset` names the tool that saved the records, and `fields` gives paths, such as `{"completion": "a.b"}`.
        `prompt_template` is Jinja that builds the prompt from a record's fields, and `chat` sends a text prompt as a
        user's message. `requests` are those of a batch, joined to its replies by `custom_id`.
        If the model changes before all the results are read, reading on raises a RuntimeError.
        """
        layout = Fields(preset, fields, prompt_template=prompt_template, chat=chat, requests=requests)
        return layout.apply(partial(self.outcomes, watch=self.runner.watch(self.tokenizer)), entries_of(records))

    def rows(self, records: Iterable[Mapping[str, Any] | Entry], layout: Fields | None = None) -> Iterator[Result]:
        """Like `score`, but stops before the head, to try several on one run of the backbone.

        The columns are `"targets"` and `"rows"`: hidden states for `head.weights`, or logits if there are none.
        """
        examples = chain.from_iterable(map((layout or Fields()).examples, entries_of(records)))
        results = (self._prepare(each, attempt(self._encode.as_sampled, each)) for each in examples)
        watch = self.runner.watch(self.tokenizer)
        return self.runner.run(results, lambda logits, targets: {"rows": logits.inputs, "targets": targets}, watch)

    def outcomes(self, records: Iterable[list[Example]], watch: Watch) -> Iterator[Record | str]:
        """The scores, or the error, of each example of each record."""
        results = chain.from_iterable(map(self._prepare, examples, self._encode(examples)) for examples in records)
        for result in self.runner.run(results, self.head, watch):
            for whose, name in (("model", "token_logprobs"), ("reference", "token_reference_logprobs")):
                if not result.error and name in result.columns and result.columns[name].isnan().any():
                    result.error = RecordError(f"the {whose}'s logits are NaN in {self.config.dtype}")
            if result.error:
                yield f"{result.example.place}: {result.error}"
            else:
                yield result.scores([*self.head.columns, *(COLUMNS if self.runner.reference else ())], self.tokenizer)

    def describe(self) -> Record:
        """What the scores are made from, as a job file records it: digests of the models, and the options.

        What the model decides of its head is left to the model's digest.
        """
        reference = self.runner.reference
        return {
            "model": describe_model(self.model, self.tokenizer),
            **({"reference": describe_model(reference.model, None)} if reference and not reference.is_base else {}),
            "options": self.windows
            | self.config.model_dump(mode="json", exclude={"device", *OF_THE_MODEL})
            | {"reference": reference and ("base" if reference.is_base else "a second model")},
        }

    def _prepare(self, example: Example, tokens: Tokens | RecordError) -> Result:
        try:
            if isinstance(tokens, RecordError):
                raise tokens
            return Result(example, tokens, pieces=self._cut(tokens))
        except RecordError as error:
            return Result(example, error=error)


def _require_at_least(least: int, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None and (not isinstance(value, int) or value < least):
            raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}")


def _logprob_settings(ops: OpsConfig, **overrides: Any) -> dict[str, Any]:
    """The fields of `LogProbConfig` that the user chose. An override of None is no choice."""
    settings = ops.logprob.model_dump(exclude={*OF_THE_MODEL, "device", "ignore_index"}) if ops.logprob else {}
    settings |= ops.settings("logprob")
    settings |= {name: value for name, value in overrides.items() if value is not None}
    return settings | {"outputs": tuple(dict.fromkeys(["entropy", *settings.get("outputs", ())]))}


def _say_what_differs(given: OpConfig | None, used: Sequence[OpConfig], say: Callable[[str], None]) -> None:
    """A config file cannot change what the model computes; say so where it seems to try."""
    if given is None or not used:
        return
    section = "logprob" if isinstance(given, LogProbConfig) else "attention"
    of_the_model = OF_THE_MODEL if section == "logprob" else set(type(given).model_fields) - {*SETTINGS, "device"}
    differences = [
        f"{name} is {getattr(used[0], name)}, not {getattr(given, name)}"
        for name in sorted(given.model_fields_set & set(of_the_model))
        if getattr(given, name) != UNSTATED and all(getattr(config, name) != getattr(given, name) for config in used)
    ]
    if differences:
        say(f"the model overrides the config's {section} section: {'; '.join(differences)}.")
