"""Telling a credential from a setting by its name."""

import re
from collections.abc import Sequence
from typing import Any

from hardy.text import redact

HIDDEN = "***"

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:password|passwd|passphrase|secrets?|credentials?|authorization|apikey|webhook(?:_url)?"
    r"|connection_string|(?:api|access|secret|private|account|license|auth|wandb|storage_options)_key(?:_id)?)$"
)
_SECRET_SECTION = re.compile(r"(?:^|[._])(?:secrets|credentials)\.")
# In a language model's config most "tokens" are part of the vocabulary.
_VOCABULARY = re.compile(
    r"(?:^|_)(?:pad|padding|bos|eos|sos|eot|unk|unknown|oov|sep|cls|class|mask|start|end|stop|blank|special"
    r"|image|audio|video|placeholder|prefix|suffix|first|last|next|per|pool|pooling)_token$"
)


def is_credential(key: str, value: Any) -> bool:
    if value is None or isinstance(value, bool | dict):
        return False
    dotted = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key).lower()
    name = dotted.replace(".", "_")
    if _SECRET_NAME.search(name) or _SECRET_SECTION.search(dotted):
        return True
    if not isinstance(value, str) or _VOCABULARY.search(name) or value.startswith(("<", "[")):
        return False
    return name.rpartition("_")[2] == "token"


def hide_in_arguments(arguments: Sequence[str]) -> list[str]:
    """A command line that is safe to store: `key=value`, `--key=value` and `--key value` are covered."""
    safe = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        key, equals, value = argument.partition("=")
        if before.startswith("-") and "=" not in before and is_credential(before, argument):
            safe.append(HIDDEN)
        elif equals and is_credential(key.lstrip("+"), value):
            safe.append(f"{key}={HIDDEN}")
        else:
            safe.append(redact(argument))
    return safe
