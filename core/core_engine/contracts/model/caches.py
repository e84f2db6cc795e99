"""What a part remembers of earlier tokens."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PagedCache:
    """A key and a value for each token, in blocks. An attention backend keeps them."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    sinks: bool = False
    bidirectional: bool = False


@dataclass(frozen=True, kw_only=True)
class SharedCache:
    """The paged cache of an earlier layer."""

    layer: int


@dataclass(frozen=True, kw_only=True)
class StateCache:
    """A state of fixed size for each sequence: a convolution's last inputs, and a matrix for each head."""

    heads: int
    groups: int
    """Of heads that share their keys and queries."""
    head_channels: int
    group_channels: int
    """The convolution has so many channels for each head, and for each group."""
    history: int
    key_dim: int = 0
    """A head's matrix is [key_dim, head_channels]."""

    def shapes(self, world_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the convolution's state and of the matrices, on one rank."""
        heads, groups = self.heads // world_size, max(1, self.groups // world_size)
        channels = heads * self.head_channels + groups * self.group_channels
        return (self.history, channels), (heads, self.key_dim, self.head_channels)


Cache = PagedCache | SharedCache | StateCache
