"""`hardy verify` and `hardy export`, and row R9: the ways to name a checkpoint."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from checkpoint.tools import flip_bit, read_state, tree_of
from harness import Job, Toy
from harness.toy import Net
from safetensors.torch import load_file
from torch import nn

from hardy.checkpoint.catalog import locate
from hardy.cli import main
from hardy.errors import UsageError


def tied_net():
    net = Net(8)
    net.words, net.head = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)
    net.head.weight = net.words.weight
    net.image = nn.Conv2d(3, 4, 2).to(torch.bfloat16, memory_format=torch.channels_last)
    return net


class Counted(nn.Module):
    def get_extra_state(self):
        return {"calls": 3}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Tied(Toy):
    def configure_model(self):
        super().configure_model()
        self.ema, self.counted = tied_net().requires_grad_(False), Counted()
        return tied_net()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    changes = {"trainer.checkpoint.mode": "max", "trainer.checkpoint.milestone_steps": 10}
    job = Job(tmp_path_factory.mktemp("finished"), Tied, **changes)
    job.outcome = job.run(1)
    return job


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished.run_dir, tmp_path / "run [1]")


def hardy(*arguments):
    try:
        return main(list(map(str, arguments)))
    except SystemExit as ending:
        return ending.code


@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
def test_a_plain_module_loads_an_export_strictly(finished, tmp_path, suffix):
    file = tmp_path / "new folder" / f"weights.{suffix}"
    assert hardy("export", finished.run_dir, "-o", file) == 0
    plain = tied_net()
    # Neither loader can import a class, so neither can need hardy.
    state = load_file(file) if suffix == "safetensors" else torch.load(file, weights_only=True)
    plain.load_state_dict(state, strict=True)
    torch.testing.assert_close(dict(plain.state_dict()), finished.outcome.tensors, rtol=0, atol=0)


def test_export_takes_the_best_a_step_another_attribute_or_a_part(finished, tmp_path):
    def exported(*options):
        assert hardy("export", finished.run_dir, "-o", tmp_path / "w.safetensors", *options) == 0
        return {name: tensor.clone() for name, tensor in load_file(tmp_path / "w.safetensors").items()}

    def saved(step):
        return read_state(locate(finished.run_dir, step)[0].path)["attributes"]

    best = finished.outcome.result["best_step"]
    assert best != finished.outcome.result["step"]
    torch.testing.assert_close(exported("--checkpoint", "best"), saved(best)["model"], check_stride=False)
    torch.testing.assert_close(exported("-c", 20, "--attribute", "ema"), saved(20)["ema"])
    nn.Linear(32, 1).load_state_dict(exported("-a", "model.last"))


def test_what_safetensors_cannot_hold_goes_to_a_pt_file(finished, tmp_path, capsys):
    assert hardy("export", finished.run_dir, "-a", "counted", "-o", tmp_path / "c.safetensors") == 2
    assert "_extra_state. Export to a .pt file" in capsys.readouterr().err
    assert hardy("export", finished.run_dir, "-a", "counted", "-o", tmp_path / "c.pt") == 0
    (plain := Counted()).load_state_dict(torch.load(tmp_path / "c.pt"))
    assert plain.calls == 3


@pytest.mark.parametrize(
    ("options", "told"),
    [
        (["-o", "w.bin"], "must end in .safetensors or .pt"),
        (["-o", "w.pt", "-c", "7"], "no step 7. Its checkpoints are of steps 10, "),
        (["-o", "w.pt", "-c", "newest"], "expected latest, best or a step"),
        (["-o", "w.pt", "-a", "teacher"], "Choose --attribute from: model, counted, ema, ema.first"),
    ],
)
def test_export_explains_wrong_usage(finished, tmp_path, monkeypatch, capsys, options, told):
    monkeypatch.chdir(tmp_path)
    assert hardy("export", finished.run_dir, *options) == 2
    assert told in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_export_writes_nothing_from_a_damaged_checkpoint_and_overwrites_none(run, tmp_path, capsys):
    part = max(run.glob("checkpoints/step-*")) / "part-00000.safetensors"
    assert hardy("export", run, "-o", part) == 2
    flip_bit(part, "model.last.weight")
    assert hardy("export", run, "-o", tmp_path / "out" / "w.safetensors") == 1
    assert "'model.last.weight' in part-00000.safetensors does not match" in capsys.readouterr().err
    assert not list((tmp_path / "out").iterdir())


def test_verify_passes_an_intact_run_without_importing_torch(finished):
    code = "import sys, hardy.cli as cli; sys.exit(cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code, "verify", finished.run_dir], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    *lines, total = done.stdout.splitlines()
    assert [line.split()[:2] for line in lines] == [[folder.name, "ok"] for folder in finished.checkpoints]
    assert total == f"{len(lines)} of {len(lines)} intact."


def test_verify_names_each_kind_of_trouble_and_changes_nothing(run, capsys):
    flipped, cut_short, aside, *intact = sorted(run.glob("checkpoints/step-*"))
    flip_bit(flipped / "part-00000.safetensors")
    (cut_short / "manifest.json").unlink()
    (cut_short.parent / f".unfinished-{cut_short.name}").touch()
    (aside.parent / f".set-aside-{aside.name}").write_text("Rolled back")
    before = tree_of(run)
    assert hardy("verify", run, "--json") == 1
    found = json.loads(capsys.readouterr().out)
    assert [row["state"] for row in found] == ["damaged", "unfinished", "set aside"] + ["ok"] * len(intact)
    assert "does not match its checksum" in found[0]["reason"]
    assert (hardy("verify", flipped), hardy("verify", intact[0])) == (1, 0)
    assert tree_of(run) == before


def test_every_way_of_naming_a_checkpoint_finds_it(run, tmp_path, monkeypatch):
    newest = max(run.glob("checkpoints/step-*"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (run / "manifest.json").write_text("a dataset's, say")
    places = [run, newest.parent, newest, newest / "manifest.json", newest / "part-00000.safetensors"]
    for number, place in enumerate(places):
        relative = place.relative_to(tmp_path)
        (link := tmp_path / f"link{number}").symlink_to(place)
        for form in (
            place,
            relative,
            f"{place}/",
            f"{tmp_path}/./{relative}",
            f"~/{relative}",
            f"file://{place}",
            link,
        ):
            assert locate(str(form))[0].path == str(newest), form


def test_checkpoints_may_live_on_another_disk_behind_a_link(run, tmp_path):
    (run / "checkpoints").symlink_to((run / "checkpoints").rename(tmp_path / "big disk"))
    assert (
        locate(str(run))[0].name == locate(str(run / "checkpoints"))[0].name == max(run.glob("*/step-*")).name
    )


def test_resume_from_takes_such_a_name(finished, jobs):
    milestone = locate(finished.run_dir, 30)[0]
    job = jobs(
        Tied, trainer__checkpoint__mode="max", trainer__resume_from=f"file://{milestone}/./manifest.json"
    )
    assert job.run(1).state == finished.outcome.state
    assert min(job.batches) == 30


@pytest.mark.parametrize(
    ("wrong", "told"),
    [
        ("events", "Expected a run folder .* It holds: 000001-rank0"),
        ("chekpoints", "missing or empty; beside it are: attempts, checkpoints"),
        ("no/such/folder", "so is the folder above it"),
        ("status.json", "a file outside any hardy checkpoint"),
    ],
)
def test_a_wrong_path_says_what_was_expected_and_what_is_there(finished, wrong, told):
    with pytest.raises(UsageError, match=told):
        locate(f"{finished.run_dir}/{wrong}")
