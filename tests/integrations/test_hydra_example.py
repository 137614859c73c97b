"""The Hydra example, run as a script: a new timestamped folder at every start, and the same run."""

import runpy
import sys
import time

from harness import at, kill
from integrations.warm import EXAMPLES
from safetensors.torch import load_file


def script(*arguments):
    def run(_):
        import digits

        digits.Digits.on_after_update = lambda self: at("after update", step=self.step)
        sys.argv = [str(EXAMPLES / "hydra_digits.py"), *arguments]
        runpy.run_path(sys.argv[0], run_name="__main__")

    return run


def final_bits(run_dir):
    files = max(run_dir.glob("checkpoints/step-*")).glob("*.safetensors")
    return {key: value.numpy().tobytes() for file in files for key, value in load_file(file).items()}


def test_a_killed_run_and_a_killed_sweep_resume_from_another_working_folder(warm_jobs):
    single, sweep = warm_jobs(dict, {}), warm_jobs(dict, {})
    short = ("trainer.max_epochs=2", "+trainer.checkpoint.every_steps=10")
    assert single.run(2, action=script(*short)).code == 0, single.log
    assert float(single.log.rpartition("accuracy ")[2].strip("%\n")) > 85
    expected = final_bits(single.folder / "runs/hydra_digits")

    for job, arguments, skip, run_dir in (
        (warm_jobs(dict, {}), short, 0, "runs/hydra_digits"),
        (sweep, ("--multirun", "lr=0.001,0.005", *short), 1, "runs/hydra_digits/lr=0.005"),
    ):
        job.attempt(2, [kill(1, "after update", step=25, skip=skip)], action=script(*arguments))
        time.sleep(1 - time.time() % 1)  # Hydra names its folder to the second.
        outcome = job.run(2, action=script(*arguments))
        assert outcome.code == 0 and outcome.log.count("Resuming from") == 1 + skip, outcome.log
        assert len(list(job.folder.glob("multirun/*/*" if skip else "outputs/*/*"))) > 1
        assert final_bits(job.folder / run_dir) == expected != {}
    assert final_bits(sweep.folder / "runs/hydra_digits/lr=0.001") != expected
