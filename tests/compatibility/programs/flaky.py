"""A plain trainer. The variables BAD_SAMPLE and BAD_STEP name a sample and a step that fail."""

import torch
from common import Samples, config, fires, network, report, signal_at
from torch.utils.data import DataLoader, Sampler

import hardy

SIZE = 80


class FlakySamples(Samples):
    def __getitem__(self, index):
        if fires("BAD_SAMPLE", index):
            raise ValueError("a damaged sample")
        return super().__getitem__(index)


class BlockShuffle(Sampler):
    """Shuffles within blocks of two batches, so that a test knows about when a sample is read."""

    def __len__(self):
        return SIZE

    def __iter__(self):
        for start in range(0, SIZE, 8):
            yield from (start + torch.randperm(8)).tolist()


class Flaky(hardy.Trainer):
    def configure_model(self):
        return network()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def train_dataloader(self):
        return DataLoader(FlakySamples(SIZE), 4, sampler=BlockShuffle())

    def training_step(self, batch):
        signal_at(self.step)
        if fires("BAD_STEP", self.step):
            raise RuntimeError("a failing step")
        x, y = batch
        return (self.model(x) - y).square().mean()


if __name__ == "__main__":
    trainer = Flaky(config(max_epochs=1, checkpoint={"every_steps": 8}))
    report(trainer, trainer.fit())
