"""Fine-tunes every weight of a Hugging Face language model that no rank ever holds whole.

pip install ".[huggingface]"
hardy run --nproc-per-node 3 examples/sharded_fine_tune.py [key=value ...]
hardy export runs/sharded_fine_tune -o runs/sharded_fine_tune/model/model.safetensors

`runs/sharded_fine_tune/model` then loads with `from_pretrained`. The steps and the data are those of fine_tune.py.
"""

from pathlib import Path

import torch
from fine_tune import FineTune
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import hardy

CONFIG = Path(__file__).parents[1] / "configs/sharded_fine_tune.yaml"


class ShardedFineTune(FineTune):
    def __init__(self, cfg):
        is_folder = Path(name := cfg["model"]).is_dir()
        weights = name if is_folder else snapshot_download(name, allow_patterns="model*.safetensors*")
        cfg["trainer"]["init_from"] = weights
        super().__init__(cfg)

    def configure_model(self):
        with torch.device("meta"):  # No memory yet. Each rank then reads its own part from init_from.
            return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(self.cfg.model))

    def on_fit_end(self):
        if self.rank == 0:
            self.model.config.save_pretrained(Path(self.run_dir, "model"))
            AutoTokenizer.from_pretrained(self.cfg.model).save_pretrained(Path(self.run_dir, "model"))


if __name__ == "__main__":
    trainer = ShardedFineTune(hardy.load_config(CONFIG))
    result = trainer.fit()
    if trainer.rank == 0:
        print(f"step {result.step}: validation loss {result.metrics['val/loss']:.3f}")
