"""The first examples, and the package as a user installs it."""

import json
import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from harness import kill

from hardy.config.loading import load_config

ROOT = Path(__file__).parents[1]
LIGHT = os.environ | {"HARDY_PRELOAD": "torch._dynamo,hardy.trainer"}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **{"env": LIGHT} | options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_demo_is_killed_resumes_and_ends_identical(tmp_path):
    assert "The weights are identical" in run(sys.executable, ROOT / "examples/demo.py", tmp_path)


def test_the_damaged_digits_finish_and_the_events_name_exactly_the_samples_at_fault(tmp_path):
    hardy = sys.executable, "-m", "hardy"
    script = ROOT / "examples/damaged_digits.py"
    run(
        *hardy,
        "run",
        "--nproc-per-node=2",
        script,
        "trainer.max_epochs=2",
        "trainer.accelerator=cpu",
        cwd=tmp_path,
    )
    events = [
        json.loads(line)
        for line in run(*hardy, "events", "runs/damaged_digits", "--json", cwd=tmp_path).splitlines()
    ]

    def named(kind):
        return {index for event in events if event["kind"] == kind for index in event["indices"]}

    assert (named("sample_dropped"), named("sample_quarantined")) == ({17, 402, 803, 1200}, {1200})
    assert not named("step_skipped")
    assert [event["kind"] for event in events].count("worker_replaced") == 1
    assert events[-1]["kind"] == "end" and events[-1]["state"] == "finished"


def test_the_character_gpt_learns_and_survives_a_kill(jobs, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from char_gpt import CONFIG, CharGPT
    from harness import at
    from omegaconf import OmegaConf

    class Mortal(CharGPT):
        def training_step(self, batch):
            return at("forward", super().training_step(batch), step=self.step)

    small = [
        "model.width=32",
        "model.layers=1",
        "model.context=32",
        "warm_up=5",
        "lr=1e-2",
        "trainer.max_steps=60",
    ]
    cfg = OmegaConf.to_container(load_config(CONFIG, args=small))
    outcome = jobs(Mortal, cfg).run(2, [kill(1, step=25)])
    assert outcome.state == jobs(Mortal, cfg).run(2).state
    assert outcome.result["metrics"]["val/loss"] < 3.1  # Guessing among 128 characters gives 4.85.


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_package_installs_and_trains_outside_the_checkout(tmp_path, source):
    pip = sys.executable, "-m", "pip", "--quiet"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, ROOT)
        [package] = tmp_path.glob("hardy-*.whl")
        tracked = {
            str(path.relative_to(ROOT / "src"))
            for path in (ROOT / "src").rglob("*.*")
            if path.suffix != ".pyc"
        }
        assert tracked <= set(zipfile.ZipFile(package).namelist()) and "hardy/py.typed" in tracked
    elif (ROOT / ".git").exists():
        package = f"git+file://{ROOT}"
    else:
        pytest.skip("not a git checkout")
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site", package)
    # Without `site`, the editable install is out of sight, and only the dependencies remain.
    env = os.environ | {"PYTHONPATH": f"{tmp_path}/site:{sysconfig.get_path('purelib')}"}
    script = (ROOT / "docs/getting-started.md").read_text().partition("```python\n")[2].partition("```")[0]
    (tmp_path / "train.py").write_text(f"{script}print(hardy.__file__)\n")
    (tmp_path / "train.yaml").write_text("lr: 1e-2\ntrainer:\n  max_steps: 5\n")
    assert f"{tmp_path}/site/hardy" in run(sys.executable, "-S", "train.py", cwd=tmp_path, env=env)
    status = run(
        sys.executable, "-S", "site/bin/hardy", "status", "runs/train", "--json", cwd=tmp_path, env=env
    )
    assert json.loads(status)["state"] == "finished"
