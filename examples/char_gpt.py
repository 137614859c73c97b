"""A character-level GPT that learns to write Python from the standard library's source.

hardy run --nproc-per-node 2 examples/char_gpt.py [key=value ...]
"""

import math
import sysconfig
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import hardy

CONFIG = Path(__file__).parents[1] / "configs/char_gpt.yaml"
CHARACTERS = 128


class Source(Dataset):
    """Windows of text. Every tenth module is held out."""

    def __init__(self, context, train):
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        text = b"".join(path.read_bytes() for n, path in enumerate(modules) if (n % 10 != 0) == train)
        self.text = torch.frombuffer(bytearray(text), dtype=torch.uint8).clamp(max=CHARACTERS - 1)
        self.context = context

    def __len__(self):
        return (len(self.text) - 1) // self.context

    def __getitem__(self, index):
        return self.text[index * self.context : (index + 1) * self.context + 1].long()


class GPT(nn.Module):
    def __init__(self, context, width, layers, heads, dropout):
        super().__init__()
        self.characters = nn.Embedding(CHARACTERS, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, dropout, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, CHARACTERS, bias=False)
        self.head.weight = self.characters.weight
        for embedding in (self.characters, self.positions):
            nn.init.normal_(embedding.weight, std=0.05)

    def forward(self, text):
        x = self.characters(text) + self.positions.weight[: text.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(text.shape[1], text.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(self.norm(x))

    @torch.no_grad()
    def write(self, prompt, length):
        text = torch.tensor([list(prompt.encode())], device=self.head.weight.device)
        for _ in range(length):
            logits = self(text[:, -self.positions.num_embeddings :])[:, -1]
            text = torch.cat([text, torch.multinomial((logits / 0.7).softmax(1), 1)], 1)
        return bytes(text[0].tolist()).decode()


class CharGPT(hardy.Trainer):
    def configure_model(self):
        return GPT(**self.cfg.model)

    def configure_optimizers(self):
        def warm_up_then_cosine(step):
            return (
                min(1, (step + 1) / self.cfg.warm_up) * (1 + math.cos(math.pi * step / self.total_steps)) / 2
            )

        optimizer = torch.optim.AdamW(self.model.parameters(), lr=self.cfg.lr, betas=(0.9, 0.95))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_cosine)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def train_dataloader(self):
        return DataLoader(Source(self.cfg.model.context, train=True), self.cfg.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Source(self.cfg.model.context, train=False), self.cfg.batch_size, shuffle=True)

    def training_step(self, batch):
        return F.cross_entropy(self.model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])

    def validation_step(self, batch):
        return {"loss": self.training_step(batch)}


if __name__ == "__main__":
    trainer = CharGPT(hardy.load_config(CONFIG))
    result = trainer.fit()
    if trainer.rank == 0:
        print(f"step {result.step}: validation loss {result.metrics['val/loss']:.3f}\n")
        print(trainer.model.eval().write("def ", 300))
