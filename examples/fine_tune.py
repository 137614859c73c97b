"""Fine-tunes a Hugging Face language model on the Python reference that ships with the interpreter.

pip install ".[huggingface]"
hardy run --nproc-per-node 2 examples/fine_tune.py [key=value ...]
"""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import hardy

CONFIG = Path(__file__).parents[1] / "configs/fine_tune.yaml"


class FineTune(hardy.Trainer):
    def configure_model(self):
        return AutoModelForCausalLM.from_pretrained(self.cfg.model)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.model.parameters(), self.cfg.lr)
        scheduler = get_linear_schedule_with_warmup(optimizer, self.cfg.warm_up, self.total_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def loader(self, train):
        """Every tenth topic is held out."""
        texts = [text for n, text in enumerate(sorted(set(topics.values()))) if (n % 10 != 0) == train]
        encoded = AutoTokenizer.from_pretrained(self.cfg.model)(texts, verbose=False).input_ids
        tokens = torch.tensor([token for text in encoded for token in text])
        windows = tokens.unfold(0, self.cfg.context, self.cfg.context)
        return DataLoader(windows, self.cfg.batch_size, shuffle=True, drop_last=True)

    def train_dataloader(self):
        return self.loader(train=True)

    def val_dataloader(self):
        return self.loader(train=False)

    def training_step(self, batch):
        return self.model(input_ids=batch, labels=batch, use_cache=False).loss

    def validation_step(self, batch):
        return {"loss": self.training_step(batch)}


if __name__ == "__main__":
    trainer = FineTune(hardy.load_config(CONFIG))
    result = trainer.fit()
    if trainer.rank == 0:
        trainer.model.save_pretrained(Path(result.run_dir, "model"))
        print(f"step {result.step}: validation loss {result.metrics['val/loss']:.3f}")
