"""Hides the libraries that the peers import whenever they are installed, which costs seconds at each start."""

import importlib.metadata
import sys

_HIDDEN = (
    "transformers",
    "datasets",
    "matplotlib",
    "scipy",
    "pandas",
    "tensorboard",
    "kernels",
    "s3fs",
    "wandb",
)


def hide_optional_libraries() -> None:
    sys.modules.update(dict.fromkeys(_HIDDEN))
    find = importlib.metadata.Distribution.from_name

    def from_name(name: str) -> importlib.metadata.Distribution:
        if name in _HIDDEN:
            raise importlib.metadata.PackageNotFoundError(name)
        return find(name)

    importlib.metadata.Distribution.from_name = staticmethod(from_name)
