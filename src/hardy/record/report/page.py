"""The report: one page that needs no network and runs no script. This gathers the template's values."""

import json
import time
from collections import defaultdict
from importlib.resources import files
from typing import Any

import jinja2

from hardy.record.history import read_events, read_json
from hardy.record.journal import Row
from hardy.record.overview import counted, describe, number, read_overview
from hardy.record.report import charts, wall_time
from hardy.record.report.causes import effect_of, fault_events, group_by_cause
from hardy.record.report.curves import Metrics
from hardy.record.report.pace import paces
from hardy.record.report.wall_time import AttemptSpan, attempt_spans, seconds_by_use
from hardy.storage import Folder
from hardy.text import printable, some, span

_MOST_CURVES, _MOST_RANKS, _MOST_WARNINGS = 24, 32, 10


def render(run: Folder) -> str:
    overview, events = read_overview(run), read_events(run)
    metrics = Metrics(run, events)
    spans = attempt_spans(events, metrics, running=overview.state == "running")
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
    environment.filters.update(clock=_clock, counted=counted, number=number, some=some, span=span)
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


def _curves(metrics: Metrics, faults: list[Row], step: int) -> dict[str, Any] | None:
    curves = {name: curve for name, curve in metrics.curves.items() if curve.steps}
    if not curves:
        return None
    marks = defaultdict(list)
    for event in faults:
        marks[effect_of(event)].append(event["step"])
    last_step = max(step, *(curve.steps[-1] for curve in curves.values()), *(row["step"] for row in faults))
    names = sorted(curves, key=lambda name: (name != "train/loss", not name.startswith("val/")))
    return {
        "effects": list(marks),
        "plotted": [
            (name, curves[name].values[-1], charts.curve(curves[name], marks, last_step))
            for name in names[:_MOST_CURVES]
        ],
        "rest": [(name, curves[name].values[-1]) for name in names[_MOST_CURVES:]],
    }


def _ranks(events: list[Row]) -> dict[str, Any] | None:
    everyone = paces(events)
    if not everyone:
        return None
    slowest = sorted(everyone, key=lambda pace: -pace.ratio)[:_MOST_RANKS]
    # A rank that was slow for one hour of ten does not show in the sums.
    warnings = [event for event in events if event["kind"] == "straggler"][-_MOST_WARNINGS:]
    return {
        "stragglers": [pace for pace in slowest if pace.is_straggler],
        "warnings": [(event["step"], event.get("message")) for event in warnings],
        "shown": len(slowest),
        "total": len(everyone),
        "uses": [wall_time.TRAINING, wall_time.DATA, wall_time.RANKS],
        "svg": charts.step_times([pace for pace in everyone if pace in slowest]),
    }


def _clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))
