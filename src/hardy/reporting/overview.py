"""A run at a glance. Only status.json is read, so the length of the run does not matter."""

import re
import shlex
from dataclasses import dataclass, replace

from hardy.durations import format_duration
from hardy.errors import RunState
from hardy.rundir.liveness import check_owner
from hardy.rundir.status import Status, is_prediction, read_status
from hardy.rundir.storage import Folder
from hardy.text import abbreviate

_MOST_METRICS = 8
_MOST_CAUSES = 5
_MOST_LINES, _WIDEST_LINE = 40, 500


@dataclass(frozen=True)
class Overview(Status):
    """A run's status, with `state` and `reason` as they are now and not as last written."""

    run: str = ""

    @property
    def eta_seconds(self) -> float | None:
        if self.state is not RunState.RUNNING or not self.total_steps or not self.seconds_per_step:
            return None
        return max(self.total_steps - self.step, 0) * self.seconds_per_step

    @property
    def exact(self) -> bool | None:
        """Whether the run is exact, or None if the status is lost. A prediction makes no such claim."""
        return None if self.time is None or self.is_prediction else self.inexact_from is None

    @property
    def steps(self) -> str:
        return f"{self.step:,} of {self.total_steps:,}" if self.total_steps else f"{self.step:,}"

    @property
    def advice(self) -> str:
        run = shlex.quote(self.run)
        unit = "sample" if self.is_prediction else "step"
        again = f"{'resumes' if self.checkpoint_step else 'starts'} from {unit} {self.checkpoint_step or 0:,}"
        if self.state is RunState.RUNNING:
            return f"Look at the job on {self.owner.host}." if self.reason else "Nothing to do."
        if self.state is RunState.FINISHED and self.is_prediction:
            return f"To read it: pyarrow.parquet.read_table({self.run!r})"
        if self.state is RunState.FINISHED:
            return f"To get the weights: hardy export {run} -o model.safetensors"
        if self.state is RunState.FAILED:
            return f"Fix the cause, then start it again: it {again}. Details: hardy events {run} --tracebacks"
        if self.state is RunState.INTERRUPTED and self.owner.job:
            return (
                f"Job {self.owner.job} may have been requeued, or followed by another. "
                f"If none is in the queue, submit it again: it {again}."
            )
        return f"Start it again as before: it {again}."


def read_overview(run: Folder) -> Overview:
    status = read_status(run)
    if status is not None and status.state is RunState.RUNNING:
        liveness = check_owner(run, status.owner, status.attempt)
        if liveness.is_alive:
            status = replace(status, reason=liveness.remark)
        elif (latest := read_status(run)) is None or latest.time != status.time:
            status = latest  # It ended, or was restarted, in the meantime.
        else:
            status = replace(status, state=RunState.INTERRUPTED, reason=liveness.remark)
    if status is None:
        status = Status(
            RunState.INTERRUPTED, "status.json is missing or damaged; the next start rewrites it."
        )
    overview = Overview(**vars(status), run=str(run.parent if is_prediction(run) else run))
    # Surviving ranks may have saved after rank 0 wrote its last status.
    return _with_newest_checkpoint(overview, run) if overview.state is RunState.INTERRUPTED else overview


def _with_newest_checkpoint(overview: Overview, run: Folder) -> Overview:
    folder = run / "checkpoints"
    for name in reversed(folder.names()):
        match = re.match(r"step-(\d+)", name)
        if (
            match
            and int(match[1]) > (overview.checkpoint_step or -1)
            and folder.size(f"{name}/manifest.json")
        ):
            step = int(match[1])
            return replace(overview, checkpoint=name, checkpoint_step=step, step=max(step, overview.step))
    return overview


def describe(overview: Overview) -> dict[str, str]:
    """Label -> text, for the terminal and for the report. A text may have several lines."""
    best = overview.best
    skipped = counted(overview.skipped_samples, "sample")
    skipped += "" if overview.is_prediction else f", {counted(overview.skipped_steps, 'step')}"
    why = f": {overview.inexact_reason}" if overview.inexact_reason else ""
    exactness = {True: "yes", False: f"no, from step {overview.inexact_from or 0:,} on{why}", None: "unknown"}
    edited = [f"{name} at step {step:,}" for name, step in overview.edited_files.items()]
    lines = {
        "Reason": overview.reason and _shortened(overview.reason),
        "Samples" if overview.is_prediction else "Step": _progress(overview),
        "Metrics": _metrics(overview.metrics),
        "Best": f"{best.metric} {number(best.value)} at step {best.step:,}" if best else None,
        "Last part" if overview.is_prediction else "Checkpoint": overview.checkpoint or "none yet",
        "Restarts": _restarts(overview.restarts),
        "Skipped": skipped if overview.skipped_samples or overview.skipped_steps else "nothing",
        "Overflows": f"{counted(overview.overflows, 'fp16 update')} left out" if overview.overflows else None,
        "Exact": None if overview.is_prediction else exactness[overview.exact],
        "Edited": abbreviate(edited),
        "Job": _job(overview),
        "Command": f"{shlex.join(overview.command)}\nin {overview.cwd}" if overview.command else None,
        "Next": overview.advice,
    }
    return {label: text for label, text in lines.items() if text}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _shortened(reason: str) -> str:
    """Cut a long reason: an exception may quote a whole batch. --json and the events have all of it."""
    lines = [
        line if len(line) <= _WIDEST_LINE else f"{line[:_WIDEST_LINE]}..." for line in reason.split("\n")
    ]
    half = _MOST_LINES // 2
    return "\n".join(lines if len(lines) <= _MOST_LINES else [*lines[:half], "...", *lines[-half:]])


def _progress(overview: Overview) -> str:
    parts = [overview.steps]
    if overview.total_steps:
        parts[0] += f" ({100 * overview.step // overview.total_steps}%)"
    if overview.state is RunState.RUNNING and (pace := overview.seconds_per_step):
        parts.append(
            f"{1 / pace:,.1f} a second" if overview.is_prediction else f"{format_duration(pace)} a step"
        )
    if overview.eta_seconds is not None:
        parts.append(f"ETA {format_duration(overview.eta_seconds)}")
    return ", ".join(parts)


def _metrics(metrics: dict[str, float]) -> str:
    names = sorted(metrics, key=lambda name: (name != "train/loss", not name.startswith("val/")))
    shown = [f"{name} {number(metrics[name])}" for name in names[:_MOST_METRICS]]
    return ", ".join(shown + ["..."] * (len(names) > _MOST_METRICS))


def _restarts(restarts: dict[str, int]) -> str:
    causes = sorted(restarts, key=lambda cause: -restarts[cause])
    lines = [f"{restarts[cause]} x {cause}" for cause in causes[:_MOST_CAUSES]]
    if rest := causes[_MOST_CAUSES:]:
        lines.append(f"{sum(restarts[cause] for cause in rest)} with other causes")
    return "\n".join(lines) or "none"


def _job(overview: Overview) -> str | None:
    if (owner := overview.owner).pid is None:
        return None
    text = f"attempt {overview.attempt}, {counted(overview.world_size or 1, 'rank')}, "
    text += f"rank 0 is process {owner.pid} on {owner.host}"
    return f"{text}, {owner.scheduler} job {owner.job}" if owner.job else text
