"""The report's charts, as SVG to put inline. Titles and legends are HTML, so that they wrap."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from hardy.reporting.html import causes, wall_time
from hardy.reporting.html.step_times import StepTimes
from hardy.reporting.html.wall_time import AttemptSpan
from hardy.rundir.metrics import Curve
from hardy.text import printable

COLOURS = {
    wall_time.TRAINING: "#2f6fb3",
    wall_time.DATA: "#e9a820",
    wall_time.RANKS: "#a5c8ea",
    wall_time.VALIDATING: "#2e9e83",
    wall_time.SAVING: "#8a68b8",
    wall_time.STARTING: "#6b7580",
    wall_time.RESTARTING: "#c8372d",
    wall_time.REDONE: "#f0a58f",
    wall_time.QUEUED: "#d5d9de",
    causes.RESTARTED: "#c8372d",
    causes.LOST: "#e08a00",
    causes.RECOVERED: "#2e9e83",
}
MOST_POINTS = 400
_MOST_MARKS = 150
_FULL_WIDTH = 10.5


def timeline(spans: Sequence[AttemptSpan]) -> str:
    unit, seconds = _unit(sum(piece.seconds for span in spans for piece in span.pieces))
    with _axes(_FULL_WIDTH, min(0.7 + 0.24 * len(spans), 5)) as axes:
        reached = 0.0
        for span in spans:
            bars = []
            for piece in span.pieces:
                bars.append((reached, piece.seconds / seconds))
                reached += piece.seconds / seconds
            colours = [COLOURS[piece.use] for piece in span.pieces]
            axes.broken_barh(bars, (span.number - 0.35, 0.7), facecolors=colours)
        axes.set(xlabel=f"{unit} since the first start", ylabel="attempt", xlim=(0, reached or 1))
        axes.set_ylim(spans[-1].number + 0.6, spans[0].number - 0.6)
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(axis="x")
        return _svg(axes)


def curve(points: Curve, marks: Mapping[str, Sequence[int]], last_step: int) -> str:
    """Draw a metric. A long curve is drawn as means, over a band that keeps every spike."""
    steps, values = np.asarray(points.steps), np.asarray(points.values)
    finite = np.abs(values) < 1e300  # Beyond that, the span of the axis overflows.
    with _axes(_FULL_WIDTH / 3, 2.0) as axes:
        colour = COLOURS[wall_time.TRAINING]
        shown_steps, shown = steps[finite], values[finite]
        if len(shown) > MOST_POINTS:
            starts = np.linspace(0, len(shown), MOST_POINTS, endpoint=False).astype(int)
            sizes = np.diff(starts, append=len(shown))
            low, high = np.minimum.reduceat(shown, starts), np.maximum.reduceat(shown, starts)
            shown_steps, shown = (np.add.reduceat(series, starts) / sizes for series in (shown_steps, shown))
            axes.fill_between(shown_steps, low, high, color=colour, alpha=0.25, linewidth=0)
        axes.plot(shown_steps, shown, color=colour, linewidth=1.2, marker="." if len(shown) < 60 else "")
        top = axes.get_xaxis_transform()
        for effect, at in marks.items():
            thinned = _thinned(at, last_step)
            axes.vlines(
                thinned, 0, 1, transform=top, colors=COLOURS[effect], linewidth=0.8, alpha=0.4, zorder=1
            )
            axes.plot(thinned, [1] * len(thinned), "v", transform=top, color=COLOURS[effect], clip_on=False)
        if broken := _thinned(steps[~finite].tolist(), last_step):
            axes.plot(broken, [0.93] * len(broken), "kx", transform=top)
        axes.set(xlabel="step", xlim=(0, max(last_step, 1) * 1.02))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(axis="y")
        return _svg(axes)


def step_times(ranks: Sequence[StepTimes]) -> str:
    parts = {
        wall_time.TRAINING: [rank.compute / rank.steps for rank in ranks],
        wall_time.DATA: [rank.data / rank.steps for rank in ranks],
        wall_time.RANKS: [rank.waiting / rank.steps for rank in ranks],
    }
    with _axes(_FULL_WIDTH, 0.7 + 0.24 * len(ranks)) as axes:
        rows, left = np.arange(len(ranks)), np.zeros(len(ranks))
        for use, seconds in parts.items():
            axes.barh(rows, np.array(seconds) * 1000, 0.7, left, color=COLOURS[use])
            left = left + np.array(seconds) * 1000
        axes.set_yticks(rows, [f"rank {rank.rank} on {printable(rank.host)[:40]}" for rank in ranks])
        for label, rank in zip(axes.get_yticklabels(), ranks, strict=True):
            if rank.is_straggler:
                label.set(color=COLOURS[wall_time.RESTARTING], fontweight="bold")
        axes.set(xlabel="milliseconds a step", ylim=(len(ranks) - 0.4, -0.6))
        axes.grid(axis="x")
        return _svg(axes)


def _thinned(steps: Sequence[int], last_step: int) -> list[int]:
    """Leave out marks that are too close to tell apart, and would only make the page heavy."""
    return list({step * _MOST_MARKS // max(last_step, 1): step for step in steps}.values())


def _unit(seconds: float) -> tuple[str, int]:
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    return next((unit for unit in units if seconds >= 3 * unit[1]), ("seconds", 1))


@contextmanager
def _axes(width: float, height: float) -> Iterator[Axes]:
    style = {
        "text.parse_math": False,  # A `$` in a name is a dollar sign.
        "svg.fonttype": "none",
        "font.size": 9,
        "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.edgecolor": "#9aa3ad",
        "axes.axisbelow": True,
        "grid.color": "#e8ebee",
        "lines.markersize": 5,
    }
    with matplotlib.style.context(["default", style]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text, in its own fonts.
        yield Figure((width, height), layout="constrained").subplots()


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    figure = axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]
