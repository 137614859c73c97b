"""Reading YAML as editors save it, remembering where each key stands."""

import codecs
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import yaml

from hardy.config.scalars import Unquoted
from hardy.errors import UsageError
from hardy.storage import open_folder
from hardy.text import some

_UNQUOTED = "tag:hardy,unquoted"
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
_INVISIBLE = re.compile("[\xa0\u2000-\u200b\u202f\u2060]|^\u3000")
# UTF-32's mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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
    values = parse(_decode(_read(name)), lambda line: f"{name}:{line}", document.places)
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
            return file.read()
    except FileNotFoundError:
        folder = open_folder(name).parent
        nearby = [other for other in folder.names() if other.endswith((".yaml", ".yml"))]
        hint = f"{folder} holds {some(nearby)}." if nearby else f"The working directory is {os.getcwd()}."
        raise UsageError(f"{name}: There is no such config file. {hint}") from None
    except OSError as error:
        raise UsageError(f"{name}: Cannot read this config file: {error.strerror or error}.") from None


def _decode(data: bytes) -> str:
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    text = data.decode(encoding, "surrogateescape" if encoding == "utf-8" else "replace")
    # Files joined with `cat` have marks inside. A comment may be in any encoding; a value is checked later.
    text = re.sub("[\udc80-\udcff]", "\ufffd", text.replace("\ufeff", "")).rstrip("\x1a")
    return re.sub(r"\r+\n|\r", "\n", text)


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0] and value != "<<":
            return _UNQUOTED
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]


def parse(text: str, place_of: Callable[[int], str], places: dict[str, str], key: str = "") -> Any:
    """Dicts, lists and scalars. The place of each key under `key` is added to `places`."""
    try:
        loader = _Loader(text)
        node = loader.get_single_node()
        return Unquoted("") if node is None else _Builder(loader, place_of, places).build(node, key)
    except yaml.MarkedYAMLError as error:
        line, problem = _explain(error, text)
        raise UsageError(f"{place_of(line)}: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{place_of(line)}: Remove the control character U+{error.character:04X}.") from None
    except RecursionError:
        raise UsageError(f"{place_of(1)}: An alias refers to the block that holds it.") from None


def _explain(error: yaml.MarkedYAMLError, text: str) -> tuple[int, str]:
    context, problem = error.context or "", error.problem or ""
    # An unclosed quote or bracket is noticed far from where it opens.
    opened = any(word in context for word in ("quoted", "flow", "simple key"))
    mark = (error.context_mark if opened else None) or error.problem_mark
    line = mark.line + 1 if mark else 1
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


@dataclass
class _Builder:
    loader: _Loader
    place_of: Callable[[int], str]
    places: dict[str, str]

    def build(self, node: yaml.Node, path: str) -> Any:
        if not node.tag.endswith((":map", ":seq", _UNQUOTED)):
            return self._tagged(node)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, f"{path}.{index}") for index, item in enumerate(node.value)]
        self._check_characters(node)
        return Unquoted(node.value)

    def _tagged(self, node: yaml.Node) -> Any:
        if node.tag.endswith(":python/tuple"):  # As `yaml.dump` writes them.
            return [self.build(item, "") for item in node.value]
        if not node.tag.endswith((":str", ":int", ":float", ":bool", ":null")):
            raise self._error(node, f"The tag '{node.tag}' is not supported. Write a plain value.")
        self._check_characters(node)
        try:
            return self.loader.construct_object(node)
        except (ValueError, KeyError):
            raise self._error(node, f"'{node.value}' does not fit its tag.") from None

    def _mapping(self, node: yaml.MappingNode, path: str) -> dict[Any, Any]:
        inherited: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        lines: dict[Any, int] = {}
        for key_node, value_node in node.value:
            if key_node.tag.endswith(":merge"):
                inherited |= self._inherit(value_node, path)
                continue
            key = self._key(key_node)
            if key in lines:
                raise self._error(key_node, f"Duplicate key '{key}', first set on line {lines[key]}.")
            lines[key] = key_node.start_mark.line + 1
            dotted = f"{path}.{key}" if path else str(key)
            self.places[dotted] = self.place_of(lines[key])
            own[key] = self.build(value_node, dotted)
        return inherited | own

    def _inherit(self, node: yaml.Node, path: str) -> dict[Any, Any]:
        inherited: dict[Any, Any] = {}
        for parent in reversed(node.value) if isinstance(node, yaml.SequenceNode) else [node]:
            if not isinstance(parent, yaml.MappingNode):
                raise self._error(parent, "'<<' takes a block of keys, such as '*defaults'.")
            inherited |= self._mapping(parent, path)
        return inherited

    def _key(self, node: yaml.Node) -> str | int:
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, "A key must be a name. Quote a value that starts with '{'.")
        key = self.build(node, "")
        if isinstance(key, Unquoted) and type(key.meaning()) is int:
            return int(key.meaning())
        return str(key)

    def _check_characters(self, node: yaml.Node) -> None:
        """What a web page or a word processor leaves behind would silently become part of a name."""
        text = str(node.value)
        if "\ufffd" in text:
            raise self._error(node, "This text is not UTF-8. Save the file as UTF-8.")
        if node.tag != _UNQUOTED or not text:
            return
        if odd := _INVISIBLE.search(text):
            raise self._error(node, _about_invisible(odd[0]))
        if text[0] in _CURLY_QUOTES and text[-1] in _CURLY_QUOTES:
            raise self._error(node, f"{text} has curly quotes. Use straight ones.")

    def _error(self, node: yaml.Node, problem: str) -> UsageError:
        return UsageError(f"{self.place_of(node.start_mark.line + 1)}: {problem}")
