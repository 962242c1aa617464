"""YAML, and JSON as its subset, read within limits and with no repeated key."""

import re
from collections.abc import Sequence
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

MAX_DEPTH = 16
MAX_VALUES = 10_000


def _fault(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    """Measures the document as it reads it, counting an alias as the value that it stands for."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self.depth = self.values = 0
        self.extents: dict[Node, tuple[int, int]] = {}
        """The height and the number of values of each finished node."""

    def compose_node(self, parent: Node | None, index: Any) -> Node:
        event, values_before = self.peek_event(), self.values  # type: ignore[no-untyped-call]
        height = values = 1
        if isinstance(event, yaml.AliasEvent) and event.anchor in self.anchors:
            # An unfinished node is one that contains itself.
            height, values = self.extents.get(self.anchors[event.anchor], (MAX_DEPTH, 0))
        self.values += values
        if self.depth + height > MAX_DEPTH:
            raise _fault(f"nested more than {MAX_DEPTH} levels deep", event.start_mark)
        if self.values > MAX_VALUES:
            raise _fault(f"more than {MAX_VALUES:,} keys and values, with aliases expanded", event.start_mark)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        below = max((self.extents[child][0] for child in _children(node)), default=0)
        self.extents[node] = (1 + below, self.values - values_before)
        return node

    def compose_mapping_node(self, anchor: Any) -> MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, ScalarNode):
                if key.value in lines:
                    raise _fault(f"{key.value!r} is given twice, first on line {lines[key.value]}", key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return node

    def construct_object(self, node: Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, KeyError, AttributeError) as error:  # as PyYAML fails on 2024-13-01 or `!!bool x`
            raise _fault(f"{node.value!r:.80} is not a valid {node.tag.split(':')[-1]}", node.start_mark) from error

    def scan_to_next_token(self) -> None:
        # JSON may be indented with tabs, which PyYAML refuses even between brackets.
        super().scan_to_next_token()
        while self.flow_level and self.peek() == "\t":
            self.forward()
            super().scan_to_next_token()


# PyYAML reads 1e-5 as text, where JSON and YAML 1.2 read a number.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), None)


def _children(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [each for pair in node.value for each in pair]
    return node.value if isinstance(node, SequenceNode) else []


def parse(content: bytes) -> tuple[Any, Node | None]:
    """A document's data, and its tree for `line_of`."""
    loader = _Loader(content)
    root = loader.get_single_node()
    return (None if root is None else loader.construct_document(root)), root


def line_of(node: Node | None, keys: Sequence[str | int]) -> int:
    """The line of the innermost of these nested keys that the document has."""
    line = 0
    for name in keys:
        for key, value in node.value if isinstance(node, MappingNode) else []:
            if key.value == name:
                line, node = key.start_mark.line, value
    return line + 1
