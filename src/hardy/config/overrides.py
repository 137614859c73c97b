"""The command line: `key=value` arguments, and further files."""

import difflib
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from hardy.config.checking import DEFAULTS
from hardy.config.hints import VAGUE_NAMES
from hardy.config.limits import MOST_DIGITS, MOST_LEVELS, TOO_DEEP, TOO_MANY_DIGITS
from hardy.config.scalars import Unquoted, interpret
from hardy.config.typos import is_typo
from hardy.config.yaml_files import Document, parse
from hardy.errors import UsageError

_KEY = re.compile(r"[^\s.\[\]-][^\s.\[\]]*(?:\.[^\s.\[\]]+|\[\d+\])*")
_MOST_SHOWN = 200


def command_line() -> list[str]:
    """The script's arguments. In a notebook or under a test runner, `sys.argv` belongs to that program."""
    program = os.path.normpath(sys.argv[0]) if sys.argv else ""
    names = set(os.path.splitext(program)[0].split(os.sep)[-2:])
    if names & {"pytest", "py.test", "ipykernel_launcher", "ipykernel", "colab_kernel_launcher", "ipython"}:
        return []
    # The deprecated torch.distributed.launch adds this one.
    return [arg for arg in sys.argv[1:] if not re.fullmatch(r"--local[-_]rank=\d+", arg)]


def is_file(arg: str) -> bool:
    """Whether an argument names a file: `sweep/lr=0.1.yaml` does, and `data=sets.yaml` does not."""
    key, equals, _ = arg.partition("=")
    return arg.lower().endswith((".yaml", ".yml", ".json")) and (not equals or "/" in key)


def apply_overrides(document: Document, args: Sequence[str]) -> None:
    in_files = set(document.places)
    for arg in args:
        place = f"argument {_shorten(arg)!r}"
        key, text = _split(arg, place)
        if in_files and not arg.startswith("+"):
            _refuse_misspelling(key, in_files, place)
        holder, name = _holder(document.values, key, place)
        old = holder[name] if isinstance(holder, list) else holder.get(name)
        new = _value(text, key, place, document.places)
        if isinstance(old, dict) and isinstance(new, dict):
            Document(old).merge(Document(new))
        else:
            holder[name] = new if key.startswith("trainer.") else _like(interpret(old), new, place)
        for length in range(1, key.count(".") + 1):
            document.places.setdefault(".".join(key.split(".")[:length]), place)
        document.places[key] = place


def _shorten(arg: str) -> str:
    """For messages. A long value is left out whole: in half a URL, a password would not be recognised."""
    return arg if len(arg) <= _MOST_SHOWN else f"{arg.partition('=')[0][:_MOST_SHOWN]}=..."


def _split(arg: str, place: str) -> tuple[str, str]:
    key, equals, text = arg.lstrip("+").partition("=")
    if key.startswith("-"):
        raise UsageError(
            f"{place}: Write {key.lstrip('-') or 'key'}={text or 'VALUE'}, without dashes. "
            "A script with flags of its own passes the rest on: load_config(..., args=rest)."
        )
    if not equals or not _KEY.fullmatch(key):
        raise UsageError(f"{place}: Expected key=value, with no spaces around the '=', or a .yaml file.")
    if not text:
        # Most often this is a shell variable that was not set.
        raise UsageError(f"{place}: The value is missing. Write {key}=null to unset it.")
    key = re.sub(r"\[(\d+)\]", r".\1", key)
    if key.count(".") >= MOST_LEVELS:
        raise UsageError(f"{place}: This key {TOO_DEEP}")
    if any(Unquoted(word).has_more_digits_than(MOST_DIGITS) for word in (*key.split("."), text.strip())):
        raise UsageError(f"{place}: It {TOO_MANY_DIGITS}")
    return key, text


def _refuse_misspelling(key: str, in_files: set[str], place: str) -> None:
    """Refuse a new key that looks like an attempt to change an existing one."""
    if key in in_files or key.partition(".")[0] == "trainer":
        return
    known = sorted(in_files) + [f"trainer.{name}" for name in DEFAULTS]
    close = [other for other in known if _is_close(key, other)]
    nested = [other for other in known if other.endswith(f".{key}")]
    if close or nested:
        meant = [other for other in close if is_typo(key, other)]
        meant = meant or [other for other in nested if key not in VAGUE_NAMES or other in in_files]
        hint = f" Did you mean {' or '.join(meant[:3])}?" if meant else ""
        raise UsageError(f"{place}: There is no key {key}.{hint} To add it, write +{key}=")


def _is_close(key: str, other: str) -> bool:
    if re.sub(r"\d", "", key) == re.sub(r"\d", "", other) or key.count(".") != other.count("."):
        return False  # `beta2` beside `beta1` is another key.
    pairs = zip(key.lower().replace("-", "_").split("."), other.lower().split("."), strict=True)
    return all(sorted(a) == sorted(b) or difflib.SequenceMatcher(None, a, b).ratio() >= 0.8 for a, b in pairs)


def _holder(values: Any, key: str, place: str) -> tuple[Any, Any]:
    """The dict or list that holds a dotted key, made if need be, and the key's name in it."""
    part, _, rest = key.partition(".")
    name: Any = part
    if isinstance(values, list):
        if not part.isdecimal() or int(part) >= len(values):
            raise UsageError(f"{place}: That list has {len(values)} items, and no item '{part}'.")
        name = int(part)
    elif part.isdecimal() and int(part) in values:
        name = int(part)
    if not rest:
        return values, name
    inner = values[name] if isinstance(values, list) else values.get(name)
    if interpret(inner) is None:
        inner = values[name] = {}
    if not isinstance(inner, dict | list):
        raise UsageError(f"{place}: {part} is a single value, so it has no key '{rest}'.")
    return _holder(inner, rest, place)


def _value(text: str, key: str, place: str, places: dict[str, str]) -> Any:
    # Only brackets and quotes are YAML here: in `note=a: b #2`, all of it is the note.
    if text[0] in "[{" or (text[0] in "'\"" and text[-1] == text[0]):
        return parse(text, lambda line: place, places, key)
    return Unquoted(text.strip())


def _like(old: Any, new: Any, place: str) -> Any:
    """The value being replaced settles what an ambiguous spelling means."""
    if not isinstance(new, Unquoted):
        return new
    meaning = new.meaning()
    if isinstance(old, str) and "${" not in old and new.lower() in ("yes", "no", "on", "off"):
        return str(new)
    if type(old) in (int, float) and isinstance(meaning, str):
        if re.fullmatch(r"[-+\d.e]+(,[-+\d.e]+)+", new):
            raise UsageError(f"{place}: Expected one number, without commas. A list goes in brackets.")
        if new.isdecimal():
            return int(new)
        if new.lower().lstrip("+-") == "inf":
            return float(new)
    if type(old) is int and isinstance(meaning, float) and meaning.is_integer() and "e" in new.lower():
        return int(meaning)
    return new
