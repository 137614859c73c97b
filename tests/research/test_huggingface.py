"""Hugging Face models and streams. Only the ranks import those libraries, from a server that has them loaded."""

import json

import pytest
import torch
from harness import Samples, Toy, at, kill, rank
from safetensors.torch import load_file
from sharded.tools import IMPORTS
from torch.utils.data import DataLoader

import hardy
from hardy.cli import main
from hardy.data.stream_reader import StreamReader, StreamTask, keeps_own_state
from hardy.distributed.placement import DataRank

pytestmark = pytest.mark.xdist_group("huggingface")


@pytest.fixture(autouse=True)
def libraries(preload):
    parts = ("auto.modeling_auto", "auto.tokenization_auto", "gpt2.modeling_gpt2", "gpt2.tokenization_gpt2")
    models = [f"transformers.models.{part}" for part in parts]
    compiler = ["torch._inductor.compile_fx", "torch._dynamo.repro.after_dynamo"]
    preload("datasets", "peft", "transformers.optimization", *models, *compiler, *IMPORTS)


def save_tiny_gpt2(folder, layers=1, **options):
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    vocabulary = {token: n for n, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    sizes = {"vocab_size": len(vocabulary), "n_positions": 16, "n_embd": 16, "n_layer": layers, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder, **options)


def layer_calls(trainer):
    trainer.fit()
    return trainer.calls


@pytest.mark.parametrize("adapter", ["LoraConfig", "PromptTuningConfig"])
def test_a_pretrained_model_under_an_adapter_trains_with_gradient_checkpointing(jobs, adapter):
    class Adapted(hardy.Trainer):
        def configure_model(self):
            import peft
            from transformers import GPT2LMHeadModel

            save_tiny_gpt2("tiny")
            base, self.calls = GPT2LMHeadModel.from_pretrained("tiny", use_cache=False), []
            options = {"fan_in_fan_out": True} if adapter == "LoraConfig" else {"num_virtual_tokens": 2}
            model = peft.get_peft_model(base, getattr(peft, adapter)(task_type="CAUSAL_LM", **options))
            base.transformer.h[0].mlp.register_forward_pre_hook(
                lambda mlp, _: self.calls.append(mlp.training)
            )
            if adapter == "LoraConfig":
                base.gradient_checkpointing_enable()
            return model

        def configure_optimizers(self):
            return torch.optim.SGD(self.model.parameters(), 0.1)

        def train_dataloader(self):
            return DataLoader(torch.ones(2, 4, dtype=torch.long), 2)

        def training_step(self, tokens):
            return self.model(input_ids=tokens, labels=tokens).loss

    outcome = jobs(Adapted, {"trainer": {"max_steps": 1}}).run(action=layer_calls)
    assert outcome.returned == [[True, True] if adapter == "LoraConfig" else [True]], outcome.log


def fine_tuning(cfg):
    import fine_tune

    class Watched(fine_tune.FineTune):
        def on_before_update(self):
            at("forward", step=self.step)

        def validation_step(self, batch):
            with torch.compiler.set_stance("force_eager"):  # A second graph would only cost time.
                return super().validation_step(batch)

    # Dynamo and AOT autograd are the real ones. Only Inductor's C++ is left out, which takes minutes.
    torch.compiler.set_stance(force_backend="aot_eager")
    return Watched(cfg)


def fit_and_inspect(trainer):
    returned = rank.fit(trainer)
    assert trainer.model.lm_head.weight is trainer.model.transformer.wte.weight
    assert trainer.model.training
    return returned | {"graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"]}


def test_a_compiled_model_with_tied_weights_learns_and_a_kill_changes_nothing(example, job, tmp_path):
    tiny = str(tmp_path / "tiny")
    assert job.attempt(action=lambda _: save_tiny_gpt2(tiny)).code == 0, job.log
    changes = {"model": tiny, "context": 16, "lr": 0.03, "warm_up": 2, "trainer.max_steps": 30}
    calm, killed = (example(fine_tuning, "fine_tune", **changes) for _ in range(2))
    expected = calm.run(2, action=fit_and_inspect)
    assert expected.result["metrics"]["val/loss"] < 4  # Guessing scores 5.55.
    assert expected.returned[0]["graphs"]
    assert killed.run(2, [kill(0, step=11)], action=fit_and_inspect).state == expected.state

    saved = json.loads((killed.checkpoints[-1] / "manifest.json").read_text())["state"]["attributes"]["model"]
    assert set(saved) == {*load_file(f"{tiny}/model.safetensors"), "lm_head.weight"}

    changes |= {"lr": 0.0, "trainer.max_steps": 1, "trainer.compile": False}
    heir = example(fine_tuning, "fine_tune", trainer__init_from=killed.run_dir, **changes)
    torch.testing.assert_close(heir.run(1).tensors, expected.tensors, rtol=0, atol=0)


def sharded_fine_tuning(cfg):
    import sharded_fine_tune

    class Watched(sharded_fine_tune.ShardedFineTune):
        def on_before_update(self):
            at("forward", step=self.step)

    return Watched(cfg)


def weights_in(folder):
    from transformers import AutoModelForCausalLM

    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    return model.state_dict()


def test_the_sharded_example_survives_a_kill_and_a_lost_rank_and_its_export_loads(example, job, tmp_path):
    tiny = str(tmp_path / "tiny")
    assert job.attempt(action=lambda _: save_tiny_gpt2(tiny, layers=2, max_shard_size="20kB")).code == 0, (
        job.log
    )
    assert len(list((tmp_path / "tiny").glob("*.safetensors"))) > 1
    changes = {"model": tiny, "context": 16, "lr": 0.03, "warm_up": 2, "trainer.max_steps": 20}
    changes |= {"trainer.checkpoint.every_steps": 8}
    calm, killed = (example(sharded_fine_tuning, "sharded_fine_tune", **changes) for _ in range(2))
    expected = calm.run(3)
    assert killed.run(3, [kill(1, step=11)]).state == expected.state
    assert [start["step"] for start in killed.events("start")] == [0, 8]
    # transformers' own loading, under DDP.
    whole = example(fine_tuning, "sharded_fine_tune", trainer__strategy="ddp", **changes)
    assert whole.run(3).result["metrics"] == pytest.approx(expected.result["metrics"], rel=1e-3)

    longer = killed.run(2, trainer__max_steps=30)
    assert longer.result["metrics"]["val/loss"] < 4  # Guessing scores 5.55.
    folder = f"{killed.run_dir}/model"
    assert main(["export", killed.run_dir, "-o", f"{folder}/model.safetensors"]) == 0
    [loaded] = job.attempt(action=lambda _: weights_in(folder)).returned
    torch.testing.assert_close(dict(loaded), longer.tensors, rtol=0, atol=0)


def numbers(start=0, end=48, shards=4):
    from datasets import Dataset

    return Dataset.from_dict({"index": list(range(start, end))}).to_iterable_dataset(shards)


class Streamed(Toy):
    def train_dataloader(self):
        from datasets.distributed import split_dataset_by_node

        stream = numbers().shuffle(seed=1, buffer_size=8) if self.cfg.shuffled else numbers()
        stream = split_dataset_by_node(stream, self.rank, self.world_size) if self.cfg.split else stream
        samples = Samples(48)
        return DataLoader(stream.map(lambda row: samples[row["index"]]), 4, num_workers=self.cfg.num_workers)


@pytest.mark.parametrize(
    ("shuffled", "split", "workers"), [(False, False, 0), (False, True, 2), (True, False, 2), (True, True, 0)]
)
def test_a_stream_gives_each_row_once_and_kills_change_nothing(jobs, shuffled, split, workers):
    changes = {"shuffled": shuffled, "split": split, "num_workers": workers, "trainer.max_epochs": 2}
    calm, killed = (jobs(Streamed, **changes) for _ in range(2))
    expected = calm.run(2).state
    for epoch in range(2):
        rows = [index for row in calm.trace if row["epoch"] == epoch for index in row["indices"]]
        assert sorted(rows) == list(range(48))
    assert ("reads it again" in calm.log) == shuffled
    assert ("already sharded" in calm.log) == split
    faults = [kill(1, step=5), kill(0, step=9)] + [kill(place="sample", index=30)] * bool(workers)
    assert killed.run(2, faults).state == expected


def pipelines():
    from datasets import concatenate_datasets, interleave_datasets

    yield numbers().filter(lambda row: row["index"] % 3)
    yield numbers().map(lambda rows: {"index": rows["index"] * 2}, batched=True, batch_size=5)
    yield numbers().skip(5).take(30)
    yield numbers().with_format("torch")
    yield numbers(0, 12).repeat(3)
    yield concatenate_datasets([numbers(0, 10), numbers(10, 30)])
    yield interleave_datasets([numbers(0, 20), numbers(20, 48)], [0.3, 0.7], seed=0)
    yield interleave_datasets([numbers(0, 20).shuffle(seed=0, buffer_size=6), numbers(20, 48)])


def read_on(stream, first, state):
    reader, parts = StreamReader(DataLoader(stream, 3)), []
    while not parts or not parts[-1].has_ended:
        task = StreamTask(1, 0, first + len(parts), 1, DataRank(), False, (first, state))
        parts.append(reader.read(task, lambda _: None).data)
    return [[data["index"].tolist() for data, *_ in part.kept] for part in parts], parts


def resume_everywhere(_):
    from copy import deepcopy

    wrong = []
    for number, stream in enumerate(pipelines()):
        batches, parts = read_on(deepcopy(stream), 0, None)
        for done, part in enumerate(parts[:-1], 1):
            if read_on(deepcopy(stream), done, part.state)[0] != batches[done:]:
                wrong.append((number, done))
    return wrong, [keeps_own_state(stream) for stream in pipelines()]


def test_the_usual_pipelines_resume_at_every_batch(job):
    assert job.attempt(action=resume_everywhere).returned == [([], [True] * 7 + [False])], job.log
