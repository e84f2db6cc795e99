"""Whether a name that we do not know is a slip for one that we do."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_CHANCE_LENGTH = 6
_LONGEST_SLIP = 2


def nearest(name: str, known: Iterable[str], likeness: float = 0.85) -> str | None:
    """The known name to suggest, if one is really near. Case, hyphens and underscores do not count."""
    by_letters = {_letters(other): other for other in reversed(list(known))}
    letters = _letters(name)
    swapped = [other for other in by_letters if sorted(other) == sorted(letters) and other[:1] == letters[:1]]
    found = get_close_matches(letters, by_letters, n=1, cutoff=likeness) or swapped
    return by_letters[found[0]] if found else None


def misspelt(name: str, known: Iterable[str]) -> str | None:
    """As `nearest`, where an unknown name may be meant: short words, such as `speed` and `seed`, are near by chance."""
    found = nearest(name, known, likeness=0.88)
    ours, theirs = _letters(found or ""), _letters(name)
    if len(ours) <= _CHANCE_LENGTH and sorted(ours) != sorted(theirs):
        return None
    # A word more or less makes another name, as `completion_tokens` is beside `max_completion_tokens`.
    return found if abs(len(ours) - len(theirs)) <= _LONGEST_SLIP else None


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name[:100].lower())
