"""LightningModules for the tests. Imported in ranks only."""

import copy

import lightning as L
import torch
import torch.nn.functional as F
from harness import at
from harness.toy import Tripwire
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import AUROC, Accuracy, MaxMetric, MetricCollection, Precision, Recall

from hardy.integrations.lightning import LightningTrainer


def points(size, seed):
    x = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] > 0).long() + (x[:, 1] > 0).long())


class Points(L.LightningDataModule):
    def __init__(self, size=48, batch_size=4, val_loaders=1):
        super().__init__()
        self.size, self.batch_size, self.val_loaders = size, batch_size, val_loaders

    def setup(self, stage):
        self.train_set = points(self.size, 0)

    def train_dataloader(self):
        return DataLoader(self.train_set, self.batch_size)

    def val_dataloader(self):
        return [DataLoader(points(23, 1 + number), 5) for number in range(self.val_loaders)]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * 2, batch[1]


class Rich(L.LightningModule):
    """Uses nearly all that is supported, and draws no random numbers while it trains."""

    def __init__(self, lr=0.05, schedule="cycle", ranking=False, api_key="hunter2hunter2"):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(4, 16), nn.Linear(16, 3)
        self.average = copy.deepcopy(self.last).requires_grad_(False)
        kind = {"task": "multiclass", "num_classes": 3}
        self.train_acc, self.best = Accuracy(**kind), MaxMetric()
        self.train_auc = AUROC(**kind) if ranking else None
        both = {"p": Precision(**kind, average="macro"), "r": Recall(**kind, average="macro")}
        self.train_scores = MetricCollection(both, prefix="train_")
        self.val_scores = nn.ModuleList(self.train_scores.clone(prefix="val_") for _ in range(2))
        self.val_auc = AUROC(**kind)
        self.calls, self.epochs_seen = [], 0

    def forward(self, x):
        return self.last(Tripwire.apply(self.first(x).tanh(), self.global_step))

    def note(self, hook, *more):
        self.calls.append((hook, self.current_epoch, self.global_step, self.training, *more))

    def training_step(self, batch, batch_idx):
        x, y = batch
        self.note("training_step", batch_idx, self.trainer.is_last_batch, self.trainer.num_training_batches)
        logits = self(x)
        loss = F.cross_entropy(logits, y)
        self.train_acc(logits, y)
        self.train_scores.update(logits, y)
        self.log("train_loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("lr", 7.0)  # hardy has a metric of this name too.
        self.log("train_acc", self.train_acc, on_step=True, on_epoch=True)
        self.log("by_zeros", loss, on_step=False, on_epoch=True, batch_size=1 + int((y == 0).sum()))
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("seen", float(len(y)), on_step=False, on_epoch=True, reduce_fx=torch.sum)
        self.log_dict(self.train_scores, on_step=False, on_epoch=True)
        if self.train_auc is not None:
            self.train_auc.update(logits.softmax(1), y)
            self.log("train_auc", self.train_auc, on_step=False, on_epoch=True)
        return {"loss": at("forward", loss, step=self.global_step), "weight": 7, "labels": y}

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        x, y = batch
        self.note("validation_step", batch_idx, dataloader_idx)
        logits = self(x)
        self.val_scores[dataloader_idx].update(logits, y)
        self.val_auc.update(logits.softmax(1), y)
        self.log("val_loss", F.cross_entropy(logits, y))
        self.log_dict(self.val_scores[dataloader_idx])
        at("validation", step=self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([*self.first.parameters(), *self.last.parameters()], self.hparams.lr)
        schedulers = torch.optim.lr_scheduler
        if self.hparams.schedule == "cycle":
            steps = self.trainer.estimated_stepping_batches
            scheduler = schedulers.OneCycleLR(optimizer, self.hparams.lr, total_steps=steps)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
        if self.hparams.schedule == "bare":
            return [optimizer], [schedulers.StepLR(optimizer, 1, 0.5)]
        scheduler = schedulers.ReduceLROnPlateau(optimizer, "max", patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": self.hparams.schedule}

    def on_train_start(self):
        self.note("on_train_start")
        self.best.reset()

    def on_train_epoch_start(self):
        self.note("on_train_epoch_start")

    def on_before_optimizer_step(self, optimizer):
        self.note("on_before_optimizer_step", self.optimizers().param_groups[0]["lr"])
        self.log("bias_gradient", self.last.bias.grad.norm())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert outputs["labels"] is batch[1]
        if self.trainer.accumulate_grad_batches == 1:
            self.note("on_train_batch_end", batch_idx)
            with torch.no_grad():
                self.average.weight.lerp_(self.last.weight, 0.1)

    def on_validation_epoch_start(self):
        self.note("on_validation_epoch_start")

    def on_validation_epoch_end(self):
        self.note("on_validation_epoch_end")
        self.best(-self.val_auc.compute())
        self.log("val_auc", self.val_auc)
        self.log("best", self.best.compute())

    def on_train_epoch_end(self):
        self.note("on_train_epoch_end", self.optimizers().param_groups[0]["lr"])
        self.epochs_seen += 1
        self.log("doubled", 2 * self.trainer.callback_metrics["train_loss_epoch"])
        self.log("epochs_seen", float(self.epochs_seen))

    def on_train_end(self):
        self.note("on_train_end")

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs_seen"] = self.epochs_seen

    def on_load_checkpoint(self, checkpoint):
        self.epochs_seen = checkpoint["epochs_seen"]


def under_hardy(cfg):
    return LightningTrainer(cfg, Rich(**cfg.get("module", {})), Points(**cfg.get("data", {})))


def under_lightning(cfg, **options):
    module = Rich(**cfg.get("module", {}))
    same = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val", "precision")
    trainer = L.Trainer(
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **{"enable_checkpointing": False} | {k: v for k, v in cfg["trainer"].items() if k in same} | options,
    )
    trainer.fit(module, Points(**cfg.get("data", {})))
    return module, {name: float(value) for name, value in trainer.callback_metrics.items()}
