"""The one cache of what checks have found out about a model, and the conditions under which they run."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ragged_ops.configs import OpsConfig
from ragged_ops.models.patch import Installation
from ragged_ops.models.sharding import is_of_an_engine, reshard

ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters")
"""Where peft's layers keep which adapters run."""
DROPOUT = re.compile("drop|jitter|^p$")
"""The names of noise that is drawn for each token alone. Noise that this misses fails a check, which is safe."""
CONFIG = "_ragged_ops_config"
"""Where a model keeps the config that was installed in it."""

_DEFAULTS = OpsConfig()
_CHECKING = ContextVar("checking", default=False)


@dataclass
class Findings:
    """What holds for a model until it changes."""

    vocab_size: int = 0
    """0 until the model has been examined."""
    obstacles: dict[str, str] = field(default_factory=dict)
    """Why sequences may not run together in a way, by its name in `Passes`."""
    checked: dict[tuple[str, str], int] = field(default_factory=dict)
    """For each way, the largest sizes that passed."""
    may_skip_last_mlp: bool = False
    counts_padding: bool | None = None
    row_keywords: set[str] | None = None
    """Those with which the model's own attention keeps the samples of a row apart."""
    backbone_faults: dict[str, str | None] = field(default_factory=dict)
    """For each config that was tried, why its ops cannot run in the layers."""


@dataclass
class Profile:
    logger: logging.Logger = field(default_factory=lambda: logging.getLogger("ragged_ops.integrations"))
    config: OpsConfig | None = None
    """In place of the one that is installed in the model."""
    attention_configs: set[Any] = field(default_factory=set)
    _findings: dict[object, Findings] = field(default_factory=dict)
    _said: set[str] = field(default_factory=set)

    def findings(self, model: Any) -> Findings:
        """For the model as it is now."""
        state = fingerprint(model), model.training, torch.is_autocast_enabled(model.device.type)
        return self._findings.setdefault(state, Findings())

    def say(self, message: str) -> None:
        """Tell the user something, once."""
        if message not in self._said:
            self._said.add(message)
            self.logger.warning(message)


_PROFILES: WeakKeyDictionary[nn.Module, Profile] = WeakKeyDictionary()


def profile_of(model: nn.Module) -> Profile:
    return _PROFILES.get(model) or _PROFILES.setdefault(model, Profile())


def config_of(model: nn.Module) -> OpsConfig:
    """What selects the ops for a model, or for the one that it wraps."""
    return next((vars(each)[CONFIG] for each in model.modules() if CONFIG in vars(each)), _DEFAULTS)


def fingerprint(model: Any) -> object:
    """Equal while a model has the same modules, hooks, adapters, config and dtype. Training leaves it as it is."""

    def of(module: nn.Module) -> object:
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values(), vars(module).get("forward"))
        theirs = (each for each in hooks if each and not is_of_an_engine(each, ("ragged_ops", "deepspeed")))
        switches = (str(vars(module).get(name)) for name in ADAPTER_SWITCHES)
        return type(module), *(getattr(each, "__code__", type(each)) for each in theirs), *switches

    config = {name: value for name, value in vars(model.config.get_text_config()).items() if name != "use_cache"}
    return tuple(map(of, model.modules())), str(config), model.dtype, model.device


def is_checking() -> bool:
    """Whether the forward pass that is running is one of our checks. A hook that counts or logs should skip those."""
    return _CHECKING.get()


def in_evaluation(model: nn.Module) -> Installation:
    return Installation(*((module, {"training": False}) for module in model.modules() if module.training))


@contextmanager
def checking(model: Any, reshards: bool = True) -> Iterator[None]:
    """For passes that leave no trace. The model stays in its mode, so that what acts only in training is seen."""
    owners = [vars(each) for each in (*model.modules(), getattr(model, "config", model)) if model.training]
    noise = [(each, {key: 0.0 for key in each if type(each[key]) is float and DROPOUT.search(key)}) for each in owners]
    device, token = next(model.parameters()).device, _CHECKING.set(True)
    accelerators = [] if device.type in ("cpu", "meta") else [device]
    same_noise = torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cpu")
    try:
        with Installation(*noise), torch.no_grad(), same_noise, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about inputs that the user did not give
            yield
    finally:
        _CHECKING.reset(token)
        torch.clear_autocast_cache()  # a weight that was cast without gradients must not serve a pass that has them
        if reshards:
            reshard(model)
