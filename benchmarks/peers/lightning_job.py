"""The workload in Lightning: frequent checkpoints, `ckpt_path="last"`, a stateful loader and a seed for each step."""

# ruff: noqa: E402
import os

from lean import hide_optional_libraries

hide_optional_libraries()

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler
from workload import Workload


def train(workload: Workload) -> None:
    class Job(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = workload.model()

        def configure_optimizers(self):
            return workload.optimizer(self.model)

        def train_dataloader(self):
            dataset = workload.dataset()
            sampler = StatefulDistributedSampler(dataset, self.trainer.world_size, self.global_rank)
            return StatefulDataLoader(dataset, workload.batch_size, sampler=sampler)

        def training_step(self, batch):
            # Lightning saves no random state, so dropout would differ after a resume.
            torch.default_generator.manual_seed(self.global_step * self.trainer.world_size + self.global_rank)
            return workload.loss(self.model, batch)

        def on_train_batch_end(self, *_):
            workload.finished(self.global_step, self.model)

    lightning.seed_everything(0)
    saves = ModelCheckpoint(
        workload.folder / "run",
        every_n_train_steps=workload.checkpoint_every,
        save_top_k=0,
        save_last=True,
        enable_version_counter=False,
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        strategy="ddp",
        max_steps=workload.steps,
        max_epochs=-1,
        callbacks=[saves],
        deterministic=True,
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Job(), ckpt_path="last")


if __name__ == "__main__":
    train(Workload.from_command_line())
