"""Printing what a run recorded. None of it is trusted to be plain, or even encodable."""

import json
import math
import sys
from typing import Any

from hardy.text import printable


def show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def show_json(value: Any) -> None:
    print(json.dumps(_finite(value), allow_nan=False))


def one_line(text: object) -> str:
    return " ".join(printable(str(text)).split())


def _finite(value: Any) -> Any:
    """JSON has no NaN. These spellings are what Python's `float` and JavaScript's `Number` read."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
