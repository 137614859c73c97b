"""A manifest, and what the ranks tell each other in a save, grow with ranks plus tensors and not with their product."""

import os
from pathlib import Path

from benchmarks.many_shards import read_rows, write
from hardy.checkpoint.reader import Checkpoint


def sizes(written):
    return written.folder.size("manifest.json"), written.most_sent


def test_a_thousand_ranks_and_a_thousand_tensors_take_under_a_megabyte(tmp_path):
    shapes = {
        "few": (2, 2),
        "ranks": (1024, 2),
        "tensors": (2, 1000),
        "both": (32, 100),
        "r": (32, 2),
        "t": (2, 100),
    }
    written = {name: write(str(tmp_path / name), *shape) for name, shape in shapes.items()}
    for measure in range(2):
        size = {name: sizes(one)[measure] for name, one in written.items()}
        assert size["both"] < size["r"] + size["t"]
        assert size["ranks"] + size["tensors"] < 1e6

    folder = written["ranks"].folder
    Checkpoint(folder).verify()
    for file in Path(folder.path).glob("part-*"):
        if int(file.stem[5:]) not in range(700, 703):
            os.remove(file)
    assert [rows.tolist() for rows in read_rows(folder, 700, 3)] == [
        [[r, t] for r in (700, 701, 702)] for t in (0, 1)
    ]
