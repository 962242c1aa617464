"""What scores are made from, so that one output never mixes two models or two readings of its input.

A job file keeps digests of it beside the output. A running call watches a cheaper stamp.
"""

import hashlib
import json
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ragged_ops.configs import LogProbConfig
from ragged_ops.configs.file import migrate_logprob
from ragged_ops.scoring.records import Record

if TYPE_CHECKING:
    from torch import Tensor

VERSION = 1
CHUNK = 1 << 24
SAMPLED = 64
"""A stamp holds about this many numbers of each weight."""
ADAPTER_STATE = ("scaling", "_active_adapter", "_disable_adapters", "merged_adapters")
"""What peft's layers keep outside their weights."""
ADAPTER_LABELS = ("base_model_name_or_path", "revision", "peft_version", "inference_mode", "auto_mapping")


def job_file(output: Path) -> Path:
    return output.with_name(f"{output.name}.job.json")


def load_job(output: Path) -> Record | None:
    try:
        job = json.loads(job_file(output).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if not isinstance(job, dict):
        return None
    if isinstance(job.get("options"), dict):
        job["options"] = migrate_logprob(job["options"], str(job_file(output)))
    return job


def save_job(output: Path, job: Record) -> None:
    job_file(output).write_text(json.dumps({"version": VERSION} | job, indent=2) + "\n")


def changes(saved: Record, job: Record) -> list[str]:
    """How the sections that `job` has differ from those of the saved job. A model's name is only a label."""
    if saved.get("version") != VERSION:
        return [f"its job file has version {saved.get('version')}, and this ragged_ops resumes version {VERSION}"]
    found = []
    if "input" in job and (job["input"]["content"] is None) != (saved.get("input") == {"content": None}):
        return [f"it was started from a {'stream' if job['input']['content'] else 'file'}: give its input that way"]
    for section, facts in json.loads(json.dumps(job)).items():
        before = saved[section] if isinstance(saved.get(section), dict) else {}
        for name, value in facts.items() if isinstance(facts, dict) else ():
            if section == "options" and (was := before.get(name, _default(name))) != value:
                found.append(f"{name} was {was}, and is now {value}")
            # An earlier release kept fewer digests. Ids that were scored without a tokenizer need none now.
            elif section != "options" and before.get(name, value) not in (value, _digest(None)):
                found.append(f"the {section}'s {name} changed" + ", or their dtype did" * (name == "weights"))
    return found


@cache
def release() -> str:
    """A digest of the package's source, since a change anywhere may change a score. A wheel has no C++ source."""
    sources = sorted(path for path in Path(__file__).parents[2].rglob("*") if path.suffix in (".py", ".cpp", ".h"))
    versions = []
    with suppress(metadata.PackageNotFoundError):
        versions.append(metadata.version("ragged_ops"))
    return _digest([*versions, *(zlib.crc32(path.read_bytes()) for path in sources)])


def _default(option: str) -> Any:
    """What an option was for a job that began before there was such an option."""
    field = LogProbConfig.model_fields.get(option)
    return None if field is None else json.loads(json.dumps(field.get_default(call_default_factory=True), default=str))


def describe_model(model: Any, tokenizer: Any) -> Record:
    """From what was loaded, since a name or a directory may come to hold another checkpoint."""
    config = json.loads(model.config.to_json_string())
    config.pop("transformers_version", None)
    words = special = None
    if tokenizer is not None:
        core = getattr(tokenizer, "backend_tokenizer", None)
        words = [core.to_str() if core else tokenizer.get_vocab(), tokenizer.chat_template]
        special = [tokenizer.special_tokens_map, tokenizer.split_special_tokens]
    adapters = [
        {name: value for name, value in each.to_dict().items() if name not in ADAPTER_LABELS}
        for each in getattr(model, "peft_config", {}).values()
    ]
    return {
        "weights": _checksum(model.parameters()),
        "buffers": _checksum(_saved_buffers(model)),
        "config": _digest(config),
        "adapters": _digest([adapters, _adapter_state(model)]),
        "tokenizer": _digest(words),
        "special tokens": _digest(special),
    }


class Watch:
    """Entering it raises if a model or the tokenizer has changed since it was made, or was last left."""

    def __init__(self, models: list[Any], tokenizer: Any = None) -> None:
        self._models, self._tokenizer = models, tokenizer
        self._stamps = self._now()

    def _now(self) -> list[object]:
        words = self._tokenizer
        return [*map(_stamp, self._models), words is None or str((words.chat_template, words.special_tokens_map))]

    def __enter__(self) -> None:
        if self._now() != self._stamps:
            raise RuntimeError(
                "the model changed between the call and the reading of its results, which would mix two models. "
                "Read them first, as with list(scorer.score(records))"
            )

    def __exit__(self, *_: object) -> None:
        self._stamps = self._now()  # some models rewrite a weight in their own forward


def _stamp(model: Any) -> object:
    """Differs once the model has been trained, loaded into or switched. It is cheap enough to take for every pack.

    A write through `.data` leaves no version behind, so a sample of each weight's numbers is part of it.
    """
    import torch

    from ragged_ops.models.profile import fingerprint

    tensors, samples = [*model.parameters(), *_saved_buffers(model)], defaultdict(list)
    for data in (tensor.data for tensor in tensors):
        if type(data) is torch.Tensor and not data.is_meta and data.is_contiguous():
            samples[data.device, data.dtype].append(data.view(-1)[:: data.numel() // SAMPLED | 1])
    versions = [tensor._version for tensor in tensors if not tensor.is_inference()]
    return fingerprint(model), versions, _checksum(map(torch.cat, samples.values())), _adapter_state(model)


def _saved_buffers(model: Any) -> Iterator["Tensor"]:
    """The others follow from the config, and some change with each sequence's length."""
    for module in model.modules():
        unsaved = module._non_persistent_buffers_set
        yield from (each for name, each in module._buffers.items() if each is not None and name not in unsaved)


def _adapter_state(model: Any) -> list[str]:
    return [str(vars(module)[key]) for module in model.modules() for key in ADAPTER_STATE if key in vars(module)]


def _checksum(tensors: Iterator["Tensor"]) -> str:
    import torch

    total = 0
    for tensor in tensors:
        for chunk in tensor.detach().flatten().split(CHUNK):
            total = zlib.crc32(chunk.cpu().contiguous().view(torch.uint8).numpy().data, total)
    return f"crc32:{total:08x}"


def _digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=lambda each: sorted(each) if isinstance(each, set) else str(each))
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"
