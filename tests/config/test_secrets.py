import json
import shlex
from types import SimpleNamespace

import pytest

from hardy.config.changes import check_changes
from hardy.config.loading import prepare
from hardy.credentials import DIGEST_PREFIX
from hardy.errors import UsageError

SIGNED = "https://example.org/a?X-Amz-Date={0}&X-Amz-Credential={0}&X-Amz-Signature={0}"
# Each takes a value, and gives a config that hides it.
GUESSES = {
    "lang_token": lambda value: {"lang_token": value},
    "lang.token": lambda value: {"lang": {"token": value}},
    "num_secrets": lambda value: {"num_secrets": len(value)},
    "url": lambda value: {"url": f"https://me:hunter2@example.org/a?key={value}&api_key=hunter2"},
    "tasks": lambda value: {"tasks": [{"task_token": value, "password": "hunter2"}]},
    "args.task_token": lambda value: {"args": SimpleNamespace(task_token=value)},
    "folder": lambda value: {
        "a_token": "english",
        "b_token": "german",
        "folder": f"data/${{{'ab'[value == 'german']}_token}}",
    },
}


def stored(cfg):
    return json.loads(json.dumps(prepare(cfg).flat))


def resume(old, cfg, *allowed):
    new = prepare(cfg | {"trainer": {"allow_changes": allowed}})
    return check_changes(old, new.flat, new.settings)


def as_released(flat):
    return {key: value for key, value in flat.items() if not key.startswith(DIGEST_PREFIX)}


@pytest.mark.parametrize("key", GUESSES)
def test_a_value_hidden_on_a_guess_may_not_change_unnoticed(key):
    before, after = GUESSES[key]("english"), GUESSES[key]("german")
    old = stored(before)
    assert "***" in str(old[key])
    with pytest.raises(UsageError, match=f"{key}: changed") as refusal:
        resume(old, after)
    assert not [word for word in ("english", "german", "hunter2") if word in f"{old}{refusal.value}"]
    assert shlex.split(str(refusal.value))[-1] == f"trainer.allow_changes=[{key}]"
    assert list(resume(old, after, key)) == [key]
    assert resume(old, before) == resume(as_released(old), before) == {}


@pytest.mark.parametrize("other", [{}, {"lang_token": "<de>"}])
def test_a_hidden_value_may_not_come_or_go_unnoticed(other):
    for old, new in ((other, {"lang_token": "en"}), ({"lang_token": "en"}, other)):
        with pytest.raises(UsageError, match="lang_token"):
            resume(stored(old), new)


def test_a_value_from_the_environment_is_judged_as_it_resolves(monkeypatch):
    def config(language, secret):
        monkeypatch.setenv("LANGUAGE_CODE", language)
        monkeypatch.setenv("ACME", secret)
        return {
            "lang_token": "${oc.env:LANGUAGE_CODE}",
            "acme_token": "${oc.env:ACME}",
            "header": "${lang_token} ${acme_token}",
        }

    old = stored(config("en", "q7Zk2LmP9xWv4RtB"))
    assert resume(old, config("en", "Hs3dK8pQ1zXc6VbN")) == {}
    with pytest.raises(UsageError, match=r"=\[header,lang_token\]"):
        resume(old, config("de", "q7Zk2LmP9xWv4RtB"))


def test_credentials_leave_no_digest_and_may_rotate():
    def config(number):
        weak = f"hunter{number}"
        return dict.fromkeys(["token", "api_key", "hf_token", "accessToken", "client_secret"], weak) | {
            "password": number,
            "wandb": {"key": weak},
            "secrets": {"num_secrets": number, "lang_token": weak},
            "stores": [SimpleNamespace(password=weak)],
            "acme_token": f"3f2b8c1e-9d4a-4c7b-8e6f-00000000000{number}",
            "header": "Bearer ${hf_token}",
            "url": f"https://me:{weak}@example.org/a?token={weak}&key=q7Zk2LmP9xWv4RtB{number}",
            "shards": [SIGNED.format(number)],
        }

    old = stored(config(1))
    assert old == as_released(old)
    assert resume(old, config(2)) == {}
    with pytest.raises(UsageError, match="shards"):
        resume(old, config(1) | {"shards": [SIGNED.format(1).replace("/a?", "/b?")]})


def test_hparams_follow_the_same_rules():
    from hardy.integrations.lightning.saved import hyperparameters

    config = prepare({"task_token": "sum"})

    def flat(**hparams):
        return hyperparameters({"hparams": SimpleNamespace(hparams=hparams)}, config.flat) | config.flat

    old = flat(lang_token="english", token="hunter2", task_token="sum")
    assert old.keys() - config.flat.keys() == {"hparams.lang_token", f"{DIGEST_PREFIX}hparams.lang_token"}
    assert "english" not in str(old)
    assert check_changes(old, flat(lang_token="english", token="hunter3"), config.settings) == {}
    assert check_changes(as_released(config.flat), old, config.settings) == {}
    for other in ("german", None):
        with pytest.raises(UsageError, match=r"hparams\.lang_token"):
            check_changes(flat(lang_token=other), old, config.settings)
