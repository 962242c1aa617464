"""The libraries whose internals we replace, and the error for a release in which we do not recognise them."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, NoReturn


@dataclass(frozen=True)
class Host:
    name: str
    tested: tuple[str, ...]

    def refuse(self, fault: str) -> NoReturn:
        version = getattr(import_module(self.name), "__version__", "of unknown version")
        raise RuntimeError(
            f"cannot run behind {self.name} {version}: {fault}. "
            f"This was tested with {self.name} {' and '.join(self.tested)}."
        )

    @contextmanager
    def seams(self) -> Iterator[None]:
        """Refuses the host if the code inside reaches for a module or a name that it lacks."""
        import_module(self.name)  # a host that is not installed is a plain ImportError
        try:
            yield
        except (ImportError, AttributeError) as error:
            self.refuse(str(error))


@cache
def source(function: Any) -> str:
    return "" if function is None else inspect.getsource(function)


TRL = Host("trl", ("1.20", "1.21"))
VERL = Host("verl", ("0.9.1",))
DEEPSPEED = Host("deepspeed", ("0.20",))
TRANSFORMERS = Host("transformers", ("5.27",))
VLLM = Host("vllm", ("0.36",))
