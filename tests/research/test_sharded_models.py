"""Hugging Face models under `trainer.strategy=fsdp`, against what transformers and peft do by themselves."""

import pytest
import torch
from harness import rank
from research.test_huggingface import libraries  # noqa: F401
from torch.utils.data import DataLoader

import hardy

pytestmark = pytest.mark.xdist_group("huggingface")

CFG = {"trainer": {"max_steps": 1, "strategy": "fsdp"}}


def mixtral():
    """Its files have each expert apart, under other names than the model's."""
    from transformers import MixtralConfig, MixtralForCausalLM

    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 11}
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2}
    return MixtralForCausalLM(
        MixtralConfig(**heads, **sizes, eos_token_id=None, experts_implementation="eager")
    )


def save_and_run(folder):
    (model := mixtral().eval()).save_pretrained(folder, max_shard_size="20kB")
    generated = [model.generate(torch.tensor([[n + 1]]), max_new_tokens=2 + n)[0].tolist() for n in range(3)]
    return dict(model.state_dict()), generated


class Adapted(hardy.Trainer):
    def configure_model(self):
        import peft

        self._generated = []
        with torch.device("meta"):
            return peft.get_peft_model(
                mixtral(), peft.LoraConfig(r=4, target_modules=["q_proj"], **self.cfg.lora)
            )

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.model.parameters() if p.requires_grad], lr=0.0)

    def train_dataloader(self):
        return DataLoader(torch.ones(2, 4, dtype=torch.long))

    def val_dataloader(self):
        return DataLoader(torch.tensor([[1], [2], [3]]))

    def training_step(self, tokens):
        return self.model(input_ids=tokens, labels=tokens).loss

    def validation_step(self, tokens):
        """The ranks generate different numbers of tokens, and in the second round one has no batch."""
        self._generated.append(self.model.generate(tokens, max_new_tokens=1 + tokens.item())[0].tolist())


def fit_and_generate(trainer):
    return rank.fit(trainer) | {"generated": trainer._generated}


def test_an_adapted_model_on_the_meta_device_loads_and_generates_as_the_pretrained_one(jobs, job, tmp_path):
    folder = str(tmp_path / "mixtral")
    [(weights, generated)] = job.attempt(action=lambda _: save_and_run(folder)).returned
    outcome = jobs(Adapted, CFG, lora={}, trainer__init_from=folder).run(2, action=fit_and_generate)
    ours = {
        n.removeprefix("base_model.model.").replace(".base_layer", ""): t for n, t in outcome.tensors.items()
    }
    torch.testing.assert_close({name: ours[name] for name in weights}, weights, rtol=0, atol=0)
    assert sorted(row for returned in outcome.returned for row in returned["generated"]) == generated
    first, second = (ours[f"model.layers.0.self_attn.q_proj.lora_{part}.default.weight"] for part in "AB")
    assert 0.2 < first.abs().max() <= 0.25 and not second.any()
    assert "Not in the model" not in outcome.log

    outcome = jobs(Adapted, CFG, lora={"use_dora": True}, trainer__init_from=folder).attempt(2)
    assert outcome.code == 2 and "lora_magnitude_vector" in outcome.log
