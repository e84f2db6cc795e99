"""The parts that join a token with those before it."""

from dataclasses import dataclass
from math import inf

from core_engine.contracts.model.caches import PagedCache, SharedCache, StateCache
from core_engine.contracts.model.tensors import Convolution, Linear, Norm


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Rotary position embeddings. They turn two elements of a head for each frequency, from its first element on."""

    frequencies: tuple[float, ...]
    scale: float = 1.0
    """Multiplies the cosines and sines."""
    interleaved: bool = False
    """Neighbours are turned together, and not the two halves."""
    switch: int | None = None
    """A sequence that is longer than this has `long_frequencies`, from its first token on."""
    long_frequencies: tuple[float, ...] = ()
    query_growth: tuple[float, int] | None = None
    """(beta, period): what is turned of a query is also multiplied by 1 + beta * log(1 + position // period)."""
    axes: tuple[int, ...] = ()
    """Multimodal rope: for each frequency, which of an image row's positions turns it. Text has one for all."""


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    rope: Rope | None
    window: int | None = None
    soft_cap: float | None = None
    query_norm: Norm | None = None
    """The three norms come before rope."""
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    norms_span_heads: bool = False
    """They take all of a token's heads together, and not each alone."""
    gate: Linear | None = None
    """Its sigmoid multiplies what the heads give."""
    head_gate: Linear | None = None
    """The same, with one output for each head."""
    sinks: str | None = None
    """A tensor with a score for each head, which joins the softmax and has no value."""
    keys_from: int | None = None
    """An earlier layer, whose keys and values are used. `key` and `value` are then not read."""
    bidirectional: bool = False
    """Within a span, such as an image or an encoder's input, a token also sees all that follow it."""

    @property
    def paged(self) -> PagedCache:
        return PagedCache(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            scale=self.scale,
            window=self.window,
            soft_cap=self.soft_cap,
            sinks=self.sinks is not None,
            bidirectional=self.bidirectional,
        )

    @property
    def cache(self) -> PagedCache | SharedCache:
        return self.paged if self.keys_from is None else SharedCache(layer=self.keys_from)


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """Multi-head latent attention. Only a token's latent and its rotary key are cached."""

    heads: int
    rank: int
    """The latent's width."""
    nope_dim: int
    """A head's query and key are this many elements, and then those that `rope` turns."""
    value_dim: int
    scale: float
    rope: Rope
    query: Linear
    compress: Linear
    """To the latent and the rotary key."""
    norm: Norm
    expand: Linear
    """From the latent to each head's key and value."""
    output: Linear
    query_latent: tuple[int, Linear, Norm] | None = None
    """The width, projection and norm of what `query` takes in, if that is compressed too."""

    @property
    def cache(self) -> PagedCache:
        width = self.rank + 2 * len(self.rope.frequencies)
        return PagedCache(heads=self.heads, kv_heads=1, head_dim=width, scale=self.scale)


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    query: Linear
    key: Linear
    value: Linear
    convolution: Convolution
    """Over the query, the key and the value, followed by SiLU."""
    beta: Linear
    dt: Linear
    dt_bias: str
    a_log: str
    norm: Norm
    """Of each head's result, which SiLU of `gate` then multiplies."""
    gate: Linear
    output: Linear

    @property
    def cache(self) -> StateCache:
        return StateCache(
            heads=self.value_heads,
            groups=self.key_heads,
            head_channels=self.value_dim,
            group_channels=2 * self.key_dim,
            history=self.convolution.size - 1,
            key_dim=self.key_dim,
        )


@dataclass(frozen=True, kw_only=True)
class Mamba2:
    heads: int
    head_dim: int
    groups: int
    state_dim: int
    input: Linear
    """To the gate, x, B, C and dt, in that order."""
    convolution: Convolution
    """Over x, B and C, followed by SiLU."""
    dt_bias: str
    a_log: str
    skip: str
    """The tensor D."""
    norm: Norm
    """Of each group's result, once SiLU of the gate has multiplied it."""
    output: Linear
    dt_limits: tuple[float, float] = (0.0, inf)

    @property
    def cache(self) -> StateCache:
        return StateCache(
            heads=self.heads,
            groups=self.groups,
            head_channels=self.head_dim,
            group_channels=2 * self.state_dim,
            history=self.convolution.size - 1,
            key_dim=self.state_dim,
        )


@dataclass(frozen=True, kw_only=True)
class ShortConvolution:
    """output(C * convolution(B * x))."""

    channels: int
    input: Linear
    """To B, C and x, in that order."""
    convolution: Convolution
    output: Linear

    @property
    def cache(self) -> StateCache:
        history = self.convolution.size - 1
        return StateCache(heads=self.channels, groups=1, head_channels=1, group_channels=0, history=history)


Mixer = Attention | LatentAttention | GatedDeltaNet | Mamba2 | ShortConvolution
