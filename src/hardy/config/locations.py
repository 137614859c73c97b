"""Where a run lives, such that the same command finds it again."""

import hashlib
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from hardy.config.changes import RUN_LENGTHS, is_operational
from hardy.config.digests import digest_of_guess
from hardy.config.settings import Settings
from hardy.credentials import HIDDEN, is_credential
from hardy.reporting.console import say
from hardy.text import redact

_LONGEST_NAME = 100


def locate(settings: Settings, written_run_dir: str) -> Settings:
    """Fill in and anchor the run's paths.

    `written_run_dir` still has its interpolations, which tell whether it varies over a sweep.
    """
    run_dir = settings.run_dir or f"runs/{_script_name()}"
    if re.search(
        r"\$\{(now:|hydra:(runtime\.output_dir|run\.dir|sweep\.dir))", written_run_dir
    ) and re.search(r"\d\d[-_:]?\d\d[-_:]?\d\d", run_dir):
        warning = (
            f"trainer.run_dir ({run_dir}) is timestamped, so a restart will not find it. Use a fixed folder."
        )
        say(f"WARNING: {warning}")
    hydra = _hydra_config()
    if hydra is None:
        return replace(settings, run_dir=run_dir)
    if hydra.mode is not None and hydra.mode.name == "MULTIRUN":
        job = _sweep_folder(list(hydra.overrides.task), written_run_dir)
        run_dir = f"{run_dir.rstrip('/')}/{job}" if job else run_dir
    origin = hydra.runtime.cwd
    return replace(
        settings,
        run_dir=_anchor(run_dir, origin),
        init_from=settings.init_from and _anchor(settings.init_from, origin),
        resume_from=settings.resume_from and _anchor(settings.resume_from, origin),
    )


def _script_name() -> str:
    script = Path(sys.argv[0] if sys.argv else "")
    if script.stem in ("", "-", "-c", "ipykernel_launcher", "colab_kernel_launcher", "ipython"):
        return "interactive"
    return script.absolute().parent.name if script.stem == "__main__" else script.stem


def _hydra_config() -> Any:
    module = sys.modules.get("hydra.core.hydra_config")
    return module.HydraConfig.get() if module and module.HydraConfig.initialized() else None


def _anchor(location: str, origin: str) -> str:
    """Resolve a path from where the command ran. Hydra may have moved into a folder named after the time."""
    if "://" in location or location.startswith("~") or origin == os.getcwd():
        return location
    return os.path.join(origin, location)


def _sweep_folder(overrides: list[str], written_run_dir: str) -> str:
    """Named after the job's overrides. Its number would change when the sweep gains a value."""
    if re.search(
        r"\$\{hydra:(job\.(num|id|override_dirname)|runtime\.output_dir|sweep\.subdir)", written_run_dir
    ):
        return ""
    telling = []
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        # An override that was swept appears on the command line with its other values.
        may_change = override in sys.argv and (is_operational(key) or key in RUN_LENGTHS)
        in_name = key == "trainer.run_dir" or f"${{{key}}}" in written_run_dir
        if may_change or in_name:
            continue
        shown = HIDDEN if is_credential(key, value) else redact(value)
        if override not in sys.argv and (digest := digest_of_guess(key, shown, value)):
            telling.append(f"{key}={digest}")  # The jobs of a sweep over a hidden value need folders too.
        elif not is_credential(key, value):
            telling.append(f"{key}={shown}")
    name = ",".join(sorted(telling))
    safe = re.sub(r"[^\w=,.+-]", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    return name if safe == name else f"{safe}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}"
