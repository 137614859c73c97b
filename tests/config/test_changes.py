import json
import shlex

import pytest

from hardy import load_config
from hardy.config.changes import check_changes
from hardy.config.loading import prepare
from hardy.errors import UsageError

BASE = ["lr=0.1", "opt.wd=0", "sizes=[1,2]", "trainer.max_steps=10", "trainer.init_from=a"]


def resume(*args, base=BASE):
    old = json.loads(json.dumps(prepare(load_config(args=base)).flat))
    new = prepare(load_config(args=[*base, *args]))
    return check_changes(old, new.flat, new.settings)


def test_a_refusal_shows_the_difference_and_advice_that_works():
    with pytest.raises(UsageError) as refusal:
        resume("lr=0.2", "trainer.seed=1")
    message = str(refusal.value)
    assert "lr: 0.1 -> 0.2" in message
    assert "trainer.run_dir=" in message
    (advice,) = shlex.split(message.rpartition("add: ")[2])
    assert resume("lr=0.2", "trainer.seed=1", advice) == {"lr": (0.1, 0.2), "trainer.seed": (0, 1)}


@pytest.mark.parametrize(
    "arg",
    ["trainer.max_steps=5", "trainer.max_epochs=5", "trainer.init_from=b", "sizes=[1]", "new=1", "lr=null"],
)
def test_what_can_change_the_result_is_refused(arg):
    with pytest.raises(UsageError, match=arg.partition("=")[0]):
        resume(arg)


@pytest.mark.parametrize(
    "arg",
    [
        "lr=1e-1",
        "trainer.precision=32",
        "trainer.run_dir=moved",
        "trainer.time_limit=1h",
        "trainer.checkpoint.every=90s",
        "trainer.faults.retries=0",
        "trainer.init_from=null",
        "data.num_workers=8",
        "hf_token=abc",
    ],
)
def test_spellings_and_operational_settings_are_no_change(arg):
    assert resume(arg) == {}


@pytest.mark.parametrize("steps", [20, None])
def test_a_longer_run_is_allowed_with_what_is_derived_from_it(steps):
    changes = resume(f"trainer.max_steps={steps}", base=[*BASE, "decay=${trainer.max_steps}"])
    assert changes == {"trainer.max_steps": (10, steps)}


def test_an_allowed_key_covers_what_is_under_it_and_nothing_else():
    assert resume("opt.wd=1", "trainer.allow_changes=opt") == {"opt.wd": (0, 1)}
    with pytest.raises(UsageError, match="optics"):
        resume("optics=1", "trainer.allow_changes=opt")


def test_a_run_from_a_release_with_other_settings_resumes():
    new = prepare({"lr": 1})
    assert check_changes({"lr": 1, "trainer.retired": True}, new.flat, new.settings) == {}
