"""A run at a glance. Only status.json is read, so the length of the run does not matter."""

import re
import shlex
from dataclasses import dataclass, field, fields, replace
from typing import Any

from hardy.record.history import read_json
from hardy.record.pulse import take_pulse
from hardy.storage import Folder
from hardy.text import span

_STATES = ("running", "interrupted", "stopped", "failed", "finished")
_MOST_METRICS = 8
_MOST_CAUSES = 5
_MOST_LINES, _WIDEST_LINE = 40, 500


@dataclass(frozen=True)
class Overview:
    """The keys of status.json, with `state` and `reason` as they are now and not as last written."""

    run: str
    state: str
    reason: str | None = None
    step: int = 0
    epoch: int | None = None
    total_steps: int | None = None
    seconds_per_step: float | None = None
    attempt: int | None = None
    world_size: int | None = None
    restarts: dict[str, int] = field(default_factory=dict)
    checkpoint: str | None = None
    checkpoint_step: int | None = None
    skipped_samples: int = 0
    skipped_steps: int = 0
    inexact_from: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    best: dict[str, Any] | None = None
    time: float | None = None
    owner: dict[str, Any] = field(default_factory=dict)
    launch: str | None = None
    command: list[str] | str | None = None
    cwd: str | None = None

    @property
    def eta_seconds(self) -> float | None:
        if self.state != "running" or not self.total_steps or not self.seconds_per_step:
            return None
        return max(self.total_steps - self.step, 0) * self.seconds_per_step

    @property
    def exact(self) -> bool | None:
        """None if the status is lost."""
        return None if self.time is None else self.inexact_from is None

    @property
    def steps(self) -> str:
        return f"{self.step:,} of {self.total_steps:,}" if self.total_steps else f"{self.step:,}"

    @property
    def advice(self) -> str:
        run = shlex.quote(self.run)
        again = (
            f"resumes from step {self.checkpoint_step:,}" if self.checkpoint_step else "starts from step 0"
        )
        if self.state == "running":
            return f"Look at the job on {self.owner.get('host')}." if self.reason else "Nothing to do."
        if self.state == "finished":
            return f"To get the weights: hardy export {run} -o model.safetensors"
        if self.state == "failed":
            return f"Fix the cause, then start it again: it {again}. Details: hardy events {run} --tracebacks"
        job = self.owner.get("job")
        if self.state == "interrupted" and job:
            return f"Job {job['id']} may have been requeued. If not, submit it again: it {again}."
        return f"Start it again as before: it {again}."


def read_overview(run: Folder) -> Overview:
    status = read_json(run, "status.json")
    if status.get("state") == "running":
        pulse = take_pulse(run, status)
        if pulse.alive:
            status["reason"] = pulse.remark
        elif (latest := read_json(run, "status.json")).get("time") != status.get("time"):
            status = latest  # It ended, or was restarted, while we looked.
        else:
            status |= {"state": "interrupted", "reason": pulse.remark}
    if status.get("state") not in _STATES:
        lost = Overview(
            str(run), "interrupted", "status.json is missing or damaged; the next start renews it."
        )
        lost = _with_newest_checkpoint(lost, run)
        return replace(lost, step=lost.checkpoint_step or 0)
    names = {item.name for item in fields(Overview)} - {"run"}
    known = {name: value for name, value in status.items() if name in names and value is not None}
    overview = Overview(str(run), **known)
    # Survivors may have saved after rank 0 wrote its last status.
    return _with_newest_checkpoint(overview, run) if overview.state == "interrupted" else overview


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
    skipped = f"{counted(overview.skipped_samples, 'sample')}, {counted(overview.skipped_steps, 'step')}"
    exactness = {True: "yes", False: f"no, from step {overview.inexact_from or 0:,} on", None: "unknown"}
    command = shlex.join(overview.command) if isinstance(overview.command, list) else overview.command
    lines = {
        "Reason": overview.reason and _shortened(overview.reason),
        "Step": _progress(overview),
        "Metrics": _metrics(overview.metrics),
        "Best": best and f"{best['metric']} {number(best['value'])} at step {best['step']:,}",
        "Checkpoint": overview.checkpoint or "none yet",
        "Restarts": _restarts(overview.restarts),
        "Skipped": skipped if overview.skipped_samples or overview.skipped_steps else "nothing",
        "Exact": exactness[overview.exact],
        "Job": _job(overview),
        "Command": command and f"{command}\nin {overview.cwd}",
        "Next": overview.advice,
    }
    return {label: text for label, text in lines.items() if text}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _shortened(reason: str) -> str:
    """An exception may quote a whole batch. --json and the events have all of it."""
    lines = [
        line if len(line) <= _WIDEST_LINE else f"{line[:_WIDEST_LINE]}..." for line in reason.split("\n")
    ]
    half = _MOST_LINES // 2
    return "\n".join(lines if len(lines) <= _MOST_LINES else [*lines[:half], "...", *lines[-half:]])


def _progress(overview: Overview) -> str:
    parts = [overview.steps]
    if overview.total_steps:
        parts[0] += f" ({100 * overview.step // overview.total_steps}%)"
    if overview.state == "running" and overview.seconds_per_step:
        parts.append(f"{span(overview.seconds_per_step)} a step")
    if overview.eta_seconds is not None:
        parts.append(f"ETA {span(overview.eta_seconds)}")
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
    if not overview.owner:
        return None
    text = f"attempt {overview.attempt}, {counted(overview.world_size or 1, 'rank')}, "
    text += f"rank 0 is process {overview.owner.get('pid')} on {overview.owner.get('host')}"
    job = overview.owner.get("job")
    return f"{text}, {job['scheduler']} job {job['id']}" if job else text
