"""The one way in which we change a model or a library, and undo that."""

import inspect
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from functools import wraps
from threading import RLock
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from typing_extensions import Self

Table = MutableMapping[Any, Any] | type | nn.Module
"""A registry, a namespace, a class or one module of a model."""
Change = tuple[Table, Mapping[Any, Any]]
"""New values for some entries of a table."""

_ABSENT: Any = ...
_LOCK = RLock()


@dataclass(eq=False)
class _Entry:
    table: Table
    name: Any
    ours: Any
    earlier: Any


_ENTRIES: WeakSet[_Entry] = WeakSet()  # weak, or a model that is never undone would never be freed
_LASTING: set[_Entry] = set()
"""Those in other tables than a model, which `original` must see past even if nobody kept their installation."""


def _items(table: Table) -> Any:
    return vars(table) if isinstance(table, type | nn.Module) else table


def _put(table: Table, name: Any, value: Any) -> None:
    if isinstance(table, type):
        delattr(table, name) if value is _ABSENT else setattr(table, name, value)
    elif value is _ABSENT:
        del _items(table)[name]
    else:
        _items(table)[name] = value


def _entries_at(table: Table, name: Any) -> list[_Entry]:
    with _LOCK:
        return [entry for entry in _ENTRIES if entry.table is table and entry.name == name]


def original(table: Table, name: str) -> Any:
    """An entry as it is without our installations, or None."""
    value, below = _items(table).get(name), {id(entry.ours): entry.earlier for entry in _entries_at(table, name)}
    while id(value) in below:
        value = below.pop(id(value))
    return None if value is _ABSENT else value


def around(own: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """A method with the name and signature of `own`, which calls `ours(own, self, ...)`."""
    return wraps(own)(lambda *args, **kwargs: ours(own, *args, **kwargs))


class Installation:
    """Entries of tables, replaced until `undo()` or the end of a `with` block. They may be undone in any order."""

    def __init__(self, *changes: Change) -> None:
        self._entries: list[_Entry] = []
        self._included: list[Installation] = []
        with _LOCK:
            for table, replacements in changes:
                for name, value in replacements.items():
                    self._entries.append(_Entry(table, name, value, _items(table).get(name, _ABSENT)))
                    _put(table, name, value)
            _ENTRIES.update(self._entries)
            _LASTING.update(entry for entry in self._entries if not isinstance(entry.table, nn.Module))

    def including(self, other: "Installation") -> Self:
        """Undo `other` too, and first."""
        self._included.append(other)
        return self

    def undo(self) -> None:
        """What someone else has since put over an entry stays there."""
        while self._included:
            self._included.pop().undo()
        with _LOCK:
            while self._entries:
                _ENTRIES.discard(entry := self._entries.pop())
                _LASTING.discard(entry)
                if _items(entry.table).get(entry.name) is entry.ours:
                    _put(entry.table, entry.name, entry.earlier)
                for later in _entries_at(entry.table, entry.name):
                    later.earlier = entry.earlier if later.earlier is entry.ours else later.earlier

    def __bool__(self) -> bool:
        """Whether it has anything to undo."""
        return bool(self._entries or self._included)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


class Replacing(TorchFunctionMode):
    """Inside, and on this thread, each of these functions of PyTorch runs its replacement."""

    def __init__(self, replacements: Mapping[Any, Callable[..., Any]]) -> None:
        self._replacements = replacements

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._replacements.get(func, func)(*args, **kwargs or {})


@torch.compiler.disable  # type: ignore[untyped-decorator]
def by_name(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The same arguments, as keywords if the signature names them."""
    parameters = inspect.signature(forward).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return (args, kwargs) if len(args) > len(names) else ((), dict(zip(names, args, strict=False), **kwargs))
