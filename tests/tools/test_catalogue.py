import json

import jsonschema
import pytest
import yaml

from ragged_ops.registry import registries
from tools import catalogue


@pytest.mark.parametrize("name", ["catalogue.json", "config.schema.json"])
def test_the_published_file_is_current(name):
    assert (catalogue.FOLDER / name).read_text(encoding="utf-8") == catalogue.files()[name], "run `make catalogue`"


def test_the_files_do_not_depend_on_the_machine_or_its_plugins(scratch_registries, monkeypatch):
    before = catalogue.files()
    for registry in registries().values():
        for module in registry.backends.values():
            monkeypatch.setattr(module, "unavailable", lambda: ["not on this machine"])
        registry.register(type("Plugin", (registry.backends["torch"],), {"backend": "plugin", "__module__": "plugin"}))
    assert catalogue.files() == before


def test_the_schema_accepts_the_presets_and_refuses_a_typo():
    schema = json.loads((catalogue.FOLDER / "config.schema.json").read_bytes())
    for preset in (catalogue.FOLDER.parent / "configs").glob("*.yaml"):
        jsonschema.validate(yaml.safe_load(preset.read_bytes()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"logprob": {"vocab_size": 9, "temp": 1}}, schema)
