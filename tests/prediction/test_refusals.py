"""What would give a wrong output is refused, with the cause and the fix, and the parts stay as they are."""

import signal
import sys
from pathlib import Path

import pytest
from harness import Fault, send
from prediction.tools import Embedder, Learner, Points, without
from torch.utils.data import DataLoader, Subset

from hardy import cli
from hardy.data.adapters import as_data_loader
from hardy.data.in_order import in_dataset_order
from hardy.errors import HardyError, UsageError
from hardy.prediction.parts import read_last_footer
from hardy.rundir.storage import open_folder

STOP = send(signal.SIGTERM, 0, "step", skip=6)


def test_training_that_has_moved_on_is_refused_until_the_checkpoint_is_named(predicting):
    job = predicting(Learner, trainer__max_steps=2)
    job.attempt(action=lambda trainer: trainer.fit())
    assert job.attempt(1, [STOP]).code == 75
    first = job.checkpoints[-1]
    job.attempt(action=lambda trainer: trainer.fit(), trainer__max_steps=4)
    assert job.attempt().code == 2 and job.indices == without(56)
    assert "other weights in self.model" in job.log and f"Then: {first}" in job.log
    same_step = next(folder for folder in job.checkpoints if folder.name.startswith("step-00000002"))
    assert job.attempt(checkpoint=same_step).code == 0 and job.indices == without(200)
    files = job.files
    assert job.attempt(checkpoint="latest").code == 2 and job.files == files


class Choosing(Embedder):
    def predict_dataloader(self):
        return DataLoader(Subset(Points(1000), [i + self.cfg.offset for i in range(self.cfg.size)]), 8)


def test_other_data_is_refused(predicting):
    job = predicting(Choosing, offset=0)
    job.attempt(1, [STOP])
    assert job.attempt(size=201).code == 2 and "has 201 samples, and had 200" in job.log
    assert job.attempt(offset=1).code == 2 and "Subset of other samples" in job.log
    assert job.indices == without(56)


class Dividing(Embedder):
    def predict_dataloader(self):
        return DataLoader(Subset(Points(200), range(self.rank, 200, 2)), 8)


def test_data_that_is_divided_by_rank_is_refused(predicting):
    job = predicting(Dividing)
    assert job.attempt(2).code == 2 and "gives each rank other data" in job.log and not job.parts


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_column_that_changes_its_type_ends_the_job_without_a_gap(predicting, ranks):
    job = predicting()
    numbers = Fault("returned", lambda found: found | {"name": list(range(8))}, index=88)
    assert job.attempt(ranks, [numbers]).code == 2 and "different types in one column" in job.log
    assert job.indices == without(80)
    assert job.attempt(ranks).code == 0 and job.indices == without(200)


def test_a_folder_with_other_files_is_left_alone(predicting):
    job = predicting()
    Path(job.output).mkdir()
    Path(job.output, "notes.txt").write_text("mine")
    assert job.attempt().code == 2 and "has not written: notes.txt" in job.log
    assert [file.name for file in Path(job.output).iterdir()] == ["notes.txt"]


def test_missing_and_damaged_parts_are_noticed_and_can_be_made_again(predicting, capsys):
    job = predicting()
    job.attempt()
    table, parts, output = job.table, job.parts, open_folder(job.output)
    parts[-1].write_bytes(parts[-1].read_bytes()[:-20])
    with pytest.raises(HardyError, match=rf"{parts[-1].name} is damaged"):
        read_last_footer(output)
    parts[-1].write_bytes(parts[0].read_bytes())
    with pytest.raises(HardyError, match="has not written it under this name"):
        read_last_footer(output)
    parts[-2].unlink()
    with pytest.raises(HardyError, match=rf"lacks {parts[-2].name}"):
        read_last_footer(output)
    parts[-1].unlink()
    assert job.attempt().code == 0 and job.table.equals(table)
    with pytest.raises(SystemExit):
        cli.main(["replay", job.output])
    assert "is a prediction" in capsys.readouterr().err


def test_without_pyarrow_the_error_says_what_to_install(predicting):
    job = predicting()
    assert job.attempt(before=lambda: sys.modules.update(pyarrow=None)).code == 2
    assert "pip install pyarrow" in job.log


@pytest.mark.parametrize(
    ("loader", "advice"),
    [
        ((batch for batch in [1, 2]), "IterableDataset or a generator"),
        (DataLoader(range(9), batch_size=None), "Give the DataLoader a batch_size"),
        (DataLoader(range(9), batch_sampler=[[3, 1], [2]]), "no batch_sampler"),
        (DataLoader(range(9), 2, sampler=[3, 1]), "Subset"),
    ],
)
def test_a_loader_without_the_datasets_order_is_refused(loader, advice):
    with pytest.raises(UsageError, match=advice):
        in_dataset_order(as_data_loader(loader, "predict_dataloader", list))
