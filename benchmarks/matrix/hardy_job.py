"""hardy with its defaults, but for the checkpoint interval and the timeouts."""

from matrix.workload import CHECKPOINT_EVERY, EPOCHS, Workload
from torch.utils.data import DataLoader

import hardy


class Job(hardy.Trainer):
    workload: Workload

    def configure_model(self):
        return self.workload.model()

    def configure_optimizers(self):
        return self.workload.optimizer(self.model)

    def train_dataloader(self):
        return DataLoader(self.workload, self.workload.batch_size, shuffle=True, num_workers=1)

    def val_dataloader(self):
        return DataLoader(self.workload.validation_set, self.workload.batch_size)

    def training_step(self, batch):
        return self.workload.loss(self.model, batch, self.step)

    def validation_step(self, batch):
        return {"loss": self.workload.validation_losses(self.model, batch).mean()}

    def on_after_update(self):
        self.workload.updated(self.model)


def train(workload: Workload) -> None:
    settings = {
        "run_dir": str(workload.run_dir),
        "accelerator": "cpu",
        "max_epochs": EPOCHS,
        "checkpoint": {"every_steps": CHECKPOINT_EVERY},
        "faults": {"sample_timeout": workload.timeout, "step_timeout": workload.timeout},
    }
    job = Job({"trainer": settings})
    job.workload = workload
    result = job.fit()
    workload.finished(job.model, result.metrics["val/loss"])
