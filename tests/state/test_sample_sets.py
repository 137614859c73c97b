"""The samples known to be bad: they behave as a set of labels, and come back from a checkpoint of any age."""

import json
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from hardy.progress import Progress
from hardy.sample_sets import SampleSet
from hardy.state.codec import Encoder, decode
from hardy.state.simple_entries import ProgressEntry

INDICES = st.integers(-3, 30) | st.integers(10**18 - 2, 10**18 + 1) | st.integers()
LABELS = INDICES.map(str) | st.sampled_from(["007", "7\n", "\u0667", "+7", "a:7", "[1, 2]", ""])


def loaded_from(stored, tensors):
    progress = Progress()
    ProgressEntry(progress).load(decode(json.loads(json.dumps(stored)), tensors.__getitem__), False)
    return progress


@given(st.lists(st.lists(LABELS)), st.lists(INDICES | LABELS))
def test_it_agrees_with_a_plain_set_also_after_a_save(updates, questions):
    progress, plain, encoder = Progress(), set(), Encoder()
    for labels in updates:
        progress.add_bad_samples("val:a", labels)
        plain.update(labels)
    loaded = loaded_from(ProgressEntry(progress).encode(encoder.encode, None), encoder.tensors)
    assert loaded == progress
    known = loaded.bad_samples.get("val:a", SampleSet())
    assert len(known) == len(plain)
    for label in [*plain, *questions]:
        assert (label in known) == (str(label) in plain)


def test_many_bad_samples_do_not_enlarge_the_manifest():
    progress, encoder = Progress(), Encoder()
    progress.add_bad_samples("train", [str(3 * index) for index in range(100_000)])
    assert len(json.dumps(ProgressEntry(progress).encode(encoder.encode, None))) < 2000
    assert sum(tensor.nbytes for tensor in encoder.tensors.values()) == 800_000


def test_those_of_a_released_checkpoint_are_kept():
    [file] = (Path(__file__).parents[1] / "compatibility/run_v1").glob(
        "checkpoints/step-00000010*/manifest.json"
    )
    stored = json.loads(file.read_text())["state"]["progress"]
    assert stored["bad_samples"]["is"] == ["train:13"]
    stored["bad_samples"]["is"] += ["train:2", "train:a:b", "val:5"]
    found = loaded_from({"progress": stored}, {}).bad_samples
    assert {name: (list(known.indices), known.other_labels) for name, known in found.items()} == {
        "train": ([2, 13], {"a:b"}),
        "val": ([5], set()),
    }
