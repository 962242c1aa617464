"""Config files: one section for each op."""

from pathlib import Path
from typing import Literal

import yaml

from ragged_ops.configs.attention import AttentionConfig
from ragged_ops.configs.base import StrictModel
from ragged_ops.configs.head import EntropyConfig, KLConfig, LogProbConfig, UnembedConfig
from ragged_ops.configs.rotary import RotaryConfig


class OpsConfig(StrictModel):
    """The contents of a config file."""

    version: Literal[1] = 1
    """The file format's version."""
    unembed: UnembedConfig | None = None
    logprob: LogProbConfig | None = None
    entropy: EntropyConfig | None = None
    kl: KLConfig | None = None
    rotary: RotaryConfig | None = None
    attention: AttentionConfig | None = None


def load_config(path: str | Path) -> OpsConfig:
    """Read a YAML or JSON config file."""
    return OpsConfig.model_validate(yaml.safe_load(Path(path).read_bytes()))
