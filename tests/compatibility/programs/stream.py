"""An IterableDataset with two workers. With `stateful=true` it keeps its position; otherwise it is read again."""

import random

import torch
from common import collate, config, draw, network, report, sample, signal_at
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import hardy


class Stream(IterableDataset):
    position = 0

    def __iter__(self):
        worker, shift = get_worker_info(), draw()
        return self.read(range(worker.id, 64, worker.num_workers), shift + self.worker_shift)

    def read(self, indices, shift):
        for index in indices:
            x, y = sample(index)
            yield x, y + shift


class StatefulStream(Stream):
    def read(self, indices, shift):
        for item in super().read(indices[self.position :], shift):
            self.position += 1
            yield item

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class BySeed(Stream):
    def __iter__(self):
        worker = get_worker_info()
        return self.read(random.Random(worker.seed).sample(range(worker.id, 64, 2), 32), 0)


def start_worker(_):
    get_worker_info().dataset.worker_shift = draw()


class Streaming(hardy.Trainer):
    def configure_model(self):
        return network()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def train_dataloader(self):
        stream = BySeed() if self.cfg.get("by_seed") else StatefulStream() if self.cfg.stateful else Stream()
        return DataLoader(stream, 4, num_workers=2, collate_fn=collate, worker_init_fn=start_worker)

    def training_step(self, batch):
        signal_at(self.step)
        x, y = batch
        return (self.model(x) - y).square().mean()


if __name__ == "__main__":
    trainer = Streaming(dict(hardy.load_config()) | config(max_epochs=3, checkpoint={"every_steps": 8}))
    report(trainer, trainer.fit())
