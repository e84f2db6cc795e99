"""A run of tokens and how much of it the cache holds."""

import hashlib
from array import array
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Sequence:
    token_ids: list[int]
    salt: str = ""
    computed: int = 0
    """How many tokens have their keys and values in the cache."""
    tables: "list[array[int]]" = field(default_factory=list)
    """One for each cache group, indexed by absolute position. Empty while the sequence is out of the cache."""
    _digests: list[bytes] = field(default_factory=list)

    def copy(self) -> "Sequence":
        """The same tokens, out of the cache."""
        return Sequence(self.token_ids.copy(), self.salt, _digests=self._digests.copy())

    def digest(self, index: int, block_size: int) -> bytes:
        """Names a full block together with all that precedes it. SHA-256, so that nobody can forge a collision."""
        digests = self._digests
        while len(digests) <= index:
            before = digests[-1] if digests else hashlib.sha256(ascii(self.salt).encode()).digest()
            tokens = array("i", self.token_ids[len(digests) * block_size : (len(digests) + 1) * block_size])
            digests.append(hashlib.sha256(b"block" + before + tokens.tobytes()).digest())
        return digests[index]
