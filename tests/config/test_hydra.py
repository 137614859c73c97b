import subprocess
import sys

import pytest

from hardy.config.loading import prepare

SCRIPT = """
import hydra
from hardy.config.loading import prepare

@hydra.main(config_path=".", config_name="conf", version_base="1.3")
def main(cfg):
    config = prepare(cfg)
    assert config.tree.out.endswith(".log") and config.flat["out"] == "${now:%f}.log"
    print("settings", config.settings.run_dir, config.settings.init_from)

main()
"""


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "conf.yaml").write_text("lr: 1\nout: ${now:%f}.log\ntrainer: {max_steps: 5, init_from: w}")

    def launch(*args):
        command = [sys.executable, "train.py", *args, "hydra.job.chdir=true"]
        output = subprocess.check_output(command, cwd=tmp_path, text=True)
        return [line.split()[1:] for line in output.splitlines() if line.startswith("settings")]

    return launch


def test_hydras_timestamped_folder_does_not_move_the_run(launch, tmp_path):
    assert launch("lr=2") == [[f"{tmp_path}/runs/train", f"{tmp_path}/w"]]


def test_each_job_of_a_sweep_has_a_folder_that_it_finds_again(launch, tmp_path):
    first = [run_dir for run_dir, _ in launch("-m", "lr=1,2")]
    wider_and_longer = [run_dir for run_dir, _ in launch("-m", "lr=0,1,2", "trainer.max_steps=9")]
    assert first == wider_and_longer[1:] == [f"{tmp_path}/runs/train/lr=1", f"{tmp_path}/runs/train/lr=2"]


def test_a_sweep_over_the_length_shares_no_folder(launch):
    short, long = launch("-m", "trainer.max_steps=5,9")
    assert short != long


def test_a_sweep_over_a_hidden_value_shares_no_folder(launch):
    (english, _), (german, _) = launch("-m", "+lang_token=english,german", "+task_token=sum")
    assert english != german
    assert "english" not in english
    assert "task_token" not in english


def test_hydra_being_imported_changes_nothing():
    import hydra.core.hydra_config  # noqa: F401

    assert prepare({"trainer": {"run_dir": "a"}}).settings.run_dir == "a"
