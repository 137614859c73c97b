"""What a check has found."""

from dataclasses import dataclass

from hardy.records import StrEnum


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"
    """It may harm a job."""
    PROBLEM = "problem"
    """It will."""


@dataclass(frozen=True)
class Finding:
    level: Level
    topic: str
    text: str
    fix: str = ""


def ok(topic: str, text: str) -> Finding:
    return Finding(Level.OK, topic, text)


def warning(topic: str, text: str, fix: str) -> Finding:
    return Finding(Level.WARNING, topic, text, fix)


def problem(topic: str, text: str, fix: str) -> Finding:
    return Finding(Level.PROBLEM, topic, text, fix)
