"""LoRA with peft: the checkpoints hold the adapter and not the base."""

import pytest
import torch
from harness import at, kill
from research.test_huggingface import libraries  # noqa: F401
from torch.utils.data import DataLoader

import hardy

pytestmark = pytest.mark.xdist_group("huggingface")

CFG = {"width": 128, "trainer": {"max_steps": 6, "checkpoint": {"every_steps": 2}}}


def gpt2(width):
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(n_positions=16, n_embd=width, n_layer=2, n_head=2, use_cache=False))


class Lora(hardy.Trainer):
    def configure_model(self):
        import peft
        from transformers import GPT2LMHeadModel

        with torch.device("meta" if self.cfg.trainer.init_from else "cpu"):
            base = (
                gpt2(self.cfg.width)
                if self.cfg.trainer.init_from
                else GPT2LMHeadModel.from_pretrained(self.cfg.base)
            )
            return peft.get_peft_model(
                base, peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
            )

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.parameters(), 0.01)

    def train_dataloader(self):
        return DataLoader(torch.arange(48).reshape(12, 4), shuffle=True)

    def training_step(self, tokens):
        return at("forward", self.model(input_ids=tokens, labels=tokens).loss, step=self.step)


def size_of(checkpoint):
    return sum(file.stat().st_size for file in checkpoint.iterdir())


@pytest.mark.parametrize("ranks", [1, 2], ids=["from_pretrained", "fsdp and init_from"])
def test_an_adapters_checkpoints_are_small_and_survive_kills(jobs, job, tmp_path, ranks):
    base = str(tmp_path / "base")
    assert job.attempt(action=lambda _: gpt2(CFG["width"]).save_pretrained(base)).code == 0
    changes = {"base": base} | ({"trainer.strategy": "fsdp", "trainer.init_from": base} if ranks > 1 else {})
    whole, small = (
        jobs(Lora, CFG, **changes),
        jobs(Lora, CFG, **changes, trainer__checkpoint__exclude=["frozen"]),
    )
    assert small.run(ranks, [kill(ranks - 1, step=3), kill(0, step=5)]).states == whole.run(ranks).states
    assert size_of(small.checkpoints[-1]) < 100_000 < 25_000_000 < size_of(whole.checkpoints[-1])
    assert "checkpoint.exclude=[frozen]" in whole.log and "checkpoint.exclude" not in small.log


def test_an_adapter_as_peft_saves_it_is_moved_in(jobs, tmp_path):
    base, file = str(tmp_path / "base"), str(tmp_path / "last.pt")
    changes = {"base": base, "width": 8, "trainer.checkpoint.exclude": ["frozen"]}

    def train_and_save(trainer):
        import peft

        gpt2(8).save_pretrained(base)
        trainer.fit()
        adapter = peft.get_peft_model_state_dict(trainer.model)
        torch.save({"model": adapter, "optimizer": trainer.optimizers[0].state_dict(), "step": 3}, file)

    assert jobs(Lora, CFG, **changes, trainer__max_steps=3).run(action=train_and_save).code == 0
    moved = jobs(Lora, CFG, **changes, trainer__resume_from=file).run()
    torch.testing.assert_close(moved.tensors, jobs(Lora, CFG, **changes).run().tensors, rtol=0, atol=0)
