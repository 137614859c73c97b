"""What the step returns is what `read_table` gives, in one schema."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from harness import Fault
from prediction.tools import Embedder

from hardy.errors import UsageError
from hardy.prediction.columns import concatenate, to_table

CUBE = torch.arange(12, dtype=torch.int16).view(2, 2, 3)
RAGGED = [torch.ones(2), torch.tensor([]), torch.zeros(1)]


@pytest.mark.parametrize(
    ("values", "expected", "kind"),
    [
        (torch.tensor([1.5, 2**100], dtype=torch.bfloat16), [1.5, 2.0**100], pa.float32()),
        (torch.tensor([0.5, 1], dtype=torch.float16), [0.5, 1], pa.float16()),
        (torch.tensor([True, False]), [True, False], pa.bool_()),
        (CUBE.transpose(1, 2), CUBE.transpose(1, 2).tolist(), pa.list_(pa.list_(pa.int16()))),
        (list(CUBE), CUBE.tolist(), pa.list_(pa.list_(pa.int16()))),
        (torch.zeros(2, 0), [[], []], pa.list_(pa.float32())),
        (torch.eye(2).to_sparse(), [[1, 0], [0, 1]], pa.list_(pa.float32())),
        (RAGGED, [[1, 1], [], [0]], pa.list_(pa.float32())),
        (torch.nested.nested_tensor(RAGGED, layout=torch.jagged), [[1, 1], [], [0]], pa.list_(pa.float32())),
        ([torch.tensor([]), torch.tensor([4])], [[], [4]], pa.list_(pa.int64())),
        ([torch.tensor(0.5), None], [0.5, None], pa.float32()),
        (("a", "é"), ["a", "é"], pa.string()),
        (np.array(["a", "bc"]), ["a", "bc"], pa.string()),
        ([{"box": torch.ones(1)}, None], [{"box": [1]}, None], pa.struct({"box": pa.list_(pa.float32())})),
    ],
)
def test_values_keep_their_type(values, expected, kind, tmp_path):
    pq.write_table(to_table({"value": values}, range(len(expected))), tmp_path / "table")
    column = pq.read_table(tmp_path / "table")["value"]
    assert (column.to_pylist(), column.type) == (expected, kind)


def test_the_model_may_use_its_output_again():
    buffer = torch.ones(2, 2)
    table = to_table({"whole": buffer, "rows": list(buffer), "index": torch.tensor([4, 5])}, [4, 5])
    buffer.zero_()
    assert table.to_pydict() == {"index": [4, 5], "whole": [[1, 1]] * 2, "rows": [[1, 1]] * 2}


@pytest.mark.parametrize(
    ("returned", "problem"),
    [
        (torch.ones(2), "must return a dict"),
        (None, "must return a dict"),
        ({"a": torch.ones(3)}, "3 entries as 'a', for a batch of 2"),
        ({"a": torch.ones(())}, "a single Tensor"),
        ({"a": "xy"}, "a single str"),
        ({"a": [1, "x"]}, "cannot hold"),
        ({"a": [object(), object()]}, "cannot hold"),
        ({"a": torch.ones(2, dtype=torch.complex64)}, "cannot hold"),
        ({"index": [7, 8]}, "another name"),
    ],
)
def test_anything_else_is_refused(returned, problem):
    with pytest.raises(UsageError, match=problem):
        to_table(returned, [0, 1])


@pytest.mark.parametrize(
    ("second", "problem"), [({"b": [1]}, r"columns \['a'\] for some"), ({"a": ["x"]}, "different types")]
)
def test_batches_that_do_not_fit_together_are_refused(second, problem):
    with pytest.raises(UsageError, match=problem):
        concatenate([to_table({"a": [1]}, [0]), to_table(second, [1])])


def late_values(index):
    is_late = 100 <= index < 150
    return {
        "label": "found" if is_late else None,
        "boxes": [[1.0, 2.0]] if index == 170 else [],
        "score": 0.5 if is_late else 1,
        "padded": [1] * (index // 8 % 3),
    }


class Detecting(Embedder):
    def predict_step(self, batch):
        rows = [late_values(index) for index in batch["id"].tolist()]
        found = {name: [row[name] for row in rows] for name in sorted(rows[0], reverse=self.rank == 1)}
        return found | {"padded": torch.tensor(found["padded"], dtype=torch.int32)}


def test_a_type_that_shows_late_is_that_of_all_parts(predicting):
    job = predicting(Detecting, trainer__checkpoint__every_steps=2)
    assert job.attempt(2).code == 0, job.log
    assert job.table.to_pylist() == [{"index": index} | late_values(index) for index in range(200)]
    assert len(job.parts) > 5 and all(pq.read_schema(part) == job.table.schema for part in job.parts)


def test_a_wrong_result_stops_all_ranks_and_keeps_the_rows_before_it(predicting):
    job = predicting()
    outcome = job.attempt(2, [Fault("returned", lambda found: found | {"name": ["one"]}, index=104)])
    assert outcome.code == 2 and "1 entries as 'name'" in job.log and job.indices[:80] == list(range(80))


def test_an_empty_dataset_gives_an_empty_table(predicting):
    class Idle(Embedder):
        def predict_dataloader(self):
            return torch.utils.data.DataLoader([], 4)

    job = predicting(Idle)
    assert job.attempt(2).returned[0].samples == 0 and job.indices == []
