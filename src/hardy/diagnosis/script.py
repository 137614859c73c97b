"""Running a script up to its first `fit()`, and doing something else from there."""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NoReturn

from omegaconf import OmegaConf

import hardy.config.loading
import hardy.trainer
from hardy.config.loading import Config, load_config, prepare
from hardy.config.settings import Settings
from hardy.diagnosis.exiting import run_and_exit
from hardy.diagnosis.sandbox import Sandbox
from hardy.errors import UsageError
from hardy.launch.exits import exit_on_error
from hardy.launch.flags import Program
from hardy.launch.forkserver.rank import run_as_main
from hardy.trainer import Trainer

Adjust = Callable[[Settings], Mapping[str, Any]]
"""Given the script's settings, returns those to change, by dotted key."""


def run_script(
    program: Program, sandbox: Sandbox, instead_of_fit: Callable[[Trainer], None], adjust: Adjust
) -> NoReturn:
    """Run the script in this process, and never return. What follows `fit()` never runs: it might publish a model."""

    def load_redirected(*files: Any, **options: Any) -> Any:
        cfg = load_config(*files, **options)
        if cfg.trainer.get("run_dir"):
            cfg.trainer.run_dir = sandbox.redirect(cfg.trainer.run_dir)
        return cfg

    def prepare_redirected(cfg: Any) -> Config:
        config = prepare(cfg)
        changes = {**adjust(config.settings), "run_dir": sandbox.redirect(config.settings.run_dir)}
        for key, value in changes.items():
            OmegaConf.update(config.tree, f"trainer.{key}", value)
        return prepare(config.tree)

    def fit(trainer: Trainer) -> None:
        with exit_on_error():
            if not sandbox.holds(trainer.run_dir):
                raise UsageError(
                    f"Could not redirect the trainer from {trainer.run_dir} to a scratch folder."
                )
            instead_of_fit(trainer)

    substitute(hardy.config.loading, "load_config", load_redirected)
    substitute(hardy.trainer, "prepare", prepare_redirected)
    substitute(Trainer, "fit", lambda trainer: run_and_exit(lambda: fit(trainer)))
    ours = sys.modules["__main__"]  # Held, or its globals would go while its code still runs.
    sys.modules["__main__"] = ModuleType("__main__")
    sys.path.insert(0, program.first_import_path)
    run_as_main(program)
    del ours
    with exit_on_error():
        raise UsageError(f"{program.target} ended without calling fit() on a hardy.Trainer.")


def substitute(owner: object, name: str, value: object) -> None:
    """`setattr` that fails if there is nothing to replace."""
    getattr(owner, name)
    setattr(owner, name, value)
