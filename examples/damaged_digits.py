"""The digits again, from files, on a bad day. The run finishes, and `hardy events` names what was wrong.

hardy run --nproc-per-node 2 examples/damaged_digits.py
hardy events runs/damaged_digits
"""

import os
import signal
from pathlib import Path

import numpy as np
import torch
from digits import CONFIG, DigitImages, Digits
from torch.utils.data import DataLoader

import hardy

TRUNCATED, ODD_SHAPE, NOT_A_NUMBER, KILLS_A_WORKER_ONCE = (17, 803), 402, 1200, 555


def write_files(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(DigitImages(train=True).images.numpy()):
        image = image[:, :7] if index == ODD_SHAPE else image * np.nan if index == NOT_A_NUMBER else image
        np.save(folder / f"{index}.npy", image)
    for index in TRUNCATED:
        os.truncate(folder / f"{index}.npy", 100)


class DigitFiles(DigitImages):
    def __init__(self, folder):
        super().__init__(train=True)
        self.folder = folder

    def read(self, index):
        if index == KILLS_A_WORKER_ONCE and not (self.folder / "killed").exists():
            (self.folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.from_numpy(np.load(self.folder / f"{index}.npy"))


class DamagedDigits(Digits):
    def train_dataloader(self):
        folder = Path(self.run_dir, "data")
        if self.rank == 0 and not (folder / "killed").exists():
            write_files(folder)
        torch.distributed.barrier()
        return DataLoader(
            DigitFiles(folder), self.cfg.batch_size, shuffle=True, num_workers=self.cfg.num_workers
        )


if __name__ == "__main__":
    trainer = DamagedDigits(hardy.load_config(CONFIG, CONFIG.with_name("damaged_digits.yaml")))
    result = trainer.fit()
    if trainer.rank == 0:
        print(f"step {result.step}: validation accuracy {result.metrics['val/acc']:.2%}")
