"""Reading YAML as editors save it, remembering where each key stands."""

import copy
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import yaml

from hardy.config import limits
from hardy.config.scalars import Unquoted
from hardy.errors import UsageError
from hardy.rundir.storage import open_folder
from hardy.text import abbreviate

_YAML = "tag:yaml.org,2002:"
_UNQUOTED = "tag:hardy,unquoted"
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
_INVISIBLE = re.compile("[\xa0\u2000-\u200b\u202f\u2060]|^\u3000")
_LONG_TEXT = 100_000


@dataclass
class Document:
    values: dict[Any, Any] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    """Dotted key -> `file:line`, or the argument that set it."""

    def merge(self, other: "Document") -> None:
        _merge(self.values, other.values)
        self.places.update(other.places)


def _merge(base: dict[Any, Any], update: dict[Any, Any]) -> None:
    for key, value in update.items():
        if isinstance(base.get(key), dict) and isinstance(value, dict):
            _merge(base[key], value)
        elif not (isinstance(base.get(key), dict) and isinstance(value, Unquoted) and value == ""):
            base[key] = value  # A heading with all its lines commented out erases nothing.


def read_file(path: str | os.PathLike[str]) -> Document:
    name = os.fspath(path)
    document = Document()
    if len(data := _read(name)) > limits.MOST_CHARACTERS:
        raise UsageError(
            f"{name}: This is over {limits.MOST_CHARACTERS:,} bytes, too large for a config file. Check the path."
        )
    values = parse(_decode(data), lambda line: f"{name}:{line}", document.places)
    if isinstance(values, dict):
        document.values = values
    elif values:
        raise UsageError(f"{name}:1: A config is made of 'key: value' lines, with a space after the colon.")
    return document


def _read(name: str) -> bytes:
    try:
        if "://" in name:
            return open_folder(name).read("")
        with open(os.path.expanduser(name), "rb") as file:  # Not resolved first: it may be a pipe.
            return file.read(limits.MOST_CHARACTERS + 1)
    except FileNotFoundError:
        folder = open_folder(name).parent
        nearby = [other for other in folder.names() if other.endswith((".yaml", ".yml"))]
        hint = (
            f"{folder} holds {abbreviate(nearby)}." if nearby else f"The working directory is {os.getcwd()}."
        )
        raise UsageError(f"{name}: There is no such config file. {hint}") from None
    except OSError as error:
        raise UsageError(f"{name}: Cannot read this config file: {error.strerror or error}.") from None


def _decode(data: bytes) -> str:
    # A comment may be in any encoding; a value is checked later.
    text = data.decode(json.detect_encoding(data), "replace")
    # Files joined with `cat` have byte order marks inside, and `copy` on Windows appends Ctrl-Z.
    return re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a"))


def parse(text: str, place_of: Callable[[int], str], places: dict[str, str], key: str = "") -> Any:
    """Dicts, lists and scalars. The place of each key under `key` is added to `places`."""
    try:
        loader, root = _compose(text, place_of)
        root = loader.expand_aliases(root or yaml.ScalarNode(_UNQUOTED, ""))
        values = loader.construct_document(root)
        places.update(loader.key_places(root, key))
        return values
    except yaml.MarkedYAMLError as error:
        line, problem = _explain(error, text)
        raise UsageError(f"{place_of(line)}: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{place_of(line)}: Remove the control character U+{error.character:04X}.") from None


def _compose(text: str, place_of: Callable[[int], str]) -> tuple["_Loader", yaml.Node | None]:
    # libyaml parses ten times as fast. `_explain` goes by the wording of Python's parser, so errors come from that.
    if len(text) > _LONG_TEXT and yaml.__with_libyaml__:
        with suppress(yaml.YAMLError, UnicodeError):
            loader, parser = _Loader("", place_of), yaml.CSafeLoader(text)
            vars(loader).update(
                {name: getattr(parser, name) for name in ("check_event", "peek_event", "get_event")}
            )
            return loader, loader.get_single_node()
    loader = _Loader(text, place_of)
    return loader, loader.get_single_node()


def _explain(error: yaml.MarkedYAMLError, text: str) -> tuple[int, str]:
    context, problem = error.context or "", error.problem or ""
    # An unclosed quote or bracket is noticed far from where it opens.
    opened = any(word in context for word in ("quoted", "flow", "simple key"))
    mark = (error.context_mark if opened else None) or error.problem_mark
    line = mark.line + 1 if mark else 1
    if "for merging" in problem:
        return line, "'<<' takes a block of keys, such as '*defaults'."
    if r"'\t'" in problem:
        return line, "YAML does not allow a tab here. Use spaces."
    if "'`'" in problem:
        return line, "Remove the backticks, or quote the value that starts with one."
    for number, earlier in enumerate(text.split("\n")[:line], 1):
        if odd := _INVISIBLE.search(re.split("[#'\"]", earlier)[0]):
            return number, _about_invisible(odd[0])
    if "single document" in context:
        return line, "A second YAML document starts here. Remove the '---', or use two files."
    if "simple key" in context or "mapping values" in problem:
        return line, "Expected 'key: value' here or just above. Check the indentation and the colons."
    hint = " Quote a value that holds '${...}' inside brackets." if "flow" in context and "${" in text else ""
    return line, f"This is not valid YAML: {', '.join(filter(None, (context, problem)))}.{hint}"


def _about_invisible(character: str) -> str:
    return f"Replace the invisible character U+{ord(character):04X} with a space."


class _Loader(yaml.SafeLoader):
    """Loads plain values as `Unquoted`, and refuses what would be misread silently."""

    def __init__(self, text: str, place_of: Callable[[int], str]) -> None:
        super().__init__(text)
        self._place_of = place_of
        self._values = self._characters = self._levels = 0
        self._anchored: dict[str, tuple[int, int]] = {}
        """The values and characters under each anchor whose block has ended."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count what is read, and stop at the first limit. An alias counts as all that it stands for."""
        event = self.peek_event()  # type: ignore[no-untyped-call]
        values, characters = self._values, self._characters
        if isinstance(event, yaml.ScalarEvent):
            self._values += index is not None  # Keys have none.
            self._characters += len(event.value)
            is_long = len(event.value) > limits.MOST_DIGITS and not event.style
            if is_long and Unquoted(event.value).has_more_digits_than(limits.MOST_DIGITS):
                raise self._error(event, f"This line {limits.TOO_MANY_DIGITS}")
        elif not isinstance(event, yaml.AliasEvent):
            self._values += 1
            self._check_level(event, self._levels + 1)
        elif event.anchor in self._anchored:
            self._values += self._anchored[event.anchor][0]
            self._characters += self._anchored[event.anchor][1]
        elif event.anchor in self.anchors:
            raise self._error(event, "An alias refers to the block that holds it.")
        if problem := limits.excess(self._values, self._characters):
            raise self._error(event, f"The config {problem}")
        self._levels += 1
        node = super().compose_node(parent, index)
        self._levels -= 1
        if event.anchor:
            self._anchored.setdefault(event.anchor, (self._values - values, self._characters - characters))
        return node

    def expand_aliases(self, node: Any, level: int = 1) -> Any:
        """Copy the blocks. An alias shares its anchor's node, so an override of one would change both."""
        if isinstance(node, yaml.ScalarNode):
            return node
        self._check_level(node, level)
        node, expand = copy.copy(node), self.expand_aliases
        if isinstance(node, yaml.MappingNode):
            # When it merges blocks, PyYAML drops a key whose node it has seen before.
            node.value = [(copy.copy(key), expand(value, level + 1)) for key, value in node.value]
        else:
            node.value = [expand(item, level + 1) for item in node.value]
        return node

    def _check_level(self, node: Any, level: int) -> None:
        if level > limits.MOST_LEVELS:
            raise self._error(node, f"The config {limits.TOO_DEEP}")

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        lines: dict[str | int, int] = {}
        for index, (key_node, _) in enumerate(node.value):
            if key_node.tag == _YAML + "merge":
                key_node.value = f"<<{index}"  # Of merge keys spelt alike, PyYAML 6.0.5 keeps only the last.
            elif (key := self._key(key_node)) in lines:
                raise self._error(key_node, f"Duplicate key '{key}', first set on line {lines[key]}.")
            else:
                lines[key] = key_node.start_mark.line + 1
        super().flatten_mapping(node)

    def construct_plain(self, node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            self.flatten_mapping(node)
            return {self._key(key): self.construct_object(value) for key, value in node.value}
        is_list = isinstance(node, yaml.SequenceNode)
        return self.construct_sequence(node) if is_list else Unquoted(self.construct_scalar(node))

    def construct_tagged(self, node: yaml.Node) -> Any:
        if node.tag.removeprefix(_YAML) not in ("str", "int", "float", "bool", "null"):
            raise self._error(node, f"The tag '{node.tag}' is not supported. Write a plain value.")
        try:
            return yaml.SafeLoader.yaml_constructors[node.tag](self, node)
        except (ValueError, LookupError):
            raise self._error(node, f"'{node.value}' does not fit its tag.") from None

    def construct_scalar(self, node: Any) -> str:
        """Refuse what a web page or a word processor leaves behind. It would become part of a name."""
        text = super().construct_scalar(node)
        if "\ufffd" in text:
            raise self._error(node, "This text is not UTF-8. Save the file as UTF-8.")
        if node.tag == _UNQUOTED and (odd := _INVISIBLE.search(text)):
            raise self._error(node, _about_invisible(odd[0]))
        if node.tag == _UNQUOTED and text and text[0] in _CURLY_QUOTES and text[-1] in _CURLY_QUOTES:
            raise self._error(node, f"{text} has curly quotes. Use straight ones.")
        return text

    def key_places(self, node: yaml.Node, path: str) -> Iterator[tuple[str, str]]:
        """Each dotted key with its place. Merged keys are included once the node has been constructed."""
        if isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                dotted = f"{path}.{self._key(key)}" if path else str(self._key(key))
                yield dotted, self._place_of(key.start_mark.line + 1)
                yield from self.key_places(value, dotted)
        elif isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                if not isinstance(item, yaml.ScalarNode):
                    yield from self.key_places(item, f"{path}.{index}")

    def _key(self, node: yaml.Node) -> str | int:
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, "A key must be a name. Quote a value that starts with '{'.")
        key = self.construct_object(node)
        return key.meaning() if isinstance(key, Unquoted) and type(key.meaning()) is int else str(key)

    def _error(self, node: Any, problem: str) -> UsageError:
        return UsageError(f"{self._place_of(node.start_mark.line + 1)}: {problem}")


_Loader.yaml_implicit_resolvers = {"<": [(_YAML + "merge", re.compile("<<$"))]}
_Loader.yaml_implicit_resolvers[None] = [(_UNQUOTED, re.compile(""))]
_Loader.yaml_constructors = {None: _Loader.construct_tagged}
for _tag in (_UNQUOTED, _YAML + "map", _YAML + "seq", _YAML + "python/tuple"):  # `yaml.dump` tags tuples.
    _Loader.add_constructor(_tag, _Loader.construct_plain)
