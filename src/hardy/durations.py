"""Durations as people and schedulers write them."""

import math
import re

_UNITS = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}
_PART = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*")
_CLOCKS = (
    re.compile(r"(?P<h>\d+):(?P<m>[0-5]?\d):(?P<s>[0-5]?\d(?:\.\d+)?)"),
    re.compile(r"(?P<d>\d+)-(?P<h>\d+)(?::(?P<m>[0-5]?\d)(?::(?P<s>[0-5]?\d))?)?"),  # SLURM
    re.compile(r"(?P<d>\d+):(?P<h>\d\d):(?P<m>[0-5]\d):(?P<s>[0-5]\d)"),  # Lightning
)


def parse_duration(value: str | float) -> float:
    """Seconds, from a number of seconds or from text such as `90s`, `23h50m` or `12:00:00`."""
    text = str(value).strip().lower()
    if short := re.fullmatch(r"(\d+):(\d\d)", text):
        # SLURM reads minutes and seconds here, and most people mean hours and minutes.
        first, second = map(int, short.groups())
        raise ValueError(f"'{value}' is ambiguous. Write {first}h{second:02}m or {first}m{second:02}s.")
    seconds = _seconds(text)
    if seconds is None or not 0 <= seconds < math.inf:
        raise ValueError(f"'{value}' is not a duration. Write seconds, or text like 90s, 23h50m or 12:00:00.")
    return seconds


def _seconds(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        pass
    for clock in _CLOCKS:
        if match := clock.fullmatch(text):
            return sum(float(count) * _UNITS[unit] for unit, count in match.groupdict("0").items())
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit not in _UNITS for _, unit in parts):
        return None
    return sum(float(count) * _UNITS[unit] for count, unit in parts)


def format_duration(seconds: float) -> str:
    """A duration for people, in a form that hardy also reads: 0.4s, 42s, 3m20s, 5h07m."""
    if seconds < 10:
        return f"{seconds:.2g}s" if seconds < 9.95 else "10s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
