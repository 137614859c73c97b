"""Finding each of the trainer's modules among a file's state_dicts, and loading it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from hardy.checkpoint.torch_files import entries_of
from hardy.checkpoint.weights import load_tensors
from hardy.errors import UsageError
from hardy.state.attributes import plain_name, state_of
from hardy.state.frozen import identity
from hardy.text import abbreviate

_FILLERS = {"state", "dict", "model", "models", "module", "net", "network", "weights", "callbacks"}
_ADVICE = "To start a new run from the weights that fit, use trainer.init_from instead."


def words_of(label: str) -> set[str]:
    """What tells a name apart: `model_ema`, `ema_state_dict` and `ema` are the same, and `model` has nothing."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", label)} - _FILLERS


def unwrapped(name: str) -> str:
    """Without what DDP and torch.compile put in, or the name of peft's usual adapter, which its own files leave out."""
    name = re.sub(r"(\.lora_\w+)\.default\b", r"\1", plain_name(name))
    return re.sub(r"(^|(?<=\.))(module\.)+", "", name)


@dataclass(frozen=True)
class Source:
    """A state_dict in the file, or the part of one whose names begin alike."""

    label: str
    entry: str
    """The label of the whole state_dict."""
    values: dict[str, Any]


@dataclass(frozen=True)
class Target:
    """One of the trainer's modules, or a child of one."""

    path: str
    module: nn.Module
    may_lack: Callable[[str], bool]

    @cached_property
    def live(self) -> dict[str, Any]:
        return state_of(self.module)

    def values_from(self, source: Source) -> dict[str, Any]:
        own = {unwrapped(key): key for key in self.live}
        return {own[name]: value for name, value in source.values.items() if name in own}

    def unfilled(self, matches: "list[Match]") -> list[str]:
        """The keys that get no value from these. A tied weight is filled with its twin."""
        given = {
            f"{own.path}.{key}": own.live[key] for own, source in matches for key in own.values_from(source)
        }
        twins = set(map(identity, given.values())) - {None}
        return [
            key
            for key, value in self.live.items()
            if f"{self.path}.{key}" not in given and identity(value) not in twins
            if not self.may_lack(f"{self.path}.{plain_name(key)}")
        ]

    def problems(self, source: Source) -> list[str]:
        own = set(map(unwrapped, self.live))
        reshaped = [
            f"{key} has shape {_shape(self.live[key])}, and {_shape(value)} in the file"
            for key, value in self.values_from(source).items()
            if _shape(value) != _shape(self.live[key])
        ]
        extra = [f"{name} is not in the model" for name in source.values if name not in own]
        return reshaped + extra + [f"{key} is not in the file" for key in self.unfilled([(self, source)])]

    def load(self, source: Source) -> list[torch.Tensor]:
        """Returns the tensors that were filled."""
        load_tensors(self.module, self.live, found := self.values_from(source))
        return [self.live[key] for key in found if isinstance(self.live[key], torch.Tensor)]


Match = tuple[Target, Source]


def _shape(value: Any) -> list[int] | None:
    return list(value.shape) if isinstance(value, torch.Tensor) else None


def _has_tensors(values: Any) -> bool:
    return isinstance(values, Mapping) and any(isinstance(value, torch.Tensor) for value in values.values())


def _sources_in(saved: Mapping[str, Any]) -> list[Source]:
    sources = []
    # Lightning's WeightAveraging saves the average as `state_dict`.
    average = "state_dict" if "current_model_state" in saved else None
    for label, entry in entries_of(saved).items():
        if _has_tensors(entry) and label != average and not label.startswith("callbacks."):
            values = {unwrapped(str(key)): value for key, value in entry.items()}
            parts: dict[str, dict[str, Any]] = {}
            for name, value in values.items():
                first, _, rest = name.partition(".")
                parts.setdefault(first, {})[rest] = value
            sources.append(Source(label, label, values))
            sources += [
                Source(f"{label}.{first}", label, part) for first, part in parts.items() if "" not in part
            ]
    return sources


def match_modules(
    saved: Mapping[str, Any], modules: Mapping[str, nn.Module], may_lack: Callable[[str], bool]
) -> tuple[list[Match], list[str]]:
    """The source of each module, or of each of its children, and the modules that the file does not have.

    A source is known by its name, or else by being the only one that fits. `may_lack` takes a tensor's full name.
    """
    sources, matches = _sources_in(saved), list[Match]()
    whole = [Target(name, module, may_lack) for name, module in modules.items()]
    absent = []
    for target in _assign(whole, sources, matches, by_name=True):
        if _assign([target], sources, matches, by_name=False) and not _assign_children(
            target, sources, matches
        ):
            absent += [target.path] if target.unfilled(matches) else []
    for entry in sources:
        used = [source.label for _, source in matches if source.entry == entry.label]
        if used and entry.label not in used:
            rest = [name for name in entry.values if f"{entry.label}.{name.partition('.')[0]}" not in used]
            if rest:
                raise UsageError(
                    f"Its '{entry.label}' has {abbreviate(rest, 5)}, which no module takes. {_ADVICE}"
                )
    return matches, absent


def _assign_children(target: Target, sources: list[Source], matches: list[Match]) -> bool:
    """Returns whether they are in the file. Raises if only some are, or if the target has to be there."""
    children = [
        Target(f"{target.path}.{n}", part, target.may_lack) for n, part in target.module.named_children()
    ]
    named = [s for s in _unused(sources, matches) if words_of(s.label) == words_of(target.path)]
    # The layers of a copy, such as an average, are no substitute for those of its own entry.
    allowed = [s for s in sources if s.label == s.entry or not named or s.entry == named[0].entry]
    before = len(matches)
    _assign(_assign(children, allowed, matches, by_name=True), allowed, matches, by_name=False)
    is_found, is_expected = len(matches) > before, bool(named) or target.path == "model"
    if target.unfilled(matches) if is_found else is_expected:
        raise _misfit(target, named or sources)
    return is_found


def _unused(sources: list[Source], matches: list[Match]) -> list[Source]:
    def overlaps(one: Source, other: Source) -> bool:
        return one.entry == other.entry and (one is other or one.entry in (one.label, other.label))

    return [source for source in sources if not any(overlaps(source, used) for _, used in matches)]


def _assign(
    targets: list[Target], sources: list[Source], matches: list[Match], by_name: bool
) -> list[Target]:
    """Add to `matches`, and return the targets that are left."""
    left = []
    for target in (target for target in targets if _has_tensors(target.live)):
        candidates, words = _unused(sources, matches), words_of(target.path)
        if by_name:
            candidates = [s for s in candidates if words_of(s.label) == words]
        elif any(words_of(s.entry) == words for s in candidates):  # As above, a copy is no substitute.
            candidates = [s for s in candidates if words_of(s.entry) == words]
        fitting = [source for source in candidates if not target.problems(source)]
        if len(fitting) > 1:
            raise UsageError(
                f"Each of {abbreviate([source.label for source in fitting])} would fit self.{target.path}. "
                f"Save the file with the right one as '{target.path.rpartition('.')[2]}'."
            )
        if fitting:
            matches.append((target, fitting[0]))
        else:
            left.append(target)
    return left


def _misfit(target: Target, sources: list[Source]) -> UsageError:
    if not sources:
        return UsageError(f"It holds no state_dict under any key. {_ADVICE}")
    closest = min(
        sources, key=lambda source: (-len(target.values_from(source)), source.label != source.entry)
    )
    problems = abbreviate(target.problems(closest), 5) or "another module has taken it"
    return UsageError(f"Its '{closest.label}' does not fit self.{target.path}: {problems}. {_ADVICE}")
