"""Writing one attribute of a checkpoint as a plain state_dict."""

from collections.abc import Mapping
from typing import Any

import torch

from hardy.checkpoint.manifest import ITEM_BYTES
from hardy.checkpoint.reader import Checkpoint
from hardy.checkpoint.tensor_files import write_file
from hardy.errors import UsageError
from hardy.reporting.console import say
from hardy.rundir.storage import Folder
from hardy.state.frozen import LEFT_OUT
from hardy.state.source import tensor_key
from hardy.text import abbreviate


def export(source: Folder, attribute: str, target: Folder) -> tuple[int, int]:
    """Write the file, and return the checkpoint's step and the number of entries written."""
    checkpoint = Checkpoint(source)
    left_out = [name for name in checkpoint.replicated.get(LEFT_OUT, ()) if name.startswith(f"{attribute}.")]
    if left_out:
        say(
            f"WARNING: the checkpoint leaves out the frozen {abbreviate(left_out, 3)}, and so does an export. "
            "Load it with strict=False, into a model that has them."
        )
    tree = _select(checkpoint, attribute)
    for name in sorted(averages_in(checkpoint.manifest.state["attributes"])) if attribute == "model" else ():
        say(f"These are the trained weights. For their average, add: --attribute {name}")
    if target.name.endswith(".safetensors"):
        _write_safetensors(checkpoint, tree, target)
    else:
        state = checkpoint.load(tree)
        with target.parent.create(target.name) as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:  # After a failed write, torch trips over its own zip writer.
                raise error.__context__ or error from None
    return checkpoint.manifest.step, len(tree)


def averages_in(attributes: Mapping[str, Any]) -> set[str]:
    """The callbacks whose saved state has the names of the model's."""
    weights = _by_name(attributes.get("model")).keys()
    states = {name: _by_name(state) for name, state in attributes.items() if name.startswith("callbacks.")}
    return {name for name, state in states.items() if state and state.keys() <= weights}


def _select(checkpoint: Checkpoint, attribute: str) -> dict[str, Any]:
    """An attribute's state, or with a dotted name, that of a module inside it."""
    saved = checkpoint.manifest.state.get("attributes")
    states = {k: _by_name(v) for k, v in saved.items()} if isinstance(saved, dict) else {}
    if states.get(attribute):
        return states[attribute]
    for name, state in states.items():
        if attribute.startswith(f"{name}."):
            prefix = f"{attribute.removeprefix(f'{name}.')}."
            if part := {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}:
                return part
    parts = {
        f"{name}.{key.partition('.')[0]}" for name, state in states.items() for key in state if "." in key
    }
    there = abbreviate([name for name in states if states[name]] + sorted(parts), 20) or "nothing"
    raise UsageError(f"{checkpoint.folder} holds no '{attribute}'. Choose --attribute from: {there}.")


def _by_name(node: Any) -> dict[str, Any]:
    if isinstance(node, dict) and node.get("$") == "ordered" and isinstance(pairs := node.get("is"), list):
        return {str(pair[0]): pair[1] for pair in pairs if isinstance(pair, list) and len(pair) == 2}
    return node if isinstance(node, dict) and "$" not in node else {}


def _write_safetensors(checkpoint: Checkpoint, tree: dict[str, Any], target: Folder) -> None:
    """Write one tensor at a time. A tied weight is written under each of its names, as a strict load expects."""
    keys = {name: key for name, node in tree.items() if (key := tensor_key(node)) is not None}
    if others := [name for name in tree if name not in keys]:
        raise UsageError(
            f"safetensors holds only dense, real tensors, unlike {abbreviate(others, 4)}. Export to a .pt file."
        )
    entries = {name: checkpoint.manifest.tensors[key] for name, key in keys.items()}
    entries = dict(sorted(entries.items(), key=lambda item: -ITEM_BYTES[item[1].dtype]))
    checkpoint.check_files()

    def fetch(name: str) -> torch.Tensor:
        shape = entries[name].shape
        return checkpoint.read_block(keys[name], [0] * len(shape), shape)

    write_file(target.parent, target.name, entries, fetch)
