from pathlib import Path

import pytest

import ragged_ops as ro

PRESETS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.name)
def test_every_section_of_a_preset_builds_on_any_machine(preset):
    for config in ro.load_config(preset).sections.values():
        assert config.backend == "auto"
        assert ro.build(config).backend == ro.explain(config).backend != "reference"
