"""The workload in hardy."""

from torch.utils.data import DataLoader
from workload import Workload

import hardy


def train(workload: Workload) -> None:
    class Job(hardy.Trainer):
        def configure_model(self):
            return workload.model()

        def configure_optimizers(self):
            return workload.optimizer(self.model)

        def train_dataloader(self):
            return DataLoader(workload.dataset(), workload.batch_size, shuffle=True)

        def training_step(self, batch):
            return workload.loss(self.model, batch)

        def on_after_update(self):
            workload.finished(self.updates, self.model)

    settings = {
        "run_dir": str(workload.folder / "run"),
        "accelerator": "cpu",
        "max_steps": workload.steps,
        "checkpoint": {"every_steps": workload.checkpoint_every or None},
    }
    Job({"trainer": settings}).fit()


if __name__ == "__main__":
    train(Workload.from_command_line())
