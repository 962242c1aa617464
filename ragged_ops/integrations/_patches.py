"""Changes to another library that can be undone, in any order."""

from collections.abc import MutableMapping
from typing import Any

_LAYERS: dict[tuple[int, str], dict[object, Any]] = {}
"""For each changed entry, its original value and then each installation's, oldest first."""


class Installation:
    """Entries of a registry, or of a module's namespace, replaced until `undo()` or the end of a `with` block."""

    def __init__(self, table: MutableMapping[str, Any], /, **replacements: Any) -> None:
        self._table, self._names = table, list(replacements)
        for name, value in replacements.items():
            _LAYERS.setdefault((id(table), name), {None: table[name]})[self] = table[name] = value

    def undo(self) -> None:
        while self._names:
            name = self._names.pop()
            layers = _LAYERS[id(self._table), name]
            del layers[self]
            self._table[name] = next(reversed(layers.values()))
            if len(layers) == 1:
                del _LAYERS[id(self._table), name]

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()
