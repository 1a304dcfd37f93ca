"""Reads YAML into values that remember their file and line, for error messages.

Scalars stay text. The setting that receives one decides what it means, so YAML 1.1's guesses
(`1e-4` is a string, `010` is eight, `no` is false) never apply.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from shardbench.data.text import decode
from shardbench.experiment import split_numbers
from shardbench.system.errors import InputError, unknown

MAX_NODES = 500_000
_MERGE = "tag:yaml.org,2002:merge"
_NULL = "tag:yaml.org,2002:null"


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    file: str
    line: int
    path: str
    notes: list[str] = field(default_factory=list, compare=False)
    """Warnings for the user. All nodes of a file share one list."""

    def error(self, message: str) -> InputError:
        where = self.file
        if self.line:
            where += f", line {self.line}"
        if self.path:
            where += f" ({self.path})"
        return InputError(f"{where}: {message}")

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def mapping(self, keys: Iterable[str] | None = None) -> "dict[str, Node]":
        """The entries, which must be among `keys` if those are given. Empty counts as {}."""
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise self.error("expected `key: value` pairs")
        if keys is not None:
            valid = list(keys)
            for key, child in self.value.items():
                if key not in valid:
                    raise child.error(unknown("key", key, valid))
        return self.value

    def items(self) -> "list[Node]":
        """The items of a list. Anything else is a list of one."""
        return self.value if isinstance(self.value, list) else [self]

    def plain(self) -> object:
        """The value as ordinary dicts, lists and strings."""
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value


def optional_items(node: Node | None) -> list[Node]:
    """The items of a list that may be absent or left empty."""
    if node is None or node.value is None:
        return []
    return node.items()


def optional_mapping(node: Node | None, keys: Iterable[str] | None = None) -> dict[str, Node]:
    """The entries of a mapping that may be absent or left empty."""
    if node is None:
        return {}
    return node.mapping(keys)


def read(path: Path) -> Node:
    return parse(read_text(path, "the experiment"), str(path))


def read_text(path: Path, kind: str) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {kind} {path}: {error.strerror}") from None
    return "".join(decode(iter([content]), path))


def parse(text: str, file: str) -> Node:
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
        if root is None:
            raise InputError(f"{file} is empty. An experiment needs `studies`")
        return _Converter(file).convert(root, "", root.start_mark.line + 1)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{file}, line {line}: not valid YAML: {_explain(error, text)}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{file}: not valid YAML: {error}") from None
    except RecursionError:
        raise InputError(f"{file}: nested too deeply, or an alias refers to itself") from None


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    """PyYAML's message, with hints at characters that look like spaces."""
    message = ", ".join(part for part in (error.context, error.problem) if part)
    if "'\\t'" in message:
        message += ". Indent with spaces, not tabs"
    if "\N{NO-BREAK SPACE}" in text:
        line = text[: text.index("\N{NO-BREAK SPACE}")].count("\n") + 1
        message += f". Line {line} has a no-break space, which YAML does not take for a space"
    return message


class _Converter:
    """Turns PyYAML's nodes into ours, and expands aliases and `<<` merges."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._count = 0
        self._notes: list[str] = []

    def convert(self, node: yaml.Node, path: str, line: int) -> Node:
        self._count += 1
        if self._count > MAX_NODES:  # nested aliases can make a small file expand exponentially
            raise InputError(f"{self._file}: more than {MAX_NODES:,} values, aliases expanded")
        if number := split_numbers.find(node):
            raise Node(None, self._file, line, path).error(split_numbers.explain(number))
        value = None if node.tag == _NULL else node.value
        if isinstance(node, yaml.MappingNode):
            value = self._entries(node, path)
        if isinstance(node, yaml.SequenceNode):
            value = [self.convert(item, path, item.start_mark.line + 1) for item in node.value]
        return Node(value, self._file, line, path, self._notes)

    def _entries(self, node: yaml.MappingNode, path: str) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise Node(None, self._file, line, path).error("a key must be a plain name")
            if key.tag == _MERGE:
                for source in self.convert(value, path, line).items():
                    merged = source.mapping() | merged  # in YAML the earlier source wins
                continue
            name = key.value.strip()
            child = self.convert(value, f"{path}.{name}" if path else name, line)
            if name in own:
                raise child.error(f"duplicate key {name!r}, first given on line {own[name].line}")
            own[name] = child
        return merged | own
