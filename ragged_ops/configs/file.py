"""Config files: one section for each op."""

import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import yaml
from pydantic import ValidationError, model_validator

from ragged_ops.configs.attention import AttentionConfig
from ragged_ops.configs.base import FROM_FILE, UNSTATED, FieldError, OpConfig, StrictModel
from ragged_ops.configs.head import (
    EntropyConfig,
    HeadConfig,
    JSDConfig,
    KLConfig,
    LogProbConfig,
    SampleConfig,
    UnembedConfig,
)
from ragged_ops.configs.layers import ActivationConfig, LinearConfig, NormConfig
from ragged_ops.configs.rotary import RotaryConfig
from ragged_ops.configs.syntax import line_of, parse
from ragged_ops.errors import describe_problem

FORMAT_VERSION = 1
MAX_BYTES = 64 * 1024
SETTINGS = ("backend", "backend_options", "batch_invariant", "logits_dtype")
"""The fields that a host takes from a section. The model and the requests decide the others."""
_LOGGER = logging.getLogger("ragged_ops.configs")


class OpsConfig(StrictModel):
    """The contents of a config file. A section may leave its sizes to the model."""

    version: Literal[1] = 1
    """The file format's version."""
    batch_invariant: bool = False
    """Require it of every op. In a Transformers model, also replace each step of the backbone that lacks it."""
    unembed: UnembedConfig | None = None
    sample: SampleConfig | None = None
    logprob: LogProbConfig | None = None
    entropy: EntropyConfig | None = None
    kl: KLConfig | None = None
    jsd: JSDConfig | None = None
    rotary: RotaryConfig | None = None
    attention: AttentionConfig | None = None
    linear: LinearConfig | None = None
    norm: NormConfig | None = None
    activation: ActivationConfig | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _refuse_newer_formats(cls, data: Any, validate: Callable[[Any], Any]) -> Any:
        # Before any other check: a newer format may well have fields that this one does not know.
        version = str(data.get("version")).strip() if isinstance(data, dict) else ""
        if version.isdecimal() and int(version) > FORMAT_VERSION:
            raise ValueError(
                f"this is format version {version}, but this ragged_ops reads version {FORMAT_VERSION}: upgrade it"
            )
        return validate(data)

    @model_validator(mode="before")
    @classmethod
    def _leave_sizes_to_the_model(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {op: data[op] for op in cls.ops() if isinstance(data.get(op), dict)}
        return data | {op: _unstated_sizes(op) | fields for op, fields in given.items()}

    @model_validator(mode="after")
    def _apply_invariance(self) -> "OpsConfig":
        for op, section in self.sections.items() if self.batch_invariant else ():
            if "batch_invariant" in section.model_fields_set and not section.batch_invariant:
                raise FieldError(f"batch_invariant applies to every op, but {op} switches it off", op)
            vars(self)[op] = section.replace(batch_invariant=True)
        return self

    @classmethod
    def ops(cls) -> dict[str, type[OpConfig]]:
        """The class of each section."""
        sections = {op: field for op, field in cls.model_fields.items() if field.default is None}
        return {op: get_args(field.annotation)[0] for op, field in sections.items()}

    @classmethod
    def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        schema = super().model_json_schema(*args, **kwargs)
        for kind in cls.ops().values():
            schema["$defs"][kind.__name__].pop("required", None)
        return schema

    def settings(self, op: str) -> dict[str, Any]:
        """What this file chooses for an op in a host, as keywords of its functions. Defaults are left out."""
        section = getattr(self, op)
        chosen: dict[str, Any] = section.model_dump(include=set(SETTINGS), exclude_defaults=True) if section else {}
        return chosen | ({"batch_invariant": True} if self.batch_invariant else {})

    def in_the_backbone(self) -> list[str]:
        """The ops that replace steps of a model's layers: those that the file names, and those that fixed bits take."""
        needed = ("attention", "linear", "norm", "activation") if self.batch_invariant else ()
        wanted = {*self.sections, *needed}
        return [op for op, kind in self.ops().items() if op in wanted and not issubclass(kind, HeadConfig)]

    def in_a_host(self) -> list[str]:
        """The ops that a host may run."""
        return list(dict.fromkeys(["sample", "logprob", *self.sections, *self.in_the_backbone()]))

    def for_model(self, op: str, **facts: Any) -> OpConfig:
        """The config of an op in a host, given what the model decides. Facts that the op does not have are ignored."""
        kind = self.ops()[op]
        known = {name: facts[name] for name in facts.keys() & kind.model_fields}
        return kind(**_unstated_sizes(op) | known | self.settings(op))

    @property
    def sections(self) -> dict[str, OpConfig]:
        """The config of each op that the file names."""
        return {name: value for name, value in self if isinstance(value, OpConfig)}


AnyConfig = OpsConfig | Mapping[str, Any] | str | Path | None


def _unstated_sizes(op: str) -> dict[str, Any]:
    return {name: UNSTATED for name, field in OpsConfig.ops()[op].model_fields.items() if field.is_required()}


def as_config(config: AnyConfig, backend: str = "auto", batch_invariant: bool | None = None) -> OpsConfig:
    """What a host was given. A `backend` overrides that of each op over the vocabulary."""
    if isinstance(config, str | Path):
        config = load_config(config)
    ops = OpsConfig.model_validate({} if config is None else dict(config) if isinstance(config, Mapping) else config)
    changes: dict[str, Any] = {} if batch_invariant is None else {"batch_invariant": batch_invariant}
    for op, kind in ops.ops().items():
        fields = getattr(ops, op).model_dump(exclude_unset=True) if op in ops.sections else None
        if fields and batch_invariant is not None:
            changes[op] = fields = fields | {"batch_invariant": batch_invariant}
        if backend != "auto" and issubclass(kind, HeadConfig):
            changes[op] = (fields or {}) | {"backend": backend}
    return ops.replace(**changes) if changes else ops


def load_config(path: str | Path) -> OpsConfig:
    """Read a YAML or JSON config file. A fault in it raises ValueError, with the file, the line and the field."""
    with open(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path}: a config file may have at most {MAX_BYTES // 1024} KiB")
    try:
        data, root = parse(content)
        if isinstance(data, dict) and isinstance(data.get("logprob"), dict) and "top_k" in data["logprob"]:
            place = f"{path}:{line_of(root, ['logprob', 'top_k'])}"
            data["logprob"] = migrate_logprob(data["logprob"], place)
            _LOGGER.warning("%s: logprob.top_k cuts nothing, and is read as top_logprobs: rename it.", place)
        config = OpsConfig.model_validate({} if data is None else data, context=FROM_FILE)
    except yaml.MarkedYAMLError as error:
        mark: Any = error.problem_mark
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise ValueError(f"{path}:{mark.line + 1}: {cause}\n{mark.get_snippet()}") from None
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{path}: not UTF-8 text: {error.reason} at position {error.position}") from None
    except ValidationError as error:
        problems = (f"{path}:{line_of(root, _place(each))}: {describe_problem(each)}" for each in error.errors())
        raise ValueError("\n".join(problems)) from None
    if not (config.sections or "batch_invariant" in config.model_fields_set):
        raise ValueError(f"{path}: no op is configured; valid sections: {', '.join(config.ops())}")
    return config


def migrate_logprob(stored: dict[str, Any], place: str) -> dict[str, Any]:
    """Log-prob's fields as a file holds them, under today's names. Older files have `top_k` for `top_logprobs`."""
    fields = dict(stored)
    count = fields.pop("top_k", None)
    if _is_unset(count):
        return fields
    if not _is_unset(other := fields.get("top_logprobs")) and str(other) != str(count):
        raise ValueError(f"{place}: top_k is read as top_logprobs, and the two differ: give only top_logprobs")
    return fields | {"top_logprobs": count}


def _is_unset(count: Any) -> bool:
    return count is None or str(count).strip() in ("", "0", "0.0")


def _place(problem: Any) -> list[str | int]:
    """The keys that lead to a problem, down to the field that a FieldError names."""
    field = getattr(problem.get("ctx", {}).get("error"), "field", None)
    return [*problem["loc"], field] if field else [*problem["loc"]]


def dump_config(config: OpsConfig, path: Path) -> None:
    """Write the fields that were set, as JSON if the name ends in .json and otherwise as YAML."""
    data = {"version": config.version} | config.model_dump(mode="json", exclude_unset=True)
    text = json.dumps(data, indent=2) + "\n" if path.suffix == ".json" else yaml.safe_dump(data, sort_keys=False)
    path.write_text(text, encoding="utf-8")
