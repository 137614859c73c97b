"""Trains an existing LightningModule, unchanged."""

from hardy.integrations.lightning.trainer import LightningTrainer

__all__ = ["LightningTrainer"]
