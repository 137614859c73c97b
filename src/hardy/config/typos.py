"""Telling a misspelt name from another name. `min_epochs` is close to `max_epochs`, but no typo of it."""

import difflib
import re


def is_typo(given: str, known: str) -> bool:
    """Whether each word is the known name's, but for a slip. The last word of three or more may be missing."""
    ours, theirs = _words(given), _words(known)
    if len(ours) != len(theirs) and _is_one_edit("".join(ours), "".join(theirs)):
        return True
    has_the_words = len(ours) == len(theirs) or 2 <= len(ours) == len(theirs) - 1
    return has_the_words and all(map(_is_slip, ours, theirs))


def _words(name: str) -> list[str]:
    return re.split(r"[._-]", name.lower())


def _is_slip(given: str, known: str) -> bool:
    if sorted(given) == sorted(known) or (len(given) >= 3 and known.startswith(given)):
        return True
    if len(known) >= 8:
        return difflib.SequenceMatcher(None, given, known).ratio() >= 0.8
    return max(len(given), len(known)) >= 3 and _is_one_edit(given, known)  # Not `top_k` for `top_p`.


def _is_one_edit(one: str, other: str) -> bool:
    while one and one[:1] == other[:1]:
        one, other = one[1:], other[1:]
    return one[1:] in (other, other[1:]) or one == other[1:]
