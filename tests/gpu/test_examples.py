"""The examples, run as scripts on two emulated GPUs."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from checkpoint.tools import read_state
from gpu.tools import EMULATE
from harness import at, kill
from harness.rank import plain
from research.test_huggingface import save_tiny_gpt2

pytestmark = [pytest.mark.cuda, pytest.mark.emulated]

EXAMPLES = Path(__file__).parents[2] / "examples"
SHORT = ["trainer.max_steps=8"]
TINY_GPT = ["model.width=16", "model.layers=1", "warm_up=2"]
ARGUMENTS = {
    "char_gpt": [*SHORT, *TINY_GPT],
    "damaged_digits": ["trainer.max_epochs=1"],
    "fine_tune": [*SHORT, "model=tiny", "context=16", "warm_up=2", "trainer.compile=false"],
    "gan": SHORT,
    "hydra_digits": ["+trainer.max_steps=8", "hydra.job.chdir=false"],
    "lightning_digits": ["trainer.max_epochs=1"],
    "multi_task": SHORT,
    "population": ["rounds=2", "epochs_per_round=1", "first_rates=[1e-3,1e-2]", "batch_size=100", "width=4"],
    "sharded_fine_tune": [*SHORT, "model=tiny", "context=16", "warm_up=2"],
    "streaming": [*SHORT, *TINY_GPT],
    "teacher": ["trainer.max_epochs=2", "batch_size=180"],
    "token_budget": [*SHORT, "model.width=16", "model.layers=1"],
}


def test_every_example_is_listed():
    assert {script.stem for script in EXAMPLES.glob("*.py")} == {*ARGUMENTS, "digits", "demo"}


def test_the_digits_survive_a_killed_rank_under_hardy_run(tmp_path):
    changes = ["trainer.accelerator=cuda", "trainer.max_epochs=6"]  # The demo on the CPU trains in full.
    command = [EMULATE, sys.executable, EXAMPLES / "demo.py", tmp_path, *changes]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "The weights are identical" in done.stdout, done.stdout + done.stderr
    assert done.stderr.count("on 2 cuda rank(s)") == 3


BAD_LABEL = """
import fakecuda, torch, hardy

class Labelled(hardy.Trainer):
    def configure_model(self): return torch.nn.Linear(1, 1)
    def configure_optimizers(self): return torch.optim.SGD(self.model.parameters())
    def train_dataloader(self): return torch.utils.data.DataLoader(torch.arange(16.0)[:, None], 4)
    def training_step(self, batch):
        fakecuda.state.sticky = int(6 in batch)
        return self.model(batch).mean()

Labelled({"trainer": {"run_dir": "run", "max_epochs": 1}}).fit()
"""


def test_replay_finds_the_sample_that_trips_an_assert(tmp_path):
    (tmp_path / "train.py").write_text(BAD_LABEL)
    ran, replayed = (
        subprocess.run(
            [EMULATE, sys.executable, "-m", "hardy", *words], cwd=tmp_path, capture_output=True, text=True
        )
        for words in (["run", "train.py"], ["replay", "run"])
    )
    assert ran.returncode == 0 and "Quarantined train sample 6 at step 1" in ran.stderr, ran.stderr
    assert "At fault: sample 6\n" in replayed.stdout, replayed.stdout + replayed.stderr


def as_script(name):
    def run(_):
        from hardy.step.stepper import Stepper

        step = Stepper.run
        Stepper.run = lambda self, batch: (at("step", step=self._progress.step), step(self, batch))[1]
        sys.path.insert(0, str(EXAMPLES))
        sys.argv = [str(EXAMPLES / f"{name}.py"), *ARGUMENTS[name]]
        runpy.run_path(sys.argv[0], run_name="__main__")

    return run


def final_states(job):
    runs = sorted(folder.parent for folder in job.folder.glob("runs/**/checkpoints"))
    states = [read_state(max(run.glob("checkpoints/step-*"))) for run in runs]
    return [plain([state["attributes"], state["optimizers"], state["progress"]["step"]]) for state in states]


@pytest.mark.parametrize("name", ARGUMENTS)
def test_an_example_survives_a_killed_rank(gpu_job, monkeypatch, name):
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # On a GPU, transformers would download kernels.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    job, calm = gpu_job(dict), gpu_job(dict)
    for each, faults in ((job, [kill(1, "step", step=5)]), (calm, [])):
        if name.endswith("fine_tune"):
            assert each.attempt(action=lambda _: save_tiny_gpt2("tiny")).code == 0, each.log
        outcome = each.run(2, faults, action=as_script(name))
        assert (outcome.code, outcome.attempts) == (0, 1 + len(faults)), outcome.log
    assert final_states(job) == final_states(calm) != []
    assert "on 2 cuda rank(s)" in job.log
