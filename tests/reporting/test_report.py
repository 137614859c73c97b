import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from reporting.synthetic import HOSTILE, Run

from hardy.cli import main
from hardy.reporting.html import charts
from hardy.reporting.html.causes import fault_events, group_by_cause
from hardy.reporting.html.page import render
from hardy.reporting.html.step_times import step_times_by_rank
from hardy.reporting.html.wall_time import attempt_spans, seconds_by_use
from hardy.rundir.events import read_events
from hardy.rundir.metrics import Curve, Metrics
from hardy.text import printable


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run").status(state="finished")


def read(run):
    events = read_events(run.folder)
    metrics = Metrics(run.folder, events)
    return events, metrics, attempt_spans(events, metrics, running=False)


def uses(run):
    return {use: seconds for use, seconds in seconds_by_use(read(run)[2]).items() if seconds}


def test_the_wall_time_adds_up(run):
    run.start(0, 5)
    run.steps(1, 30, began=5)  # Killed whole, with a checkpoint at step 20.
    run.start(37, 38, step=20)
    run.steps(21, 60, began=38, loss=2.0)
    run.event("timing", 78, 60, steps=40, seconds={"start": 1, "forward": 28, "data": 8, "save": 4})
    run.end(78, 60, "interrupted")
    run.start(178, 180, step=60, launch="launch-2")
    run.steps(61, 100, began=180, loss=3.0)
    run.end(220, 100)
    run.start(9000, 9001, step=100, launch="launch-3")
    run.end(9001, 100)
    expected = {"Starting": 5, "Training": 70, "Waiting for data": 20, "Saving": 10}
    assert uses(run) == pytest.approx(
        expected | {"Redone": 10, "Restarting": 5, "Queued or not running": 100}
    )
    assert sum(uses(run).values()) == pytest.approx(220)
    curve = read(run)[1].curves["train/loss"]
    assert list(curve.steps) == list(range(1, 101))
    assert list(curve.values) == [1.0] * 20 + [2.0] * 40 + [3.0] * 40


def test_a_hang_is_not_training_and_a_survivors_rows_are_not_redone(run):
    run.start(0, 0, hosts=("a", "a"))
    run.steps(1, 8, began=0)
    run.steps(3, 10, began=2, rank=1)
    run.end(310, 10, "interrupted", crashed=True, rank=1)
    run.start(310, 311, step=10)
    run.steps(11, 20, began=311)
    run.end(321, 20)
    assert uses(run) == {"Training": 20, "Restarting": 301}


def test_a_rollback_forgets_the_spike(run):
    run.start(0, 0)
    run.steps(1, 10, began=0)
    run.steps(11, 15, began=10, loss=99.0)
    run.event("rollback", 15.5, 15, to_step=10)
    run.steps(14, 20, began=15)  # Steps 11 to 13 are skipped now.
    run.end(22, 20)
    assert set(read(run)[1].curves["train/loss"].values) == {1.0}
    assert uses(run) == {"Training": 17, "Redone": 5}


def test_wrong_clocks_give_no_negative_or_phantom_time(run):
    run.start(1000, 1001)
    run.steps(1, 10, began=1001)
    run.event("sample_retried", 5000, 3, rank=1)
    run.end(1011, 10, "interrupted")
    run.start(500, 502, step=10, launch="launch-2")
    run.steps(11, 20, began=502)
    run.end(512, 20)
    assert uses(run) == {"Starting": 1, "Training": 20, "Restarting": 2}


def test_faults_are_grouped_with_their_samples(run):
    run.start(0, 1)
    run.event("sample_retried", 2, 1, cause="OSError: bad", indices=[7], loader="train")
    run.event("sample_dropped", 3, 1, cause="OSError: bad", indices=[7], loader="train", traceback="here")
    run.event("sample_dropped", 4, 5, rank=1, cause="OSError: bad", indices=[2], loader="val")
    events, _, spans = read(run)
    killed, bad = group_by_cause(fault_events(events, spans))
    assert killed.title == "Killed without warning."
    assert bad.outcomes == {"sample_retried": 1, "sample_dropped": 2}
    assert (bad.samples, bad.ranks, bad.traceback) == ({"train": [7], "val": [2]}, [0, 1], "here")


def test_the_straggler_is_the_rank_that_does_not_wait(run):
    run.start(0, 1, hosts=("a", "b", "c"))
    for rank, steps, forward in [(0, 100, 10), (1, 100, 30), (2, 50, 5.5)]:
        seconds = {"forward": forward, "reduce": 0.3 * steps - forward}
        run.event("timing", 31, steps, rank=rank, host="abc"[rank], steps=steps, seconds=seconds)
    assert [(pace.rank, pace.host) for pace in step_times_by_rank(read(run)[0]) if pace.is_straggler] == [
        (1, "b")
    ]


def test_an_attempt_in_which_only_the_straggler_has_reported_does_not_hide_it(run):
    for forward_by_rank in ({0: 10, 1: 20}, {1: 20}, {1: 20}):
        run.start(0, 1, hosts=("a", "a"))
        for rank, forward in forward_by_rank.items():
            run.event("timing", 21, 100, rank=rank, host="a", steps=100, seconds={"forward": forward})
    fast, slow = step_times_by_rank(read(run)[0])
    assert (fast.is_straggler, slow.is_straggler, slow.steps) == (False, True, 300)
    assert (slow.ratio, slow.compared_steps) == (pytest.approx(2), 100)


def test_a_slow_first_step_makes_no_straggler(run):
    run.start(0, 1, hosts=("a", "a", "a"))
    for rank, steps, forward in [(0, 1, 60), (1, 1, 60), (2, 1, 60), (0, 101, 70), (1, 11, 61)]:
        run.event("timing", forward, steps, rank=rank, host="a", steps=steps, seconds={"forward": forward})
    assert {pace.rank: pace.ratio for pace in step_times_by_rank(read(run)[0])} == pytest.approx({0: 1, 1: 1})


def test_a_long_curve_stays_small_and_keeps_its_spike():
    curve = Curve()
    for step in range(100_000):
        curve.add(step, 800.0 if step == 54_321 else 1.0)
    svg = charts.curve(curve, {"Recovered": range(100_000)}, 100_000)
    assert len(svg) < 150_000
    assert ">800<" in svg


def test_a_run_that_recorded_nothing_has_a_report(run):
    assert "No attempt is recorded" in render(run.folder)
    run.attempt = 1
    run.end(5, 0, "failed", message="KeyError in configure_model")
    assert "KeyError in configure_model" in render(run.folder)


def test_without_matplotlib_the_install_command_is_given(run, monkeypatch, capsys):
    monkeypatch.setattr("hardy.cli.report.find_spec", lambda name: None)
    with pytest.raises(SystemExit, match="2"):
        main(["report", run.location])
    assert "pip install matplotlib" in capsys.readouterr().err


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def hostile_page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    run = Run(folder / "<img src=x>").status(state="failed", reason=HOSTILE, restarts={HOSTILE: 1})
    run.start(0, 1, hosts=("$\\frac{$<img>", "b"))
    run.steps(1, 5, began=1, name=f'"{HOSTILE}')
    run.steps(6, 7, began=6, loss=float("nan"))
    run.steps(8, 8, began=8, loss=float("inf"))
    run.append("metrics", 0, [], tail='{"step": 9, "ti')
    run.event("sample_dropped", 3, 2, cause=HOSTILE, traceback=f"</pre>{HOSTILE}", indices=[HOSTILE])
    run.event("timing", 9, 8, host="$\\frac{$<img>", steps=8, seconds={"forward": 8})
    run.end(9, 8, "failed", message=HOSTILE)
    assert main(["report", run.location, "-o", str(folder / "new/report.html")]) == 0
    return folder / "new/report.html"


def assert_inert_and_whole(html):
    page = Page(html)
    assert not {"script", "img", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert page.tags.count("svg") == 4
    assert {printable(HOSTILE), f'"{printable(HOSTILE)}', "rank 0 on $\\frac{$<img>"} <= set(page.texts)


def test_text_stays_text_and_the_page_needs_nothing_else(hostile_page):
    assert_inert_and_whole(hostile_page.read_text())


def test_the_page_loads_in_a_browser(hostile_page, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("HARDY_REQUIRE_SERVICES") == "1" else pytest.skip)("needs chromium")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", f"--user-data-dir={tmp_path}"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--enable-logging=stderr", "--dump-dom"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    done = subprocess.run(
        [chromium, *flags, hostile_page.as_uri()], capture_output=True, text=True, check=True
    )
    assert_inert_and_whole(done.stdout)
    assert ":CONSOLE" not in done.stderr
