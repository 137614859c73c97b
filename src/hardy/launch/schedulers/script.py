"""A batch job as the user asked for it, and the part of its script that all schedulers share."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files

_CONTROL = re.compile(r"[\x00-\x1f\x7f\udc80-\udcff]")


@dataclass(frozen=True)
class JobRequest:
    name: str
    folder: str
    train: tuple[str, ...]
    """What follows `hardy run`: its flags, the script, and the script's arguments."""
    nodes: int
    ranks_per_node: int
    max_idle_requeues: int
    cpus_per_rank: int | None = None
    gpus_per_node: int = 0
    seconds: int | None = None
    queue: str | None = None
    account: str | None = None
    array: str | None = None
    setup: tuple[str, ...] = ()
    """Shell code, unlike every other field."""
    container: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    """Directives in the scheduler's own words."""
    parallel_environment: str | None = None
    gpu_resource: str = "gpu"


def write_script(
    request: JobRequest,
    template: str,
    directives: Iterable[str],
    variables: Sequence[str],
    exports: Sequence[str] = (),
) -> str:
    """The directives, the job's values as shell variables, and then a template that only reads them.

    `exports` come before the set-up lines, which may change them.
    """
    # Set-up lines may activate another environment, and a container has its own.
    python = "python3" if request.container or request.setup else sys.executable
    lines = [
        "#!/bin/bash",
        *directives,
        "",
        f"cd {quote(request.folder)} || exit",
        *exports,
        *_setup_lines(request),
        f"python=({quote_all([*request.container, python])})",
        f"train=({quote_all(request.train)})",
        *variables,
        f"max_idle_requeues={request.max_idle_requeues}",
        "",
        _template(template),
    ]
    return "\n".join(lines)


def _template(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text()


def _setup_lines(request: JobRequest) -> list[str]:
    if not request.setup:
        return []
    return [
        _template("login.sh").rstrip(),
        f'export PATH={quote(os.path.dirname(sys.executable))}:"$PATH"',
        "# shellcheck disable=SC2320",
        'hardy_check() { (($? == 0)) || { echo "hardy: this set-up command failed: $1" >&2; exit 1; }; }',
        """trap 'hardy_check "$BASH_COMMAND"' ERR""",
        # The trap does not see the A of `A && B` fail.
        *(f"{line}\nhardy_check {quote(line)}" for line in request.setup),
        "trap - ERR",
    ]


def quote_all(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def quote(word: str) -> str:
    """One shell word on one line: Grid Engine obeys any line that starts with `#$`, even inside quotes."""
    if not _CONTROL.search(word):
        return shlex.quote(word)
    escaped = word.replace("\\", "\\\\").replace("'", "\\'")
    return "$'" + _CONTROL.sub(lambda match: f"\\x{ord(match.group()) & 0xFF:02x}", escaped) + "'"
