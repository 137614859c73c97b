import json
import re
import shlex
import shutil

import pytest

EVERY_CHECKPOINT = ("trainer.checkpoint.every_steps=1", "trainer.checkpoint.keep=99")


def rows(outcome, step, *, names=("train", "critic"), without=()):
    found = [row for row in outcome.seen if row["step"] == step and row["in"] in names]
    return sorted({json.dumps({k: v for k, v in row.items() if k not in without}) for row in found})


def at_fault(outcome):
    return [int(index) for index in re.search(r"At fault: samples? (.*)", outcome.log)[1].split(", ")]


@pytest.mark.parametrize(
    ("ranks", "args", "step"),
    [
        (3, ["workers=1", "batch_size=2", "trainer.accumulate_grad_batches=2"], 3),
        (2, ["loader=buckets"], 5),
        (2, ["loader=stream", "workers=2"], 5),
        (2, ["loader=sharded"], 7),
        (1, ["critic=true"], 8),
        (3, ["trainer.strategy=fsdp"], 3),
    ],
    ids=["accumulation", "batch sampler", "stream", "uneven shards", "two updates", "fsdp"],
)
def test_the_step_sees_the_same_samples_seeds_and_weights(desk, ranks, args, step):
    trained = desk.train(*args, *EVERY_CHECKPOINT, "trainer.max_epochs=2", ranks=ranks)
    replayed = desk.replay("--step", step, expect=0)
    assert rows(replayed, step) == rows(trained, step) != []
    assert ", the ones that this step used." in replayed.log
    assert "Nothing fails." in replayed.log


@pytest.mark.parametrize("loader", ["plain", "buckets", "stream"])
def test_the_batch_is_the_same_with_no_checkpoint_near(desk, loader):
    trained = desk.train(f"loader={loader}", "trainer.max_epochs=4", "trainer.checkpoint.keep=1")
    replayed, unlike = desk.replay("--step", 8, expect=0), ("loss", "epochs")
    assert rows(replayed, 8, without=unlike) == rows(trained, 8, without=unlike) != []
    assert "8 step(s) earlier. They are not the ones that this step used" in replayed.log


def test_a_step_is_replayed_at_the_world_size_that_it_had(desk):
    first = desk.train("trainer.global_batch_size=12", ranks=3)
    second = desk.train("trainer.global_batch_size=12", "trainer.max_epochs=2")
    for trained, step in ((first, 1), (second, 3)):
        replayed, unlike = desk.replay("--step", step, expect=0), ("loss", "epochs")
        assert rows(replayed, step, without=unlike) == rows(trained, step, without=unlike) != []


def test_the_printed_command_names_every_sample_at_fault_on_every_rank(desk):
    flaws = ["unreadable=[3]", "odd=[8]", "nan=[11]", "steep=[14]", "raises=[17,20]"]
    trained = desk.train("batch_size=12", *flaws, ranks=2)
    command = shlex.split(re.search(r"To debug it: hardy replay (.*)", trained.log)[1])
    replayed = desk.replay(*command[1:])
    assert at_fault(replayed) == [3, 8, 11, 14, 17, 20]
    for line in (
        "Sample 3 cannot be loaded: ValueError: file 3 is truncated",
        "Sample 8 does not fit: Could not be batched: Field 'x' has shape [4] in most samples and shape [5] here",
        "training_step fails on sample 11: The loss is not finite",
        "training_step fails on sample 14: The gradient is not finite",
        "training_step fails on sample 17: RuntimeError: a label is out of range",
        "training_step works on the rest",
    ):
        assert line in replayed.log


def test_a_failure_that_needs_two_samples_names_both(desk):
    desk.train("batch_size=24", "pair=[5,19]")
    assert at_fault(replayed := desk.replay()) == [5, 19]
    assert "together: KeyError" in replayed.log


def test_a_bug_is_not_blamed_on_samples(desk):
    desk.train(f"raises={list(range(24))}", expect=1)
    replayed = desk.replay()
    assert "fails on every sample that was tried" in replayed.log
    assert "no sample is to blame" in replayed.log


def test_samples_that_segfault_or_hang_are_named_with_their_stacks(desk):
    desk.train("batch_size=24", "workers=1", "segfault=[4]", "hangs=[9]", "trainer.faults.sample_timeout=1")
    replayed = desk.replay("--timeout", 2)
    assert at_fault(replayed) == [4, 9]
    assert re.search(
        r"Sample 4 cannot be loaded: The process died \(SIGSEGV\)(\n {6}.*|\n)*__getitem__", replayed.log
    )
    assert re.search(r"Sample 9 cannot be loaded: Hung for 2s(\n {6}.*)*__getitem__", replayed.log)
    assert replayed.log.count("Weights:") == replayed.log.count("training_step works") == 1


@pytest.mark.parametrize(
    ("flaw", "code", "told"), [("aborts", -6, "SIGABRT"), ("asserts", 75, "device-side")]
)
def test_a_step_that_ends_the_process_is_narrowed_too(desk, flaw, code, told):
    desk.train(f"{flaw}=[13]", expect=code)
    assert at_fault(replayed := desk.replay()) == [13]
    assert re.search(f"training_step fails on sample 13: .*{told}", replayed.log)


def test_the_second_update_of_a_batch_is_named(desk):
    desk.train("critic=true", "raises=[13]", "raises_in=critic")
    assert "critic_step fails on sample 13" in desk.replay().log


def test_a_streams_samples_are_narrowed(desk):
    desk.train("loader=stream", "absent=[8]", "odd=[9]", "raises=[11]")
    assert at_fault(desk.replay("--step", 2)) == [8, 9, 11]


def test_a_stream_that_raises_is_shown_doing_so(desk):
    desk.train("loader=stream", "unreadable=[9]", expect=1)
    assert re.search("cannot read up to the batch(.|\n)*file 9 is truncated", desk.replay().log)


def test_a_validation_batch_has_its_seeds_and_is_narrowed(desk):
    trained = desk.train("raises=[60]", "unreadable=[54]", *EVERY_CHECKPOINT, ranks=2)
    assert "--step 3 --loader val/held" in trained.log
    replayed = desk.replay()
    assert "validation_step fails on sample 10" in replayed.log
    assert at_fault(replayed) == [4, 10]
    whole = [row for row in replayed.seen if row["indices"] in ([59, 60, 61], [53, 55])]
    assert len(whole) == 2
    assert all(row in trained.seen for row in whole)


def test_a_fault_is_chosen_by_number_and_one_that_has_passed_is_said_to_have(desk):
    trained = desk.train("unreadable=[2,21]", *EVERY_CHECKPOINT)
    listed = desk.replay("--list", expect=0).log.splitlines()
    first, latest = (int(re.search(r"sample (\d+)", line)[1]) for line in listed)
    assert (at_fault(desk.replay("--fault", 1)), at_fault(desk.replay())) == ([first], [latest])
    (desk.folder / "mended").touch()
    replayed = desk.replay(expect=0)
    assert f"Sample {latest} loads now" in replayed.log
    assert replayed.seen[0] in trained.seen


@pytest.mark.parametrize(
    ("flaw", "typed", "shown"),
    [
        ("raises", "p set(indices)", "{13}"),
        ("unreadable", "p index, 'here'", "(13, 'here')"),
        ("nan", "p set(batch['index'].tolist())", "{13}"),
    ],
)
def test_pdb_stops_in_the_users_code_with_the_culprit(desk, flaw, typed, shown):
    desk.train(f"{flaw}=[13]")
    assert f"(Pdb) {shown}" in desk.replay("--pdb", typed=f"{typed}\nq\n").log


def test_the_default_is_the_step_that_quarantined_a_sample_and_not_a_later_epochs(desk):
    desk.train("nan=[13]", "trainer.max_epochs=3")
    assert at_fault(desk.replay()) == [13]


def test_a_damaged_checkpoint_is_passed_over_and_left_as_it_is(desk):
    desk.train(*EVERY_CHECKPOINT)
    for file in desk.run.glob("checkpoints/step-00000003*/*.safetensors"):
        file.write_bytes(file.read_bytes()[:-1])
    assert re.search(
        r"step-00000002.*step-00000003.* cannot be loaded", desk.replay("--step", 3, expect=0).log
    )
    assert "Weights: step-00000005" in desk.replay("--step", 3, "--checkpoint", 5, expect=0).log


def test_another_script_can_be_given_and_other_data_is_noticed(desk):
    desk.train("raises=[13]")
    command = json.loads((desk.run / "status.json").read_text())["command"]
    shutil.move(desk.folder / "flawed.py", desk.folder / "moved.py")
    assert "Give the script yourself" in desk.replay(expect=2).log
    assert at_fault(desk.replay("--", "moved.py", *command[1:])) == [13]
    changed = desk.replay("--", "moved.py", *command[1:], "trainer.seed=5", "raises=[]", expect=0).log
    assert "trainer.seed was 0 and is 5" in changed
    assert "which the rebuilt batch lacks" in changed


def test_a_script_that_validates_first_does_not_wait_for_the_other_ranks(desk):
    desk.train("validates_first=true", "raises=[13]", ranks=2)
    assert at_fault(desk.replay()) == [13]


def test_a_script_that_spells_out_the_run_folder_cannot_write_there(desk):
    desk.train()
    (desk.folder / "other.py").write_text("open('run/status.json', 'w')")
    assert "never changes the real run folder" in desk.replay("--step", 0, "--", "other.py").log


def test_wrong_usage_says_what_there_is(desk):
    desk.train("hf_token=abc")
    (desk.folder / "idle.py").touch()
    script = ("--", "flawed.py", "trainer.run_dir=run", "trainer.max_epochs=1")
    for args, told in (
        ((), "recorded no fault"),
        (("--step", 6), "steps are 0 to 5"),
        (("--fault", 1), "the run has 0"),
        (("--step", 1, "--rank", 1), "ran on 1 rank(s)"),
        (("--step", 1), "credentials hidden: hf_token=***"),
        (("--step", 1, "--loader", "test", *script), "It has: train, val/held"),
        (("--step", 1, "--", "idle.py"), "ended without calling fit()"),
    ):
        assert told in desk.replay(*args, expect=2).log
