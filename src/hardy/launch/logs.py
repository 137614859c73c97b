"""Redirecting and teeing the ranks' output, in torchrun's layout and with its classes."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import entry_points
from string import Template
from typing import TextIO

from torch.distributed.elastic.multiprocessing.api import DefaultLogsSpecs, LogsDest, LogsSpecs, Std

from hardy import compat
from hardy.errors import UsageError
from hardy.launch.event_loop import say
from hardy.launch.flags import LogFlags
from hardy.launch.tail import following
from hardy.reporting import console


class Logs:
    def __init__(self, flags: LogFlags, role: str) -> None:
        self._flags, self._role = flags, role
        if flags.stdout_filters or flags.stderr_filters:
            compat.require_log_filters()
        wanted = flags.folder or flags.specs or (flags.redirects, flags.tee) != ("0", "0")
        self._specs = _specs(flags) if wanted else None

    @contextmanager
    def attempt(self, environments: dict[int, dict[str, str]]) -> Iterator[LogsDest]:
        """Where each local rank writes. Leaving the block shows the rest of what was teed."""
        if self._specs is None or self._flags.folder == os.devnull:
            shown = self._flags.shown_ranks or environments
            streams = {rank: "" if rank in shown else os.devnull for rank in environments}
            yield LogsDest(streams, streams)
            return
        places = self._specs.reify(environments)
        template = Template(self._flags.prefix)
        shared = {"role_name": self._role, "hostname": socket.gethostname()}
        prefixes = {
            local: template.safe_substitute(shared, rank=variables["RANK"], local_rank=local)
            for local, variables in environments.items()
        }
        with ExitStack() as stack:
            stack.callback(console.stdout.queue.drain, console.STALL_SECONDS)
            filtered_stdout, filtered_stderr = compat.filtered_logs(places)
            for files, output, filters, copy_path in (
                (places.tee_stdouts, console.stdout, self._flags.stdout_filters, filtered_stdout),
                (places.tee_stderrs, console.stderr, self._flags.stderr_filters, filtered_stderr),
            ):
                copy = stack.enter_context(open(copy_path, "w", buffering=1)) if filters else None
                for local, path in files.items():
                    stack.enter_context(
                        following(path, partial(_tee, prefixes[local], output, copy, filters))
                    )
            yield places


def _tee(
    prefix: str, output: console.Output, copy: TextIO | None, filters: tuple[str, ...], line: str
) -> None:
    output.write(prefix + line)
    if copy and any(text in line for text in filters):
        copy.write(prefix + line)


def _specs(flags: LogFlags) -> LogsSpecs:
    kind = DefaultLogsSpecs
    if flags.specs:
        known = entry_points(group="torchrun.logs_specs")
        if flags.specs not in known.names:
            raise UsageError(
                f"--logs-specs is '{flags.specs}'. Installed are: {', '.join(sorted(known.names))}."
            )
        kind = known[flags.specs].load()
    try:
        specs = kind(
            log_dir=flags.folder,
            redirects=Std.from_str(flags.redirects),
            tee=Std.from_str(flags.tee),
            local_ranks_filter=set(flags.shown_ranks) if flags.shown_ranks else None,
        )
    except OSError as error:
        raise UsageError(
            f"--log-dir cannot be used ({error}). Name a folder that you can write to."
        ) from None
    if not flags.folder:
        say(f"The ranks' output goes to {specs.root_log_dir}. --log-dir chooses the place.")
    return specs
