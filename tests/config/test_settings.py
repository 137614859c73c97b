import enum
import functools
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from omegaconf import OmegaConf

from hardy.config.changes import OPERATIONAL
from hardy.config.checking import DEFAULTS
from hardy.config.loading import prepare
from hardy.config.scalars import Unquoted
from hardy.credentials import hide_in_arguments
from hardy.durations import format_duration, parse_duration
from hardy.errors import UsageError

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        (90, 90),
        ("1e3", 1000),
        ("90s", 90),
        ("250ms", 0.25),
        ("23h50m", 85800),
        ("1.5 Hours", 5400),
        ("1d 2h", 93600),
        ("12:00:00", 43200),
        ("2-01:00:30", 176430),
        ("01:00:00:05", 86405),
        (format_duration(18420), 18420),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "soon", "5x", "1h30", "-5", "-5m", "nan", "inf", "1:99:00", "1:30", True]
)
def test_what_is_no_duration_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="Write"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("key", "given", "parsed"),
    [
        ("precision", 32, "32-true"),
        ("precision", "bf16", "bf16-mixed"),
        ("accelerator", "gpu", "cuda"),
        ("max_steps", -1, None),
        ("max_steps", 1e3, 1000),
        ("max_steps", np.int64(3), 3),
        ("gradient_clip_val", 0, None),
        ("time_limit", timedelta(minutes=2), 120.0),
        ("run_dir", Path("a/b"), "a/b"),
        ("allow_changes", "lr, wd", ["lr", "wd"]),
        ("allow_changes", None, []),
        ("checkpoint.every", "auto", "auto"),
        ("faults.replace_dropped", "off", False),
    ],
)
def test_settings_are_parsed_for_hardy_and_for_the_user(key, given, parsed):
    config = prepare({"trainer": {key: given}})
    assert config.flat[f"trainer.{key}"] == parsed
    assert OmegaConf.select(config.tree.trainer, key) == parsed
    assert prepare(config.tree).settings == config.settings


@pytest.mark.parametrize(
    ("key", "given", "words"),
    [
        ("max_steps", 0, "1 or more"),
        ("max_steps", True, "whole number"),
        ("seed", -1, "0 or more"),
        ("seed", None, "not empty"),
        ("precision", "fp8", "bf16-mixed"),
        ("compile", "maybe", "true or false"),
        ("gradient_clip_val", float("nan"), "a number"),
        ("faults.max_skipped_fraction", 5, "between 0 and 1"),
        ("faults.spike_factor", 0.5, "above 1"),
        ("faults.step_timeout", 0, "above 0"),
        ("checkpoint.every", "often", "not a duration"),
        ("early_stopping.patience", 3, "trainer.checkpoint.monitor"),
        ("monitor", "val/acc", "Did you mean trainer.checkpoint.monitor?"),
        ("max_time", "1h", "Did you mean trainer.time_limit?"),
        ("devices", 4, "launcher"),
        ("banana", 1, "outside 'trainer:'"),
    ],
)
def test_a_wrong_setting_is_named(key, given, words):
    with pytest.raises(UsageError, match=f"trainer.{key} .*{re.escape(words)}"):
        prepare({"trainer": {key: given}})


def test_a_locked_config_works_and_is_not_changed():
    cfg = OmegaConf.create({"n": 5, "trainer": {"max_steps": "${n}"}})
    OmegaConf.set_struct(cfg, True)
    OmegaConf.set_readonly(cfg, True)
    config = prepare(cfg)
    assert (config.tree.trainer.max_steps, config.tree.trainer.checkpoint.keep) == (5, 3)
    assert OmegaConf.to_container(cfg) == {"n": 5, "trainer": {"max_steps": "${n}"}}


def test_a_part_of_a_larger_config_keeps_its_references():
    cfg = OmegaConf.create({"n": 5, "job": {"width": "${n}", "trainer": {"max_steps": "${n}"}}})
    config = prepare(cfg.job)
    assert (config.tree.width, config.settings.max_steps) == (5, 5)


@pytest.mark.parametrize(
    ("script", "name"), [("a/train.py", "train"), ("a/__main__.py", "a"), ("-c", "interactive")]
)
def test_the_default_run_folder_is_named_after_the_script(monkeypatch, script, name):
    monkeypatch.setattr("sys.argv", [script])
    assert prepare(None).settings.run_dir == f"runs/{name}"


def test_credentials_are_hidden_and_vocabulary_is_not():
    hidden = {
        "hf_token": "hunter2",
        "wandb": {"apiKey": "hunter2", "key": "hunter2"},
        "AWS_SECRET_ACCESS_KEY": "hunter2",
        "credentials": {"user": "hunter2"},
        "stores": [{"password": "hunter2"}],
        "url": "https://me:hunter2@example.org/x?token=hunter2",
        "header": "Bearer ${hf_token}",
    }
    kept = {"tokenizer": "gpt2", "max_tokens": 5, "eos_token": "END", "cls_token": True, "image_key": "jpg"}
    config = prepare(hidden | kept)
    assert "hunter2" not in json.dumps(config.flat)
    assert kept.items() <= config.flat.items()
    assert config.tree.header == "Bearer hunter2"


def test_credentials_are_hidden_on_a_command_line():
    given = ["a.py", "lr=1", "+token=x", "--api-key", "x=", "--password=x", "max_tokens=5"]
    hidden = ["a.py", "lr=1", "+token=***", "--api-key", "***", "--password=***", "max_tokens=5"]
    assert hide_in_arguments(given) == hidden


class Thing:
    pass


@dataclass
class Shape:
    width: int
    thing: Thing


def test_anything_in_a_config_flattens_to_the_same_json_in_every_process(monkeypatch):
    def flat(rank):
        monkeypatch.setenv("RANK", rank)
        cfg = {
            "object": Thing(),
            "class": Shape,
            "shape": Shape(3, Thing()),
            "function": functools.partial(lambda x: x, x=Thing()),
            "set": {"b", "a"},
            "array": np.arange(2),
            "enum": enum.Enum("Colour", "red").red,
            "nan": float("nan"),
            "missing": "???",
            "broken": ["${nowhere}"],
            "log": "${oc.env:RANK}.log",
            "indirect": "a/${log}",
        }
        config = prepare(cfg)
        assert config.tree["class"] is Shape
        assert config.tree.shape.thing is cfg["shape"].thing
        return json.loads(json.dumps(config.flat, allow_nan=False))

    first = flat("0")
    assert first == flat("1")
    assert (first["set"], first["array"], first["shape.width"]) == (["a", "b"], [0, 1], 3)


def test_the_manual_lists_every_setting_with_its_default():
    page = (ROOT / "docs/settings.md").read_text()
    table = page.partition("## Settings under")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `([\w.]+)` \| `(.*?)` \| (free|longer|) *\|", table, re.MULTILINE)
    assert sorted(name for name, _, _ in rows) == sorted(DEFAULTS)
    written = {name: [] if text == "[]" else Unquoted(text).meaning() for name, text, _ in rows}
    del written["run_dir"]
    assert prepare({"trainer": written}).settings == prepare(None).settings
    assert {f"trainer.{name}" for name, _, change in rows if change == "free"} == set(OPERATIONAL)


def test_these_tests_pass_with_omegaconf_2_4_too():
    folder = ROOT / ".venv/omegaconf-2.4"
    if not folder.is_dir():
        pytest.skip("`make test` installs omegaconf 2.4 beside 2.3")
    check = "import omegaconf, pytest, sys; assert omegaconf.__version__ > '2.4'; sys.exit(pytest.main())"
    options = ["-q", "-p", "no:cacheprovider", "-k", "not omegaconf_2_4 and not hydra and not hparams"]
    done = subprocess.run(
        [sys.executable, "-c", check, str(Path(__file__).parent), "--noconftest", *options],
        env=os.environ | {"PYTHONPATH": f"{folder}:{ROOT / 'src'}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
