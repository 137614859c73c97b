"""Making outside text safe to show and to store."""

import re
from collections.abc import Callable, Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)[^\s@]+@")
_URL_SECRET = re.compile(
    r"(?i)([?&])([\w-]*(?:signature|sig|token|secret|credential|password|key)\w*)=([^&\s'\"]+)"
)


def redact(text: str, is_secret: Callable[[str, str], bool] = lambda name, value: True) -> str:
    """Hide the passwords and tokens in any URL. `is_secret` can spare a parameter whose name only suggests one."""

    def hide(match: re.Match[str]) -> str:
        return f"{match[1]}{match[2]}=***" if is_secret(match[2], match[3]) else match[0]

    return _URL_SECRET.sub(hide, _URL_PASSWORD.sub(r"\1***@", text))


def printable(text: str) -> str:
    """Text for a terminal: no credentials, and no control characters but newline and tab."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], redact(text))


def abbreviate(items: Sequence[object], most: int = 8) -> str:
    """The first few of a list that may be long."""
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown}, ... ({len(items)} in all)"


def format_size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
