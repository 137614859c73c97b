import pytest

from hardy import load_config
from hardy.config.loading import prepare
from hardy.errors import UsageError


def hint(key):
    with pytest.raises(UsageError, match="is not a setting") as refusal:
        prepare({"trainer": {key: 1}})
    return str(refusal.value)


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("maxSteps", "max_steps"),
        ("max-epocs", "max_epochs"),
        ("presicion", "precision"),
        ("grad_clip", "gradient_clip_val"),
        ("checkpoint_every", "checkpoint.every"),
        ("checkpoint.monitr", "checkpoint.monitor"),
        ("checkpoint.every_n_train_steps", "checkpoint.every_steps"),
        ("check_val_every_n_epoch", "validation.every_epochs"),
        ("max_grad_norm", "gradient_clip_val"),
    ],
)
def test_a_typo_or_a_synonym_leads_to_the_setting(key, meant):
    assert f"Did you mean trainer.{meant}?" in hint(key)


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("min_epochs", "no minimum"),
        ("limit_train_batches", "Subset"),
        ("val_check_interval", "optimizer steps"),
        ("checkpoint.save_top_k", "the one best"),
        ("ckpt_path", "by itself"),
        ("min_epoch", "The settings here"),
        ("log_every_n_steps", "The settings here"),
        ("data_seed", "The settings here"),
        ("model", "The settings here"),
        ("max_batches", "The settings here"),
        ("validation.every_n_train_steps", "The settings here"),
        ("validation.max_steps", "The settings here"),
    ],
)
def test_a_name_with_another_meaning_is_not_taken_for_a_typo(key, words):
    assert words in hint(key)
    assert "Did you mean" not in hint(key)


@pytest.mark.parametrize("key", ["min_epochs", "decoder_layers", "top_p", "mode"])
def test_an_argument_is_not_pointed_to_a_key_with_another_meaning(key, tmp_path, capsys):
    (tmp_path / "a.yaml").write_text("max_epochs: 1\nencoder_layers: 2\ntop_k: 3")
    with pytest.raises(SystemExit):
        load_config(tmp_path / "a.yaml", args=[f"{key}=1"])
    assert f"There is no key {key}. To add it" in capsys.readouterr().err
