"""A character-level GPT on an endless stream of files, which resumes in the middle of a file.

hardy run --nproc-per-node 2 examples/streaming.py [key=value ...]
"""

import sysconfig
from pathlib import Path

import torch
from char_gpt import CHARACTERS, CharGPT
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import hardy

CONFIG = Path(__file__).parents[1] / "configs/streaming.yaml"


class Windows(IterableDataset):
    """Round and round the files. Each worker has its own files; hardy divides the batches among the ranks."""

    def __init__(self, files, length):
        self.files, self.length = files, length
        self.file, self.offset = 0, 0

    def __iter__(self):
        worker = get_worker_info()
        files = self.files[worker.id :: worker.num_workers] if worker else self.files
        while True:
            with files[self.file % len(files)].open("rb") as source:
                source.seek(self.offset)
                while len(window := source.read(self.length)) == self.length:
                    self.offset += self.length  # Before the yield, since the state is taken right after it.
                    yield torch.tensor(list(window)).clamp(max=CHARACTERS - 1)
            self.file, self.offset = self.file + 1, 0

    def state_dict(self):
        return {"file": self.file, "offset": self.offset}

    def load_state_dict(self, state):
        self.file, self.offset = state["file"], state["offset"]


class Streaming(CharGPT):
    def loader(self, train):
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        files = [path for n, path in enumerate(modules) if (n % 10 != 0) == train]
        windows = Windows(files, self.cfg.model.context + 1)
        return DataLoader(windows, self.cfg.batch_size, num_workers=self.cfg.num_workers)

    def train_dataloader(self):
        return self.loader(train=True)

    def val_dataloader(self):
        return self.loader(train=False)


if __name__ == "__main__":
    trainer = Streaming(hardy.load_config(CONFIG))
    result = trainer.fit()
    if trainer.rank == 0:
        print(f"step {result.step}: validation loss {result.metrics['val/loss']:.3f}")
