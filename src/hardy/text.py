"""Making outside text safe to show and to store."""

import re
from collections.abc import Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)[^\s@]+@")
_URL_SECRET = re.compile(
    r"(?i)([?&][\w-]*(?:signature|sig|token|secret|credential|password|key)\w*=)[^&\s'\"]+"
)


def redact(text: str) -> str:
    """Hide the passwords and tokens in any URL."""
    return _URL_SECRET.sub(r"\1***", _URL_PASSWORD.sub(r"\1***@", text))


def printable(text: str) -> str:
    """Text for a terminal: no credentials, and no control characters but newline and tab."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], redact(text))


def some(items: Sequence[object], most: int = 8) -> str:
    """The first few of a list that may be long."""
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown}, ... ({len(items)} in all)"


def span(seconds: float) -> str:
    """A duration for people, in a form that hardy also reads: 0.4s, 42s, 3m20s, 5h07m."""
    if seconds < 10:
        return f"{seconds:.2g}s" if seconds < 9.95 else "10s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
