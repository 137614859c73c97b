"""Lightning with `ckpt_path="last"`, a stateful loader, timeouts, the random state and a save on SIGTERM."""

import os
from datetime import timedelta

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from matrix.workload import CHECKPOINT_EVERY, EPOCHS, Workload
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler


class Job(lightning.LightningModule):
    def __init__(self, workload: Workload):
        super().__init__()
        self.workload, self.model = workload, workload.model()

    def configure_optimizers(self):
        return self.workload.optimizer(self.model)

    def train_dataloader(self):
        sampler = StatefulDistributedSampler(self.workload)
        sampler.set_epoch(self.current_epoch)  # On resume Lightning starts the loader before it does this.
        return StatefulDataLoader(
            self.workload,
            self.workload.batch_size,
            sampler=sampler,
            num_workers=1,
            timeout=self.workload.timeout,
            generator=torch.Generator(),  # Or starting it would draw from the restored random state.
        )

    def val_dataloader(self):
        samples = self.workload.validation_set
        sampler = DistributedSampler(samples, shuffle=False)  # What Lightning would add.
        return DataLoader(samples, self.workload.batch_size, sampler=sampler)

    def training_step(self, batch):
        return self.workload.loss(self.model, batch, self.global_step)

    def validation_step(self, batch):
        self.log("val/loss", self.workload.validation_losses(self.model, batch).mean(), sync_dist=True)

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.workload.updated(self.model)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["random"] = torch.get_rng_state()  # seed_everything makes it the same on all ranks.

    def on_load_checkpoint(self, checkpoint):
        torch.set_rng_state(checkpoint["random"])


class SaveOnSigterm(lightning.Callback):
    """`save_on_exception` would also save when one rank raises alone, in the middle of a step."""

    def on_exception(self, trainer, module, exception):
        if isinstance(exception, SIGTERMException):
            trainer.save_checkpoint(module.workload.run_dir / "last.ckpt")


def train(workload: Workload) -> None:
    lightning.seed_everything(0)
    saves = ModelCheckpoint(
        workload.run_dir, every_n_train_steps=CHECKPOINT_EVERY, save_last=True, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy=DDPStrategy(timeout=timedelta(seconds=workload.timeout)),
        max_epochs=EPOCHS,
        callbacks=[saves, SaveOnSigterm()],
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    job = Job(workload)
    trainer.fit(job, ckpt_path="last")
    workload.finished(job.model, trainer.callback_metrics["val/loss"].item())
