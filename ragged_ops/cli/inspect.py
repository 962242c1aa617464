"""The commands that describe the registries, the machine and config files."""

import platform
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from ragged_ops.cli.console import AsJson, print_json, print_table, stdout

PACKAGES = ("ragged_ops", "torch", "pydantic", "transformers", "triton", "deepspeed")

ConfigFile = Annotated[Path, typer.Argument(help="A YAML or JSON config file.", show_default=False)]


def list_backends(
    op: Annotated[str | None, typer.Argument(help="Only this op.", show_default=False)] = None, as_json: AsJson = False
) -> None:
    """List each op's backends, best first: what they take, and whether they run here."""
    from ragged_ops.registry import registries

    backends = [
        {"op": name, **module.capabilities(), "available": not (reasons := module.unavailable()), "reasons": reasons}
        for name, registry in registries(*([op] if op else [])).items()
        for module in registry.backends.values()
    ]
    if as_json:
        return print_json(backends)
    print_table(
        ["op", "backend", "devices", "dtypes", "batch-\ninvariant", "available"],
        (
            [
                each["op"],
                each["backend"],
                " ".join(each["devices"] or ["any"]),
                " ".join(each["dtypes"]).replace("bfloat", "bf").replace("float", "fp"),
                "yes" if each["batch_invariant"] else "no",
                "yes" if each["available"] else f"no: {'; '.join(each['reasons'])}",
            ]
            for each in backends
        ),
    )


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _machine() -> dict[str, Any]:
    import torch

    from ragged_ops.backends.native import library, matmul
    from ragged_ops.backends.native.backend import NativeBackend

    missing = NativeBackend.unavailable()
    cpu = {"architecture": platform.machine(), "features": torch.backends.cpu.get_cpu_capability()}
    gpus = {f"cuda:{index}": torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}
    return {
        "versions": {"python": platform.python_version()} | {package: _version(package) for package in PACKAGES},
        "cpu": cpu | {"threads": torch.get_num_threads()},
        "native": {"available": not missing}
        | ({"reasons": missing} if missing else library.describe() | matmul.describe()),
        "devices": {"cpu": platform.platform()} | gpus,
    }


def _readable(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return "; ".join(value)
    return "not installed" if value is None else value


def info(as_json: AsJson = False) -> None:
    """Show versions, CPU features, devices, and which native library is loaded or why none is."""
    machine = _machine()
    if as_json:
        return print_json(machine)
    rows = ([section, name, _readable(value)] for section, facts in machine.items() for name, value in facts.items())
    print_table(["section", "name", "value"], rows)


def _facts(name: str, dtype: str | None, device: str) -> dict[str, Any]:
    """What a model decides, from its config alone. No weight is loaded, and none of its own code runs."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config()
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    sizes = {"vocab_size": config.vocab_size, "model_dim": config.hidden_size, "head_dim": head_dim}
    return sizes | {"dtype": dtype or str(config.dtype or "float32").removeprefix("torch."), "device": device}


def explain(
    config: ConfigFile,
    model: Annotated[str | None, typer.Option(help="Show what a host would run for this model or folder.")] = None,
    dtype: Annotated[str | None, typer.Option(help="With --model: the dtype, if not the model's own.")] = None,
    device: Annotated[str | None, typer.Option(help="With --model: the device, if not the CPU.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show which backend each op of a config file selects, and why the others lost. Exits with 1 if none fits."""
    from ragged_ops import registry
    from ragged_ops.configs import load_config
    from ragged_ops.testing.inputs import require_device

    ops = load_config(config)
    if (dtype or device) and not model:
        raise ValueError("--dtype and --device describe a model: give --model too")
    facts = _facts(model, dtype, device or "cpu") if model else {}
    in_a_host = {op: ops.for_model(op, **facts) for op in ops.in_a_host()}
    sections = in_a_host if model or not ops.sections else ops.sections
    if model and not as_json:
        stdout.print(f"{model}: {', '.join(f'{name} {value}' for name, value in facts.items())}", soft_wrap=True)
    selections = [registry.explain(section) for section in sections.values()]
    absent = {}
    for op, section in sections.items():
        try:
            require_device(section.device)
        except ValueError:
            absent[op] = section.device
    if as_json:
        print_json([asdict(each) | {"device_available": each.op not in absent} for each in selections])
    else:
        verdicts = {op: f"fits, but this machine has no {device}" for op, device in absent.items()}
        rows = (
            [selection.op, candidate.backend, "; ".join(candidate.reasons) or verdicts.get(selection.op, "selected")]
            for selection in selections
            for candidate in selection.candidates
        )
        print_table(["op", "backend", "outcome"], rows)
    if any(selection.backend is None for selection in selections):
        raise typer.Exit(1)


def schema(
    op: Annotated[str | None, typer.Argument(help="Only this op.", show_default=False)] = None, as_json: AsJson = False
) -> None:
    """Show the fields of config files, or with --json their JSON Schema."""
    from ragged_ops.configs import OpsConfig
    from ragged_ops.registry import registries

    classes = {name: registry.config_class for name, registry in registries(*([op] if op else [])).items()}
    if as_json:
        return print_json((classes[op] if op else OpsConfig).model_json_schema())
    print_table(
        ["field", "default", "meaning"],
        (
            [
                f"{name}.{field}",
                "required" if each.is_required() else repr(each.get_default(call_default_factory=True)),
                " ".join((each.description or "").split()),
            ]
            for name, config_class in classes.items()
            for field, each in config_class.model_fields.items()
        ),
    )
