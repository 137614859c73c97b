"""What an unquoted value means. YAML 1.1 reads `1e-3` as text, `007` as 7 and `12:00:00` as 43200."""

import re
from typing import Any

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]*(?:_[0-9]+)*|0x[0-9a-fA-F]+)")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|nan)", re.IGNORECASE)
_NULLS = ("", "~", "null", "Null", "NULL", "None")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Unquoted(str):
    """Keeps its spelling until it is known whether a number or a name is wanted."""

    @property
    def is_null(self) -> bool:
        return self in _NULLS

    def has_more_digits_than(self, most: int) -> bool:
        """Whether it is such an integer. Reading that would fail, or take long."""
        number = self.replace("\N{MINUS SIGN}", "-")
        return bool(_INTEGER.fullmatch(number)) and len(number.lstrip("+-").replace("_", "")) > most

    def meaning(self) -> Any:
        if self.is_null:
            return None
        if self.lower() in BOOLEANS:
            return BOOLEANS[self.lower()]
        number = self.replace("\N{MINUS SIGN}", "-")
        if _INTEGER.fullmatch(number):
            return int(number, 0)
        if _FLOAT.fullmatch(number) and re.search("[.eE]", number):
            return float(number)
        if _NOT_FINITE.fullmatch(number):
            return float(number.replace(".", ""))
        return str(self)


def interpret(value: Any, *, as_text: bool = False) -> Any:
    """Plain values throughout. With `as_text` only nulls are read, for a caller that knows the types."""
    if isinstance(value, dict):
        return {key: interpret(item, as_text=as_text) for key, item in value.items()}
    if isinstance(value, list):
        return [interpret(item, as_text=as_text) for item in value]
    if isinstance(value, Unquoted):
        return str(value) if as_text and not value.is_null else value.meaning()
    return value
