"""The report: one page that needs no network and runs no script."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable
from importlib.resources import files

from hardy.record.history import read_events, read_json
from hardy.record.journal import Row
from hardy.record.overview import Overview, counted, describe, number, read_overview
from hardy.record.report import charts, wall_time
from hardy.record.report.causes import Cause, effect_of, fault_events, group_by_cause
from hardy.record.report.curves import Metrics
from hardy.record.report.markup import Markup, folded, join, table, tag
from hardy.record.report.pace import paces
from hardy.record.report.wall_time import AttemptSpan, attempt_spans, seconds_by_use
from hardy.storage import Folder
from hardy.text import some, span

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_MOST_CURVES, _MOST_CAUSES, _MOST_RANKS, _MOST_SAMPLES, _MOST_OPEN_ROWS = 24, 100, 32, 20, 10


def render(run: Folder) -> str:
    overview, events = read_overview(run), read_events(run)
    metrics = Metrics(run, events)
    spans = attempt_spans(events, metrics, running=overview.state == "running")
    faults = fault_events(events, spans)
    style = Markup(files(__package__).joinpath("style.css").read_text())
    body = tag(
        "body",
        tag("h1", run.name, " ", tag("span", overview.state, css=f"state {overview.state}")),
        _note(f"{run}, as of {_clock(time.time())}"),
        _summary(overview),
        _section("Where the time went", _time(spans, metrics) if spans else _note("No attempt is recorded.")),
        _section("Metrics", _curves(metrics, faults, overview.step)),
        _section("Faults", _faults(group_by_cause(faults))),
        _section("Step time by rank", _ranks(events)),
        _section("Config", folded("Show", tag("pre", _config(run)))),
    )
    head = tag("head", _HEAD, tag("title", f"{run.name}: hardy report"), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _summary(overview: Overview) -> Markup:
    facts = describe(overview).items()
    return tag("dl", *(tag("div", tag("dt", label), tag("dd", text)) for label, text in facts))


def _time(spans: list[AttemptSpan], metrics: Metrics) -> Markup:
    totals = {use: seconds for use, seconds in seconds_by_use(spans).items() if seconds > 0}
    whole = sum(totals.values())
    bar = [
        tag("span", style=f"flex:{seconds / whole:.6f};background:{charts.COLOURS[use]}", title=use)
        for use, seconds in totals.items()
    ]
    shares = [
        tag("li", _swatch(use), f"{use} ", tag("b", span(seconds)), f" {seconds / whole:.1%}")
        for use, seconds in totals.items()
    ]
    redone = counted(sum(stretch.steps for stretch in metrics.redone), "step")
    attempts = table(("Attempt", "Began", "Lasted", "Steps", "Ranks", "Ended"), map(_attempt, spans))
    return join(
        [
            tag(
                "p",
                tag("b", span(whole)),
                f" in all, over {counted(len(spans), 'attempt')}; {redone} redone.",
            ),
            tag("div", *bar, css="bar"),
            tag("ul", *shares, css="legend"),
            _chart(charts.timeline(spans), "Timeline of the attempts"),
            attempts if len(spans) <= _MOST_OPEN_ROWS else folded("Every attempt", attempts),
        ]
    )


def _attempt(attempt: AttemptSpan) -> tuple[object, ...]:
    steps = "none" if attempt.first_step is None else f"{attempt.first_step:,} to {attempt.last_step:,}"
    hosts = f"{len(attempt.hosts)} on {some(list(dict.fromkeys(attempt.hosts)), 3)}" if attempt.hosts else ""
    ending = attempt.ending.partition("\n")[0]
    return attempt.number, _clock(attempt.began), span(attempt.seconds), steps, hosts, ending


def _curves(metrics: Metrics, faults: list[Row], step: int) -> Markup:
    curves = {name: curve for name, curve in metrics.curves.items() if curve.steps}
    if not curves:
        return _note("No step is recorded.")
    marks = defaultdict(list)
    for event in faults:
        marks[effect_of(event)].append(event["step"])
    last_step = max(step, *(curve.steps[-1] for curve in curves.values()), *(row["step"] for row in faults))
    names = sorted(curves, key=lambda name: (name != "train/loss", not name.startswith("val/")))
    figures = [
        tag(
            "figure",
            tag("figcaption", tag("b", name), f" last {number(curves[name].values[-1])}"),
            _chart(charts.curve(curves[name], marks, last_step), name),
        )
        for name in names[:_MOST_CURVES]
    ]
    rest = [(name, number(curves[name].values[-1])) for name in names[_MOST_CURVES:]]
    more = folded(f"{counted(len(rest), 'metric')} more", table(("Metric", "Last"), rest)) if rest else ""
    return join([_legend(marks), tag("div", *figures, css="grid"), more])


def _faults(causes: list[Cause]) -> Markup:
    if not causes:
        return _note("None.")
    hidden = len(causes) - _MOST_CAUSES
    more = _note(f"'hardy events' lists {counted(hidden, 'cause')} more.") if hidden > 0 else ""
    return join([*map(_cause, causes[:_MOST_CAUSES]), more])


def _cause(cause: Cause) -> Markup:
    outcomes = [
        f"{count:,} x {'attempt ended' if kind == 'end' else kind.replace('_', ' ')}"
        for kind, count in cause.outcomes.items()
    ]
    where = f"at step {some(cause.steps)}" + (f"; on rank {some(cause.ranks)}" if cause.ranks else "")
    samples = [f"Samples ({name}): {some(found, _MOST_SAMPLES)}" for name, found in cause.samples.items()]
    details = "\n\n".join(text for text in (cause.message, cause.traceback) if text and text != cause.title)
    return tag(
        "article",
        tag("h3", cause.title),
        *(tag("p", line) for line in [f"{', '.join(outcomes)}; {where}", *samples]),
        folded("Traceback" if cause.traceback else "Message", tag("pre", details)) if details else "",
        style=f"border-color:{charts.COLOURS[cause.effect]}",
    )


def _ranks(events: list[Row]) -> Markup:
    everyone = paces(events)
    if not everyone:
        return _note("No rank has reported its timing.")
    slowest = sorted(everyone, key=lambda pace: -pace.ratio)[:_MOST_RANKS]
    remarks = [
        f"Straggler: rank {pace.rank} on {pace.host} took {pace.ratio:.1f} times as long as the others over "
        f"its own part of {counted(pace.steps, 'step')}."
        for pace in slowest
        if pace.is_straggler
    ]
    # A rank that was slow for one hour of ten does not show in the sums.
    warnings = [event for event in events if event["kind"] == "straggler"][-_MOST_OPEN_ROWS:]
    return join(
        [
            *(tag("p", remark, css="warning") for remark in remarks),
            *(_note(f"Warned at step {event['step']:,}: {event.get('message')}") for event in warnings),
            "" if remarks or warnings else tag("p", "No stragglers."),
            _note(f"The slowest {len(slowest)} of {len(everyone)}.") if len(slowest) < len(everyone) else "",
            _legend([wall_time.TRAINING, wall_time.DATA, wall_time.RANKS]),
            _chart(charts.step_times([pace for pace in everyone if pace in slowest]), "Step time by rank"),
        ]
    )


def _config(run: Folder) -> str:
    config = read_json(run, "config.json")
    return "\n".join(f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in config.items())


def _section(title: str, content: Markup) -> Markup:
    return tag("section", tag("h2", title), content)


def _chart(svg: str, label: str) -> Markup:
    return tag("div", Markup(svg), css="chart", role="img", **{"aria-label": label})


def _legend(names: Iterable[str]) -> Markup:
    return tag("ul", *(tag("li", _swatch(name), name) for name in names), css="legend")


def _swatch(name: str) -> Markup:
    return tag("i", style=f"background:{charts.COLOURS[name]}")


def _note(text: str) -> Markup:
    return tag("p", text, css="note")


def _clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))
