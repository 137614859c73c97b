"""Where a state is restored from. Checkpoint folders and snapshots are such sources."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch

Sections = dict[str, Any]
"""Parts of the state, by the key under which they are stored."""


class StateSource(Protocol):
    """A captured state, as encoded by `state/codec.py`: JSON trees that refer to tensors by key."""

    @property
    def replicated(self) -> Sections: ...

    @property
    def ranks(self) -> Sequence[Sections | None]:
        """Each rank's own sections. Empty if no rank had any."""

    def shape_of(self, key: str) -> list[int]: ...

    def dtype_of(self, key: str) -> "torch.dtype": ...

    def load(self, tree: Any, into: "Mapping[str, torch.Tensor]", device: "torch.device") -> Any:
        """Decode a tree. Tensors in `into`, by key, are filled in place. Others from a GPU go to `device`.

        A DTensor gets only this rank's block.
        """


def tensor_key(node: Any) -> str | None:
    """The key of the tensor that a node stands for, if it stands for one."""
    return node.get("is", "") if isinstance(node, dict) and node.get("$") == "tensor" else None


def tensor_keys(tree: Any) -> Iterator[str]:
    """The tensors that a tree refers to."""
    return (node.get("is", "") for node in tensor_nodes(tree))


def tensor_nodes(tree: Any) -> Iterator[dict[str, Any]]:
    stack = [tree]
    while stack:
        node = stack.pop()
        if tensor_key(node) is not None:
            yield node
        elif isinstance(node, dict | list):
            stack += node.values() if isinstance(node, dict) else node
