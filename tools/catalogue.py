"""Write the catalogue and the JSON Schema in registry/ from the code: `make catalogue`."""

import json
from inspect import cleandoc
from pathlib import Path
from typing import Any

from ragged_ops.configs import OpsConfig
from ragged_ops.registry import registries

FOLDER = Path(__file__).parents[1] / "registry"


def _summary(documented: type) -> str:
    return " ".join(cleandoc(documented.__doc__ or "").split("\n\n")[0].split())


def _is_ours(defined: type) -> bool:
    return defined.__module__.startswith("ragged_ops.")


def catalogue() -> dict[str, Any]:
    """What the built-in backends declare. Plugins and availability, which differ by machine, are left out."""
    return {
        op: {
            "summary": _summary(registry.config_class),
            "config": registry.config_class.__name__,
            "base": f"{registry.base.__module__}.{registry.base.__name__}",
            "backends": [
                module.capabilities() | {"summary": _summary(module)}
                for module in registry.backends.values()
                if _is_ours(module)
            ],
        }
        for op, registry in registries().items()
        if _is_ours(registry.base)
    }


def files() -> dict[str, str]:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | OpsConfig.model_json_schema()
    contents = {"catalogue.json": catalogue(), "config.schema.json": schema}
    return {name: json.dumps(content, indent=2) + "\n" for name, content in contents.items()}


if __name__ == "__main__":
    for name, text in files().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
