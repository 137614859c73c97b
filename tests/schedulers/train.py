"""The trainer that scheduler tests submit. Files in its folder steer it, so no test relies on timing."""

import hashlib
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hardy
from hardy.cluster import current_job


class Steered(hardy.Trainer):
    def configure_model(self):
        if Path(f"ecc-on-{socket.gethostname()}").exists():
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 1))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def train_dataloader(self):
        x = torch.randn(90, 4, generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=4, shuffle=True)

    def training_step(self, batch):
        job = current_job()
        if self.step >= 3 and Path(f"crash-on-{socket.gethostname()}").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if self.step == 3 and Path(f"interrupt-{(job and job.array_task) or 'all'}").exists():
            os.kill(os.getpid(), signal.SIGUSR1)
        if Path("kill-once").exists():
            Path("kill-once").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        if Path("typo").exists():
            raise NameError("name 'modle' is not defined")
        if Path("slow").exists():
            time.sleep(1)
        x, y = batch
        return (self.model(x) - y).square().mean()


if __name__ == "__main__":
    run_dir = f"runs/{time.time_ns()}" if Path("timestamped").exists() else "run"
    defaults = ["trainer.max_steps=300", "trainer.accelerator=cpu", f"trainer.run_dir={run_dir}"]
    typed = sys.argv[1:]
    sys.argv[1:] = [*defaults, *(word for word in typed if word.startswith("trainer."))]
    trainer = Steered(hardy.load_config())
    Path(f"gpus-of-{trainer.rank}").write_text(str(os.environ.get("CUDA_VISIBLE_DEVICES")))
    trainer.fit()
    if trainer.rank == 0:
        weights = b"".join(value.numpy().tobytes() for value in trainer.model.state_dict().values())
        result = {"weights": hashlib.sha256(weights).hexdigest(), "arguments": typed}
        result |= {"carried": os.environ.get("CARRIED"), "set_up": os.environ.get("SET_UP")}
        with open("results.jsonl", "a") as file:
            file.write(json.dumps(result) + "\n")
