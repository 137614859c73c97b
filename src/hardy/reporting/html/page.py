"""The report: one page that needs no network and runs no script. This gathers the template's values."""

import json
import time
from collections import defaultdict
from importlib.resources import files
from typing import Any

import jinja2

from hardy.durations import format_duration
from hardy.errors import RunState
from hardy.reporting.html import charts, wall_time
from hardy.reporting.html.causes import effect_of, fault_events, group_by_cause
from hardy.reporting.html.step_times import step_times_by_rank
from hardy.reporting.html.wall_time import AttemptSpan, attempt_spans, seconds_by_use
from hardy.reporting.overview import counted, describe, number, read_overview
from hardy.rundir.events import Event, EventKind, read_events
from hardy.rundir.json_files import read_json
from hardy.rundir.metrics import Metrics
from hardy.rundir.storage import Folder
from hardy.text import abbreviate, printable

_MOST_CURVES, _MOST_RANKS, _MOST_WARNINGS = 24, 32, 10


def render(run: Folder) -> str:
    overview, events = read_overview(run), read_events(run)
    metrics = Metrics(run, events)
    spans = attempt_spans(events, metrics, running=overview.state is RunState.RUNNING)
    faults = fault_events(events, spans)
    config = read_json(run, "config.json")
    return _template().render(
        style=files(__package__).joinpath("style.css").read_text("utf-8"),
        colours=charts.COLOURS,
        run=run,
        now=time.time(),
        state=overview.state,
        facts=describe(overview),
        time=_time(spans, metrics),
        metrics=_curves(metrics, faults, overview.step),
        causes=group_by_cause(faults),
        ranks=_ranks(events),
        config=[f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in config.items()],
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        clock=_clock, counted=counted, number=number, abbreviate=abbreviate, duration=format_duration
    )
    return environment.from_string(files(__package__).joinpath("page.html.jinja").read_text("utf-8"))


def _finalize(value: object) -> object:
    """Filter each value before it is escaped. What is marked safe is already HTML."""
    return value if hasattr(value, "__html__") else printable(str(value))


def _time(spans: list[AttemptSpan], metrics: Metrics) -> dict[str, Any] | None:
    if not spans:
        return None
    totals = {use: seconds for use, seconds in seconds_by_use(spans).items() if seconds > 0}
    return {
        "attempts": spans,
        "by_use": totals,
        "total": sum(totals.values()),
        "steps_redone": sum(stretch.steps for stretch in metrics.redone),
        "svg": charts.timeline(spans),
    }


def _curves(metrics: Metrics, faults: list[Event], step: int) -> dict[str, Any] | None:
    curves = {name: curve for name, curve in metrics.curves.items() if curve.steps}
    if not curves:
        return None
    marks = defaultdict(list)
    for event in faults:
        marks[effect_of(event)].append(event.step)
    last_step = max(step, *(curve.steps[-1] for curve in curves.values()), *(event.step for event in faults))
    names = sorted(curves, key=lambda name: (name != "train/loss", not name.startswith("val/")))
    return {
        "effects": list(marks),
        "plotted": [
            (name, curves[name].values[-1], charts.curve(curves[name], marks, last_step))
            for name in names[:_MOST_CURVES]
        ],
        "rest": [(name, curves[name].values[-1]) for name in names[_MOST_CURVES:]],
    }


def _ranks(events: list[Event]) -> dict[str, Any] | None:
    everyone = step_times_by_rank(events)
    if not everyone:
        return None
    slowest = sorted(everyone, key=lambda times: -times.ratio)[:_MOST_RANKS]
    # A rank that was slow for one hour of ten does not show in the sums.
    warnings = [event for event in events if event.kind is EventKind.STRAGGLER][-_MOST_WARNINGS:]
    return {
        "stragglers": [times for times in slowest if times.is_straggler],
        "warnings": [(event.step, event.message) for event in warnings],
        "shown": len(slowest),
        "total": len(everyone),
        "uses": [wall_time.TRAINING, wall_time.DATA, wall_time.RANKS],
        "svg": charts.step_times([times for times in everyone if times in slowest]),
    }


def _clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))
