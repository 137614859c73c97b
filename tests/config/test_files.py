import math

import pytest

from hardy import load_config
from hardy.config.loading import prepare

TEXT = "# Größe\nname: café\nlr: 1e-3\ntrainer:\n  max_steps: 1e3\n"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def load(tmp_path):
    def load(text, *args):
        (tmp_path / "a.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config("a.yaml", args=args)

    return load


@pytest.fixture
def refusal(load, tmp_path, capsys):
    def refusal(text, *args):
        with pytest.raises(SystemExit) as stop:
            load(text, *args)
        assert stop.value.code == 2
        assert [path.name for path in tmp_path.iterdir()] == ["a.yaml"]
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return refusal


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_editor_gives_the_same_config(load, encoding, newline):
    cfg = load(TEXT.replace("\n", newline).encode(encoding))
    assert cfg == {"name": "café", "lr": 0.001, "trainer": {"max_steps": 1000}}


def test_a_comment_may_be_in_any_encoding(load):
    assert load("# Größe\nwidth: 3\n".encode("cp1252")).width == 3


@pytest.mark.parametrize(
    ("spelling", "meaning"),
    [
        ("1e-3", 0.001),
        ("1E3", 1000.0),
        (".5", 0.5),
        ("\N{MINUS SIGN}0.5", -0.5),
        ("1_000", 1000),
        ("0x10", 16),
        ("-.inf", -math.inf),
        ("007", "007"),
        ("12:00:00", "12:00:00"),
        ("2024-01-02", "2024-01-02"),
        ("'3'", "3"),
        ("!!str 3", "3"),
        ("no", False),
        ("None", None),
        ("none", "none"),
    ],
)
def test_a_users_value_means_what_it_says(load, spelling, meaning):
    for value in (load(f"x: {spelling}").x, load(f"x: [{spelling}]").x[0]):
        assert (type(value), value) == (type(meaning), meaning)


@pytest.mark.parametrize("name", ["007", "no", "1.10", "1e3", "12:00:00"])
def test_a_run_folder_keeps_its_spelling(load, name):
    assert prepare(load(f"trainer:\n  run_dir: {name}")).settings.run_dir == name
    assert prepare(load("", f"trainer.run_dir={name}")).settings.run_dir == name


def test_anchors_interpolations_and_dotted_settings(load):
    cfg = load(
        "base: &base {lr: 1, wd: 2}\nopt:\n  <<: *base\n  lr: 3\non: 4\n"
        "trainer.checkpoint.keep: 5\ntrainer:\n  run_dir: runs/${opt.lr}\n"
    )
    assert (cfg.opt, cfg.on, cfg.trainer.checkpoint.keep) == ({"lr": 3, "wd": 2}, 4, 5)
    cfg.opt.lr = 9
    assert prepare(cfg).settings.run_dir == "runs/9"


def test_an_override_changes_only_the_alias_it_names(load):
    cfg = load("a: &a {opt: {lr: 1}, sizes: [1]}\nb: *a\nc: {<<: *a}", "b.opt.lr=2", "c.sizes[0]=3")
    assert [(cfg[name].opt.lr, cfg[name].sizes) for name in "abc"] == [(1, [1]), (2, [1]), (1, [3])]


def test_every_merge_key_counts_and_the_later_wins(load):
    cfg = load("a: &a {lr: 1, wd: 1}\nb: &b {lr: 2}\nc:\n  <<: *a\n  <<: *b")
    assert cfg.c == {"lr": 2, "wd": 1}


def test_the_first_merged_block_wins_even_with_a_key_it_inherits(load):
    cfg = load("base: &base {lr: 1}\na: &a {<<: *base}\nb: &b {<<: *base, lr: 2}\nc: {<<: [*a, *b]}")
    assert cfg.c == {"lr": 1}


def test_dumped_tuples_and_numbered_keys(load):
    cfg = load("betas: !!python/tuple [0.9, 0.99]\nweights: {1: a, '2': b, 007: c}")
    assert (cfg.betas, cfg.weights) == ([0.9, 0.99], {1: "a", "2": "b", "007": "c"})


def test_files_joined_on_windows_load_as_one(load):
    assert load("a: 1\r\n".encode("utf-8-sig") + "b: 2\r\n\x1a".encode("utf-8-sig")) == load("a: 1\nb: 2")


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        ("trainer:\n\tmax_steps: 3", 2, "tab"),
        ("lr: 1\nwd: 2\nlr: 3", 3, "Duplicate key 'lr', first set on line 1"),
        ("lr: 1\ntrainer:\n  max_step: 3", 3, "Did you mean trainer.max_steps?"),
        ("trainer:\n  checkpoint:\n    kep: 3", 3, "Did you mean trainer.checkpoint.keep?"),
        ("trainer:\n  max_steps: 1.5", 2, "whole number"),
        ("trainer:\n  time_limit: 12:00", 2, "12h00m or 12m00s"),
        ("trainer: 3", 1, "holds settings"),
        ("a: 1\ntrainr:\n  max_steps: 3", 2, "Did you mean 'trainer'?"),
        ("a: 1\nmax_steps: 3\ntrainer:\n  seed: ${missing}", 4, "missing"),
        ("a: 1\nb: ${a", 2, "cannot be read"),
        ("trainer:\n  run_dir: ???", 2, "trainer.run_dir"),
        ("a: 1\nb: 'open\nc: 2\n", 2, "not valid YAML"),
        ("a: 1\nb:2\nc: 2\n", 2, "key: value"),
        ("lr=0.1", 1, "key: value"),
        ("a: 1\n---\nb: 2", 2, "second YAML document"),
        ("trainer:\n\xa0\xa0max_steps: 3", 2, "U+00A0"),
        ("trainer:\xa0\n  seed: 3", 1, "U+00A0"),
        ("```yaml\nlr: 1\n```", 1, "backticks"),
        ("name: \u201cx\u201d", 1, "curly quotes"),
        ("a: 1\nb: \x01", 2, "U+0001"),
        ("a: 1\nname: café".encode("cp1252"), 2, "not UTF-8"),
        ("a: !!python/name:os.getcwd ''", 1, "not supported"),
        ("a: &a [*a]", 1, "alias"),
        ("a: &a {<<: *a}", 1, "alias"),
        ("a: 1\nb:\n  <<: defaults", 3, "'<<' takes a block of keys"),
        ("a:\n  <<:\n    lr: 1\n    lr: 2", 4, "Duplicate key 'lr', first set on line 3"),
        ("a: &a\n  max_step: 3\ntrainer:\n  <<: *a", 2, "Did you mean trainer.max_steps?"),
        ("a: &a {max_steps: 3}\ntrainer:\n  max_steps: 1.5\n  <<: *a", 3, "whole number"),
        ("a: 1\nb: {{ name }}", 2, "A key must be a name"),
        ("a: 1\nb: !!int x", 2, "does not fit its tag"),
        ("a: 1\nb: !!int", 2, "does not fit its tag"),
        ("a: 1\nb: !!set {x}", 2, "not supported"),
    ],
)
def test_a_bad_file_gets_one_line_with_the_place(refusal, text, place, words):
    line = refusal(text)
    assert line.startswith(f"hardy: a.yaml:{place}: ")
    assert words in line


@pytest.mark.parametrize(
    ("arg", "words"),
    [
        ("lr", "Expected key=value"),
        ("lr=", "lr=null"),
        ("--lr=0.1", "Write lr=0.1"),
        ("lrr=0.1", "Did you mean lr?"),
        ("modle.width=3", "Did you mean model.width?"),
        ("width=3", "Did you mean model.width?"),
        ("max_steps=3", "Did you mean trainer.max_steps?"),
        ("trainer.max_step=3", "Did you mean trainer.max_steps?"),
        ("trainer.checkpoints.keep=3", "Did you mean trainer.checkpoint?"),
        ("trainer.max_steps=ten", "whole number"),
        ("lr=0,001", "without commas"),
        ("lr.x=1", "single value"),
        ("sizes.2=1", "has 2 items"),
        ("sizes=[1,2", "not valid YAML"),
    ],
)
def test_a_bad_argument_gets_one_line_that_names_it(refusal, arg, words):
    line = refusal("lr: 0.1\nmodel: {width: 2}\nsizes: [1, 2]", arg)
    assert line.startswith(f"hardy: argument '{arg}': ")
    assert words in line


def test_a_missing_file_names_its_neighbours(refusal):
    assert "holds a.yaml" in refusal("", "b.yaml")


def test_later_files_win_and_arguments_win_over_all(load, tmp_path):
    (tmp_path / "b.yaml").write_text("model: {depth: 5, width: 6}\ntrainer:\n  # seed: 2\n")
    cfg = load("model: {width: 1, depth: 2, heads: 3}\ntrainer: {seed: 1}", "model.width=7", "b.yaml")
    assert cfg == {"model": {"width": 7, "depth": 5, "heads": 3}, "trainer": {"seed": 1}}


def test_arguments_add_keys_and_follow_the_type_they_replace(load):
    args = ["+lrr=2", "beta2=0.5", "note=a: b #2", "steps=1e3", "lang=no", "sizes[1]=5", "data=x.yaml"]
    cfg = load("lr: 1\nbeta1: 0.9\nsteps: 10\nlang: en\nsizes: [1, 2]", *args)
    assert (cfg.lrr, cfg.beta2, cfg.note, cfg.lang, cfg.data) == (2, 0.5, "a: b #2", "no", "x.yaml")
    assert (repr(cfg.steps), cfg.sizes) == ("1000", [1, 5])


@pytest.mark.parametrize(
    ("argv", "lr"),
    [
        (["train.py", "--local-rank=1", "lr=2"], 2),
        (["/env/bin/pytest", "-q", "lr=2"], None),
        (["/env/pytest/__main__.py", "-q"], None),
        (["/env/ipykernel_launcher.py", "-f", "kernel.json"], None),
    ],
)
def test_only_a_scripts_own_command_line_is_read(monkeypatch, argv, lr):
    monkeypatch.setattr("sys.argv", argv)
    assert load_config().get("lr") == lr


def test_help_lists_the_keys(load, capsys):
    with pytest.raises(SystemExit) as stop:
        load("lr: 0.1\napi_key: hunter2", "--help")
    assert stop.value.code == 0
    assert {"lr=0.1", "api_key=***", "trainer.max_steps=null"} <= set(capsys.readouterr().out.split())
