"""A character-level GPT on lines of Python, in batches of about so many tokens, each token counting alike.

hardy run --nproc-per-node 2 examples/token_budget.py [key=value ...]
"""

import random
import sysconfig
from pathlib import Path

import torch
import torch.nn.functional as F
from char_gpt import GPT
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import hardy

CONFIG = Path(__file__).parents[1] / "configs/token_budget.yaml"
PAD = 0


def read_lines(module, longest):
    text = Path(sysconfig.get_path("stdlib"), module).read_text().encode("ascii", "ignore")
    return [b"\n" + line.strip()[:longest] for line in text.splitlines() if line.strip()]


def pad(lines):
    return pad_sequence([torch.tensor(list(line)) for line in lines], batch_first=True, padding_value=PAD)


class TokenBudget:
    """Lines of a similar length, as many as fit. How many batches that makes is not known beforehand."""

    def __init__(self, lines, tokens):
        self.lengths, self.tokens = [len(line) for line in lines], tokens

    def __iter__(self):
        batches, longest = [[]], 0
        for index in sorted(range(len(self.lengths)), key=lambda i: self.lengths[i] * random.uniform(1, 1.5)):
            longest = max(longest, self.lengths[index])
            if batches[-1] and longest * (len(batches[-1]) + 1) > self.tokens:
                batches.append([])
                longest = self.lengths[index]
            batches[-1].append(index)
        random.shuffle(batches)
        return iter(batches)


class Lines(hardy.Trainer):
    def configure_model(self):
        return GPT(**self.cfg.model)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.parameters(), self.cfg.lr)

    def loader(self, module):
        lines = read_lines(module, self.cfg.model.context)
        return DataLoader(lines, batch_sampler=TokenBudget(lines, self.cfg.tokens), collate_fn=pad)

    def train_dataloader(self):
        return self.loader(self.cfg.train_module)

    def val_dataloader(self):
        return self.loader(self.cfg.val_module)

    def training_step(self, batch):
        logits, targets = self.model(batch[:, :-1]), batch[:, 1:]
        loss = F.cross_entropy(logits.transpose(1, 2), targets, ignore_index=PAD)
        return {"loss": loss, "weight": (targets != PAD).sum()}

    def validation_step(self, batch):
        return self.training_step(batch)


if __name__ == "__main__":
    trainer = Lines(hardy.load_config(CONFIG))
    result = trainer.fit()
    if trainer.rank == 0:
        print(f"step {result.step}: validation loss {result.metrics['val/loss']:.3f} a token")
