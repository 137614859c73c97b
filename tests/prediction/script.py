"""Trains and then predicts. Rank 1 is killed once in training, and twice in the prediction."""

import os
import signal
from pathlib import Path

from prediction.tools import DEFAULTS, Learner


class Dying(Learner):
    def die_once(self, name):
        if self.rank == 1 and not Path(name).exists():
            Path(name).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def training_step(self, batch):
        if self.step == 2:
            self.die_once("died-training")
        return super().training_step(batch)

    def predict_step(self, batch):
        if (first := int(batch["id"][0])) in (88, 184):
            self.die_once(f"died-{first}")
        return super().predict_step(batch)


if __name__ == "__main__":
    trainer = Dying(
        DEFAULTS | {"trainer": DEFAULTS["trainer"] | {"run_dir": "run", "max_steps": 4, "accelerator": "cpu"}}
    )
    trainer.fit()
    trainer.predict("out")
