"""Digests of config values that are hidden only on a guess, so that a change in them still shows.

Each is stored under a key of its own, beside the hidden value. A credential has none.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from hardy.credentials import DIGEST_PREFIX, HIDDEN, hide_signing_terms, hide_sure_credentials

_ROUNDS, _BYTES = 50_000, 4


def digests(stored: Mapping[str, Any], revealed: Mapping[str, Any]) -> dict[str, str]:
    """The digests to add to a flat config. `revealed` has the same keys, with the values that were hidden."""
    return {
        DIGEST_PREFIX + key: found
        for key, value in stored.items()
        if key in revealed and (found := digest_of_guess(key, value, revealed[key]))
    }


def digest_of_guess(key: str, stored: Any, revealed: Any) -> str | None:
    """None unless `stored` hides more of the value than its credentials."""
    if revealed == stored:
        return None
    value = hide_sure_credentials(key, revealed)
    return None if value in (HIDDEN, hide_signing_terms(stored)) else _digest(value)


def _digest(value: Any) -> str:
    """Slow and short, in case the value is a secret after all."""
    text = json.dumps(value, sort_keys=True)
    return hashlib.pbkdf2_hmac("sha256", text.encode(), b"hardy", _ROUNDS, _BYTES).hex()
