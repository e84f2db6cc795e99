"""A run of tokens and how much of it the cache holds."""

import hashlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from core_engine.engine.adapters import Adapter
from core_engine.engine.images.placed import PlacedImage


@dataclass(eq=False, slots=True)
class Sequence:
    token_ids: list[int]
    salt: str = ""
    adapter: Adapter | None = None
    spans: tuple[range, ...] = ()
    """Runs of tokens that attend both ways. Each is computed whole, in one step."""
    is_cached: bool = False
    """Whether it holds blocks. What follows is valid only then."""
    computed: int = 0
    is_long: bool = False
    """Whether it is computed with the rope of sequences past the switch."""
    tables: "list[array[int]]" = field(default_factory=list)
    """One for each group of paged caches, indexed by absolute position."""
    state: int = 0
    snapshots: dict[int, int] = field(default_factory=dict)
    """By length, the slots that steps in flight write its state to."""
    is_guessing: bool = False
    worth_keeping: set[int] = field(default_factory=set)
    """The lengths at which a snapshot outlasts the next one."""
    latest_snapshot: bytes = b""
    images: tuple[PlacedImage, ...] = ()
    _digests: list[bytes] = field(default_factory=list)
    _packed: "array[int]" = field(default_factory=lambda: array("i"))

    def copy(self) -> "Sequence":
        """The same tokens, out of the cache."""
        return Sequence(
            self.token_ids.copy(),
            self.salt,
            self.adapter,
            spans=self.spans,
            images=self.images,
            is_long=self.is_long,
            _digests=self._digests.copy(),
            _packed=self._packed[:],
        )

    def followed_by(self, more: Iterable[int]) -> "array[int]":
        """A new array of its tokens and more. Tokens are only ever added, so each is converted once."""
        self._packed.extend(self.token_ids[len(self._packed) :])
        return self._packed + array("i", more)

    def start_over(self, salt: str) -> None:
        """The cache that it was in is gone, so nothing is given back."""
        self.salt, self._digests, self.is_cached, self.computed, self.tables = salt, [], False, 0, []
        self.state, self.snapshots, self.is_guessing, self.latest_snapshot = 0, {}, False, b""

    def last_cut(self, limit: int) -> int:
        """The greatest length, up to `limit`, that does not end inside a span."""
        for span in self.spans:
            if span.start < limit < span.stop:
                return span.start
        return limit

    def set_long(self, is_long: bool) -> None:
        if is_long != self.is_long:
            self.is_long, self._digests = is_long, []

    def digest(self, index: int, block_size: int) -> bytes:
        """Names a full block together with all that precedes it. SHA-256, so that nobody can forge a collision."""
        digests = self._digests
        while len(digests) <= index:
            before = digests[-1] if digests else self._root_digest()
            tokens = array("i", self.token_ids[len(digests) * block_size : (len(digests) + 1) * block_size])
            for span in self.spans:
                if span.start // block_size == len(digests):  # its first token already depends on its last
                    whole = array("i", [span.start, *self.token_ids[span.start : span.stop]])
                    before = hashlib.sha256(b"span" + before + whole.tobytes()).digest()
            for image in self.images:  # all images have the same tokens
                if image.places[0] // block_size == len(digests):
                    before = hashlib.sha256(b"image" + before + image.key).digest()
            digests.append(hashlib.sha256(b"block" + before + tokens.tobytes()).digest())
        return digests[index]

    def _root_digest(self) -> bytes:
        return hashlib.sha256(ascii((self.salt, self.is_long, self.adapter and self.adapter.digest)).encode()).digest()
