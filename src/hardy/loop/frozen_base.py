"""What hardy tells the user about `checkpoint.exclude: [frozen]`."""

import shlex
from collections.abc import Sequence

from hardy.config.changes import FROZEN, OTHER_BASE
from hardy.config.settings import Settings
from hardy.errors import UsageError
from hardy.state.registry import StateRegistry
from hardy.text import abbreviate, format_size

_WORTH_LEAVING_OUT = 16 << 20


def suggest_leaving_out(state: StateRegistry) -> str | None:
    """A suggestion, if most of the state is frozen. A trained weight counts three times, as under Adam."""
    if state.frozen.is_on or FROZEN in state.attributes.namespace:
        return None
    every = state.frozen.candidates().values()
    frozen, trained = (
        sum(p.numel() * p.element_size() for p in every if p.requires_grad is flag) for flag in (False, True)
    )
    buffers = sum(buffer.numel() * buffer.element_size() for buffer in state.buffers.live())
    if frozen < max(_WORTH_LEAVING_OUT, 3 * trained + buffers):
        return None
    return (
        f"Each checkpoint holds {format_size(frozen)} of frozen parameters, beside {format_size(trained)} that are "
        f"trained. To leave them out, set 'trainer.checkpoint.exclude=[{FROZEN}]'."
    )


def other_base(where: str, names: Sequence[str], settings: Settings, init_from: str | None) -> UsageError:
    """`init_from` is that of the run which saved the checkpoint."""
    origin = "configure_model() built them"
    if init_from:
        origin = f"they came from trainer.init_from={init_from} or from configure_model()"
    allow = shlex.quote(f"trainer.allow_changes=[{','.join([*settings.allow_changes, OTHER_BASE])}]")
    return UsageError(
        f"{where} leaves frozen parameters out, and these are not as they were: self.{abbreviate(names, 4)}.\n"
        f"  Nothing has been deleted. In that run {origin}. Give them the same values, in the same precision.\n"
        f"  To go on with the present values instead, add: {allow}"
    )
