"""A config past a limit is refused with one line, in whatever form it comes. One within them loads."""

import copy
import pickle
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from hardy import load_config
from hardy.config import limits, trees, yaml_files
from hardy.config.changes import check_changes
from hardy.config.loading import prepare
from hardy.errors import UsageError


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(*texts, args=()):
    for number, text in enumerate(texts):
        Path(f"{number}.yaml").write_text(text)
    return load_config(*(f"{number}.yaml" for number in range(len(texts))), args=args)


@pytest.fixture
def refusal(capsys):
    def refusal(*texts, args=()):
        with pytest.raises(SystemExit) as stop:
            load(*texts, args=args)
        (line,) = capsys.readouterr().err.splitlines()
        assert stop.value.code == 2 and len(line) < 400
        return line

    return refusal


def growing(first, item):
    """Ten keys, of which each uses the one before it nine times."""
    return f"a0: {first}\n" + "".join(f"a{n}: {item(n, f'a{n - 1}')}\n" for n in range(1, 10))


def nine(text, between=""):
    return between.join([text] * 9)


PAST_A_LIMIT = {
    "aliases": (growing("&a0 [x]", lambda n, last: f"&a{n} [{nine(f'*{last}', ',')}]"), "1,000,000 values"),
    "merges": (growing("&a0 {x: 1}", lambda n, last: f"&a{n} {{<<: [{nine(f'*{last}', ',')}]}}"), "values"),
    "aliases of text": (f"a: &a {'x' * 200_000}\nb: [{'*a,' * 600}]", "100,000,000 characters"),
    "text": (growing("x", lambda _, last: nine(f"${{{last}}}")), "500,000 interpolations"),
    "long text": (growing("x" * 100_000, lambda _, last: nine(f"${{{last}}}")), "characters"),
    "lists": (growing("[x]", lambda _, last: "[" + nine(f"'${{{last}}}'", ",") + "]"), "comes to more"),
    "relative": (growing("x", lambda _, last: nine(f"${{.{last}}}")), "interpolations"),
    "oc.select": (growing("x", lambda _, last: nine(f"${{oc.select:{last},0}}")), "interpolations"),
    "computed keys": ("k: a\n" + growing("x", lambda n, _: nine(f"${{${{k}}{n - 1}}}")), "interpolations"),
    "blocks that hold each other": ("a: {x: '${b}'}\nb: {y: '${a}'}", "holds itself"),
    "brackets": (f"a: {'[' * 5000}{']' * 5000}", "128 levels"),
    "deep aliases": (growing("&a0 []", lambda n, last: f"&a{n} {'[' * 20}*{last}{']' * 20}"), "128 levels"),
    "deep interpolation": (f"a: {'${' * 2000}x{'}' * 2000}", "128 levels"),
    "dotted key": (f"? trainer{'.a' * 2000}\n: 1", "128 levels"),
    "digits": (f"a: 1\nb: {'9' * 5000}", "0.yaml:2: This line has a number of more than 4,300 digits"),
    "digits in a key": (f"? {'9' * 5000}\n: 1", "4,300 digits"),
    "hexadecimal": (f"a: 0x{'f' * 4000}", "0.yaml:1: a has a number of more than 4,300 digits"),
}


@pytest.mark.parametrize(("text", "said"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused(refusal, text, said):
    assert said in refusal(text)


def test_arguments_past_a_limit_are_refused(refusal):
    assert "argument 'a=...': It has a number of more than" in refusal("a: 1", args=[f"a={'9' * 5000}"])
    assert "4,300 digits" in refusal("a: [1]", args=[f"a[{'9' * 5000}]=1"])
    assert "128 levels" in refusal(args=[f"a={'[' * 5000}{']' * 5000}"])
    assert "128 levels" in refusal(args=[f"a{'.a' * 5000}=1"])
    assert "128 levels" in refusal(args=[f"a{'.a' * 100}={'[' * 100}{']' * 100}"])
    lines = PAST_A_LIMIT["text"][0].splitlines()
    assert "interpolations" in refusal(args=[line.replace(": ", "=") for line in lines])


def test_files_count_together(refusal, monkeypatch):
    monkeypatch.setattr(limits, "MOST_VALUES", 10)
    assert len(load("a: [1, 2, 3, 4, 5]").a) == 5
    assert "more than 10 values" in refusal("a: [1, 2, 3, 4, 5]", "b: [1, 2, 3, 4, 5]")


def test_a_file_that_is_too_large_is_not_parsed(refusal, monkeypatch):
    monkeypatch.setattr(limits, "MOST_CHARACTERS", 100)
    assert "0.yaml: This is over 100 bytes" in refusal("\0" * 101)


def test_a_config_from_python_past_a_limit_is_refused():
    wide, deep, endless = {"x": 1}, [], {}
    for _ in range(30):
        wide = {"a": wide, "b": wide}
    for _ in range(5000):
        deep = [deep]
    endless["again"] = endless
    text = OmegaConf.create(PAST_A_LIMIT["text"][0] + "part: {b: '${a9}'}")
    cases = [
        (wide, "values"),
        ({"a": deep}, "levels"),
        (endless, "holds itself"),
        ({"a": 10**5000}, "digits"),
    ]
    cases += [
        (given, "interpolations")
        for given in (text, text.part, {"a": text.part}, {"a": [text]} | dict(text.items_ex(resolve=False)))
    ]
    for cfg, said in cases:
        with pytest.raises(UsageError, match=said):
            prepare(cfg)


def test_a_config_at_the_limits_loads():
    text = f"deep: {'{a: ' * 127}1{'}' * 127}\nnumber: {'9' * 4300}\ndigits: '{'9' * 5000}'"
    flat = prepare(load(text)).flat
    assert (flat["deep" + ".a" * 127], flat["number"], flat["digits"]) == (1, 10**4300 - 1, "9" * 5000)


def test_interpolations_that_cannot_be_resolved_stay_as_written():
    values = {"a": "${b}", "b": "${a}", "c": {"up": "${c}", "round": "${d}"}, "d": "${c}", "e": "${e.x}"}
    values |= {"f": "x${f}${f}", "g": "${nothing}", "h": "${unknown:${c}}"}
    flat = prepare(values).flat
    assert all(flat[key] == values[key] for key in "abefgh") and flat["c.up"] == "${c}"


def test_a_long_file_means_what_a_short_one_does(refusal):
    text = "base: &b {lr: 1e-3, name: '007'}\nc: {<<: *b, no: no}\ne:\nf: |\n  two\n  lines\ng: ${c.lr}\n"
    padding = f"#{' ' * yaml_files._LONG_TEXT}\n"
    assert OmegaConf.to_container(load(text + padding)) == OmegaConf.to_container(load(text))
    for mistake in ("h: [1\n", "trainer: {max_step: 1}\n", "e: 2\n", "h: \x01\n", "h: *none\n"):
        assert refusal(text + mistake + padding) == refusal(text + mistake + "#\n")


def test_trees_are_those_that_omegaconf_makes():
    items = [
        1,
        "x",
        None,
        2.5,
        True,
        b"y",
        "???",
        "\\???",
        "${n}",
        "${.0}",
        "\\${n}",
        (1, [2]),
        Path("p"),
        [],
        {},
    ]
    values = {"n": 3, "items": [*items, {"a": [items]}], "named": dict(enumerate(items)), "5": {"k": "v"}}
    ours, theirs = trees.create(values), OmegaConf.create(values)
    for tree in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert repr(trees.unresolved(tree)) == repr(OmegaConf.to_container(theirs)) and tree["items"][9] == 1
    one, other = ours["items"]._get_node(1), theirs["items"]._get_node(1)
    assert vars(one).keys() == vars(other).keys() and one._metadata == other._metadata
    OmegaConf.set_readonly(ours, True)
    with pytest.raises(Exception, match="read-only"):
        ours["items"][1] = "z"


def test_a_change_in_a_long_list_is_shown_by_its_item():
    files = [f"shard-{number}" for number in range(1000)]
    with pytest.raises(UsageError, match='files: 1000 items -> 999 items; item 7: "shard-7" -> "shard-8"\n'):
        check_changes({"files": files}, {"files": files[:7] + files[8:]}, prepare(None).settings)
