"""Guesses the next tokens from the last place where the same text stood."""

from array import array

# A longer match is better evidence, and a wrong guess costs a row.
_GUESSES_BY_MATCH = ((8, 64), (5, 6), (3, 2))
_SEARCHED_TOKENS = 8192


def guess(token_ids: list[int], limit: int) -> list[int]:
    recent = array("i", token_ids[-_SEARCHED_TOKENS:])
    text, width = recent.tobytes(), recent.itemsize
    for matched, guesses in _GUESSES_BY_MATCH:
        found = text.rfind(text[-matched * width :], 0, len(text) - width)
        if found >= 0 and found % width == 0:
            # Where the text runs out it has been repeating, so go round again.
            following = recent[found // width + matched :]
            return [following[i % len(following)] for i in range(min(limit, guesses))]
    return []
