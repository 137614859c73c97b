"""`init_from`: weights from a hardy checkpoint, a .safetensors, a .pt or a Lightning .ckpt."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from hardy.checkpoint.catalog import locate
from hardy.checkpoint.pretrained import in_models_terms
from hardy.checkpoint.reader import Checkpoint
from hardy.checkpoint.stored_tensors import Weight, in_checkpoint, in_safetensors, read_block
from hardy.checkpoint.torch_files import (
    READ_ERRORS,
    is_foreign_file,
    optimizers_in,
    read_torch_file,
    unreadable,
)
from hardy.errors import DamagedCheckpoint, Failed, UsageError
from hardy.fsdp_compat import is_dtensor, local_of, own_block
from hardy.rundir.storage import Folder, open_folder
from hardy.state.attributes import plain_name, state_of
from hardy.state.frozen import LEFT_OUT, LeftOut
from hardy.text import abbreviate

_NESTS = ("state_dict", "model_state_dict", "model", "module")
_SHARD_INDEX = "model.safetensors.index.json"


class Weights(dict[str, Weight]):
    """Tensors by name, and what else their source holds."""

    has_optimizer = False
    left_out: LeftOut = None


@dataclass(frozen=True)
class LoadedWeights:
    tensors: list[torch.Tensor]
    """The module's, which now hold the file's values."""
    account: str


def _model_state(checkpoint: Checkpoint, lazily: bool, attribute: str = "model") -> dict[str, Any]:
    saved = checkpoint.manifest.state.get("attributes")
    if not isinstance(saved, dict) or not isinstance(saved.get(attribute), dict):
        there = abbreviate(list(saved)) if isinstance(saved, dict) and saved else "nothing"
        raise UsageError(f"{checkpoint.folder} holds no '{attribute}'. It holds: {there}.")
    return in_checkpoint(checkpoint, saved[attribute]) if lazily else dict(checkpoint.load(saved[attribute]))


def read_weights(location: str, lazily: bool = False) -> Weights:
    """With `lazily` they stay in their files, wherever the format allows that."""
    file = open_folder(location)
    weights = Weights()
    if is_foreign_file(file):
        found = read_file(file, lazily)
        weights.has_optimizer = isinstance(found, Mapping) and bool(optimizers_in(found))
    elif file.size("model.safetensors") is not None:  # A Hugging Face model's folder.
        found = read_file(file / "model.safetensors", lazily)
    elif file.size(_SHARD_INDEX) is not None:
        shards = sorted(set(json.loads(file.read(_SHARD_INDEX))["weight_map"].values()))
        found = {name: tensor for shard in shards for name, tensor in read_file(file / shard, lazily).items()}
    elif file.size() is None and not file.names():
        raise UsageError(
            f"trainer.init_from: there is nothing at {file}. Name a .safetensors, .pt or .ckpt file, "
            "a Hugging Face model's folder, or a hardy run or checkpoint."
        )
    else:
        with _explaining_damage(str(folder := locate(location)[0])):
            found = _model_state(checkpoint := Checkpoint(folder), lazily)
        weights.has_optimizer = bool(checkpoint.replicated.get("optimizers"))
        weights.left_out = checkpoint.replicated.get(LEFT_OUT)
    while isinstance(found, Mapping) and (
        nest := next((k for k in _NESTS if isinstance(found.get(k), Mapping)), None)
    ):
        found = found[nest]
    if isinstance(found, Mapping):
        weights.update({str(key): value for key, value in found.items() if isinstance(value, Weight)})
    if not weights:
        raise UsageError(f"{file} holds no tensors by name. trainer.init_from needs a state_dict.")
    return weights


@contextmanager
def _explaining_damage(source: str) -> Iterator[None]:
    try:
        yield
    except (DamagedCheckpoint, EOFError) as error:
        raise Failed(f"{source} is damaged: {error}. Name another checkpoint in trainer.init_from.") from None


def read_file(file: Folder, lazily: bool) -> Any:
    if not file.name.endswith(".safetensors"):
        return read_torch_file(file, lazily)
    try:
        if lazily:
            return in_safetensors(file)
        return (
            safetensors.torch.load_file(file.path) if file.is_local else safetensors.torch.load(file.read(""))
        )
    except (safetensors.SafetensorError, *READ_ERRORS) as error:
        raise unreadable(file, error) from None


def load_matching(model: nn.Module, weights: Mapping[str, Weight], source: str) -> LoadedWeights:
    """Load what fits. Of a sharded parameter, only this rank's block is read."""
    live = state_of(model)
    own = {plain_name(key): key for key in live}
    renamed = max(_renamings(weights, own), key=lambda names: len(own.keys() & names))
    if own.keys() - renamed.keys():
        converted = in_models_terms(model, weights)
        if len(own.keys() & converted.keys()) > len(own.keys() & renamed.keys()):
            weights, renamed = converted, {name: name for name in converted}
    tensors = {name: weights[key] for name, key in renamed.items()}
    fitting = {
        n: t for n, t in tensors.items() if n in own and getattr(live[own[n]], "shape", None) == t.shape
    }
    if not fitting:
        raise UsageError(
            f"No tensor in {source} fits the model. The file has {abbreviate(list(weights), 4)}; "
            f"the model has {abbreviate(list(own), 4)}."
        )
    with _explaining_damage(source):
        load_tensors(model, live, {own[name]: tensor for name, tensor in fitting.items()})
    filled = {_identity(live[own[name]]) for name in fitting}  # A tied weight is filled with its twin.
    named = {renamed[name] for name in own.keys() & renamed.keys()}
    unmatched = {
        "Not in the file": [n for n in own if n not in tensors and _identity(live[own[n]]) not in filled],
        "Of another shape": [name for name in tensors if name in own and name not in fitting],
        "Not in the model": [key for key in weights if key not in named],
    }
    loaded = sum(_identity(value) in filled for value in live.values())
    lines = [f"Loaded {loaded} of the model's {len(own)} tensors from {source}."]
    lines += [f"{what}: {abbreviate(names, 50)}" for what, names in unmatched.items() if names]
    return LoadedWeights([live[own[name]] for name in fitting], "\n  ".join(lines))


def load_tensors(model: nn.Module, live: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
    whole = {}
    for name, weight in weights.items():
        is_tensor = isinstance(live[name], torch.Tensor)  # A module's extra state need not be one.
        block: Any = read_block(weight, *own_block(live[name])) if is_tensor else weight
        if is_dtensor(live[name]):
            local_of(live[name]).detach().copy_(block)
        else:
            whole[name] = block
    model.load_state_dict(whole, strict=False)


def _identity(value: Any) -> int:
    return id(value) if is_dtensor(value) or not isinstance(value, torch.Tensor) else value.data_ptr()


def _renamings(weights: Mapping[str, Weight], own: Mapping[str, str]) -> list[dict[str, str]]:
    """Ways to read the file's names: as they are, less a wrapper's prefix, or under one of the model's parts."""
    plain = {plain_name(key): key for key in weights}
    prefixes = {".".join(name.split(".")[:depth]) + "." for name in plain for depth in (1, 2)}
    stripped = [{n.removeprefix(p): k for n, k in plain.items() if n.startswith(p)} for p in sorted(prefixes)]
    parts = sorted({name.partition(".")[0] for name in own})
    added = [{f"{part}.{name}": key for name, key in plain.items()} for part in parts]
    # One layer's `weight` matching another layer's is chance, not a wrapper.
    return [
        plain,
        *(names for names in stripped if 2 * len(names) > len(plain) or any("." in n for n in names)),
        *added,
    ]
