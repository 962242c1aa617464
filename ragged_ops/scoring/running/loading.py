"""Loading a model and its tokenizer, with errors that name the cause."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.peft_utils import find_adapter_config_file


def default_dtype(device: str | torch.device) -> str | torch.dtype:
    """float32 on a CPU, where half precision costs accuracy and seldom saves time. Elsewhere, the saved dtype."""
    return torch.float32 if torch.device(device).type == "cpu" else "auto"


def load_model(name: str | Path, dtype: str | torch.dtype | None, device: str | torch.device, **source: Any) -> Any:
    """A causal LM on `device`."""
    try:
        device = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use the device {str(device)!r}: {_first_line(error)}") from error
    if dtype is None:
        dtype = default_dtype(device)
    elif str(dtype).removeprefix("torch.") not in ("float32", "bfloat16", "float16", "float64"):
        raise ValueError(f"unknown dtype {dtype!r}; valid dtypes: float32, bfloat16, float16, float64")
    _require_the_folder(name, "the model")
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, output_loading_info=True, **source)
    except Exception as error:  # the hub, safetensors and each model's config all have errors of their own
        raise ValueError(f"cannot load the model {str(name)!r}: {_first_line(error)}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"the model {str(name)!r} is not a whole causal LM: {len(missing)} of its weights, such as {missing[0]}, "
            "are not in its files and would be random"
        )
    return model.to(device)


def load_tokenizer(name: str | Path, **source: Any) -> Any:
    """The model's tokenizer, or None if it was saved without one. An adapter that has none uses its base model's."""
    _require_the_folder(name, "the tokenizer of")
    adapter = None
    with suppress(OSError, ValueError):  # loading says what is wrong with the name
        adapter = find_adapter_config_file(str(name), revision=source.get("revision"))
    try:
        own = _own_tokenizer(name, **source)
    except ValueError:
        if not adapter or Path(name).is_dir():
            raise
        own = None
    base = adapter and json.loads(Path(adapter).read_bytes()).get("base_model_name_or_path")
    return _own_tokenizer(base, **source | {"revision": None}) if own is None and base else own


def _own_tokenizer(name: str | Path, **source: Any) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **source)
    except Exception as error:
        if Path(name).is_dir() and not any(Path(name).glob("tokenizer*")):
            return None
        raise ValueError(f"cannot load the tokenizer of {str(name)!r}: {_first_line(error)}") from error
    # Given no files, Transformers makes up a tokenizer that knows only special tokens.
    has_words = len(tokenizer) > len(set(tokenizer.all_special_ids)) + 1
    return tokenizer if has_words and tokenizer.encode("a b", add_special_tokens=False) else None


def _require_the_folder(name: str | Path, what: str) -> None:
    if not Path(name).exists() and (Path(name).is_absolute() or str(name).startswith(".")):
        raise ValueError(f"cannot load {what} {str(name)!r}: there is no such directory")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
