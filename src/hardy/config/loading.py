"""From files, arguments, a dict or a Hydra config to a checked `Config`."""

import difflib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, is_dataclass
from typing import Any

from omegaconf import AnyNode, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hardy.config.checking import DEFAULTS, check_settings, error_at
from hardy.config.flattening import flatten, flatten_with_digests
from hardy.config.limits import TOO_DEEP, check_size
from hardy.config.locations import locate
from hardy.config.overrides import apply_overrides, command_line, is_file
from hardy.config.scalars import interpret
from hardy.config.settings import Settings
from hardy.config.trees import create, resolved, unresolved
from hardy.config.yaml_files import Document, read_file
from hardy.errors import UsageError
from hardy.launch.exits import exit_on_error


@dataclass(frozen=True)
class Config:
    tree: DictConfig
    """The user's `self.cfg`: a copy, with every setting parsed and filled in."""
    settings: Settings
    flat: dict[str, Any]
    """Dotted key -> JSON value, without credentials. This is what is stored, and compared on resume."""


def load_config(*files: str | os.PathLike[str], args: Sequence[str] | None = None) -> DictConfig:
    """Merge YAML files, then the `key=value` arguments of the command line, or `args` instead.

    Bad input ends the process with one line that names the place, and exit code 2.
    """
    args = command_line() if args is None else args
    with exit_on_error():
        if "--help" in args or "-h" in args:
            print(_usage(_load(files, [])))
            raise SystemExit(0)
        return _load(files, args)


def prepare(cfg: Mapping[Any, Any] | DictConfig | str | os.PathLike[str] | None) -> Config:
    if isinstance(cfg, str | os.PathLike):
        cfg = _load([cfg], [])
    with _explained({}):
        tree = _copy({} if cfg is None else cfg)
        check_size(written := unresolved(tree), {})
        written_run_dir = (
            str(written["trainer"].get("run_dir")) if isinstance(written["trainer"], dict) else ""
        )
        settings = locate(_check(tree, {}), written_run_dir)
        tree.trainer = _literal(asdict(settings))
        flat = flatten_with_digests(tree, settings)
    if isinstance(cfg, DictConfig):
        OmegaConf.set_struct(tree, OmegaConf.is_struct(cfg))
    return Config(tree, settings, flat)


def _load(files: Sequence[str | os.PathLike[str]], args: Sequence[str]) -> DictConfig:
    document = Document()
    with _explained(document.places):
        for path in [*files, *filter(is_file, args)]:
            layer = read_file(path)
            layer.values = _nest_settings(layer.values, layer.places)
            document.merge(layer)
        apply_overrides(document, [arg for arg in args if not is_file(arg)])
        values = {key: interpret(value, as_text=key == "trainer") for key, value in document.values.items()}
        check_size(values, document.places)
        tree = create(_nest_settings(values, document.places))
        parsed = asdict(_check(tree, document.places))
        _adopt(tree.trainer, _literal(parsed))
    return tree


def _copy(cfg: Any) -> DictConfig:
    values: Any
    if isinstance(cfg, DictConfig):
        # The interpolations in a part of a larger config point outside it.
        values = unresolved(cfg) if cfg._get_parent() is None else _plain(cfg)
    elif isinstance(cfg, Mapping):
        check_size(cfg, {})
        values = _plain(cfg)
    else:
        hint = " Pass vars(args)." if type(cfg).__name__.endswith("Namespace") else ""
        raise UsageError(f"A config is a dict, a DictConfig or a path, not a {type(cfg).__name__}.{hint}")
    tree = create(_nest_settings(values, {}), allow_objects=True)
    if isinstance(cfg, DictConfig):
        OmegaConf.copy_cache(cfg, tree)  # So that `${now:...}` is the same time in both.
    return tree


def _plain(value: Any) -> Any:
    if isinstance(value, DictConfig):
        check_size(unresolved(value._get_root()), {})
        return resolved(value)
    if is_dataclass(value):  # OmegaConf would turn it into a dict, and its methods would be gone.
        return AnyNode(value, flags={"allow_objects": True})
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def _nest_settings(values: dict[Any, Any], places: Mapping[str, str]) -> dict[Any, Any]:
    """Make sure of a `trainer:` section, and move keys such as `trainer.max_steps` into it."""
    nested = Document({"trainer": {}})
    for key, value in values.items():
        if str(key).partition(".")[0] != "trainer":
            _refuse_misspelt_section(str(key), value, places)
            nested.values[key] = value
        elif key != "trainer" or interpret(value) is not None:
            nested.merge(Document(_undot({key: value})))
    return nested.values


def _undot(values: dict[Any, Any]) -> dict[Any, Any]:
    nested = Document()
    for key, value in values.items():
        name, _, rest = str(key).partition(".")
        inner = {rest: value} if rest else value
        nested.merge(Document({name: _undot(inner) if isinstance(inner, dict) else inner}))
    return nested.values


def _refuse_misspelt_section(key: str, value: Any, places: Mapping[str, str]) -> None:
    has_settings = isinstance(value, dict) and any(name in DEFAULTS for name in value)
    if has_settings and difflib.SequenceMatcher(None, key.lower(), "trainer").ratio() > 0.85:
        raise error_at(key, "holds hardy's settings. Did you mean 'trainer'?", places)


def _check(tree: DictConfig, places: Mapping[str, str]) -> Settings:
    given = tree.trainer
    if isinstance(given, DictConfig):
        given = OmegaConf.to_container(given, resolve=True, throw_on_missing=True, enum_to_str=True)
    return check_settings(given, places)


def _adopt(section: DictConfig, parsed: dict[str, Any]) -> None:
    """Replace spellings with values. Interpolations stay, and follow what the script changes later."""
    for name in map(str, list(section)):
        if OmegaConf.is_interpolation(section, name):
            continue
        if isinstance(section[name], DictConfig):
            _adopt(section[name], parsed[name])
        else:
            section[name] = parsed[name]


def _literal(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _literal(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return list(value)
    return value.replace("${", "\\${") if isinstance(value, str) else value


@contextmanager
def _explained(places: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        problem = str(error).partition("\n")[0].rstrip(".")
        raise error_at(str(error.full_key or "The config"), f"cannot be read: {problem}.", places) from None
    except RecursionError:  # In an object, a dotted key or a chain of interpolations.
        raise UsageError(f"The config {TOO_DEEP}") from None


def _usage(tree: DictConfig) -> str:
    flat = flatten(tree, _check(tree, {}))
    keys = "\n".join(f"  {key}={'null' if value in (None, '') else value}" for key, value in flat.items())
    script = os.path.basename(sys.argv[0])
    return f"usage: {script} [FILE.yaml ...] [KEY=VALUE ...]\n\nKeys and their values:\n{keys}"
