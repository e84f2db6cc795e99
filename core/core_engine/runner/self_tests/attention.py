"""What an attention backend is put through for one group of a model's layers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from core_engine.contracts.attention import AttentionBackend, AttentionSpec
from core_engine.contracts.worker import Capture
from core_engine.trials.attention.scenario import Scenario

_LONGEST = 1100
"""Past the splits of a context that backends make at 256, 512 and 1,024 tokens."""
_LONGEST_WINDOW = 600
_MOST_SEQUENCES = 35
_MOST_ELEMENTS = 512
"""Of one token's query in a long sequence."""
_KEPT = ("num_heads", "num_kv_heads", "head_dim", "scale", "sinks", "bidirectional")
_STRONG_CAP = 1.5
_BYTE_TOLERANCES = {None: 0.0, "int8": 0.04, "fp8_e4m3": 0.15}
"""A value halfway between two codes may go to either."""


def attention_scenarios(
    spec: AttentionSpec, backend: type[AttentionBackend], capture: Capture | None
) -> Iterator[Scenario]:
    """The model's heads on short sequences, and fewer heads of the same size on a long one."""
    block, window, length = spec.block_size, spec.sliding_window, min(spec.max_sequence_length, _LONGEST)
    if window is not None and window < spec.max_sequence_length:  # the sequence has to pass it
        window = min(window, _LONGEST_WINDOW)

    def scenario(name: str, its: AttentionSpec, steps: list[dict[str, int]], span: range, **more: Any) -> Scenario:
        """`span` is of sequence "a", where the model has spans."""
        shape = {field: getattr(its, field) for field in _KEPT}
        # Random scores would never come near a model's own cap.
        shape |= {"block_size": block, "byte_cache": its.byte_cache, "soft_cap": its.soft_cap and _STRONG_CAP}
        sizes = [size for size in capture.sizes if size >= 3][:1] if capture else []
        return Scenario(
            f"{name}, with {its.num_heads} heads of {its.head_dim} on {its.num_kv_heads} KV heads",
            steps,
            shape,
            spans={"a": [span]} if its.bidirectional else {},
            windows=(window,),
            captured_sizes=tuple(sizes),
            least_tolerance=_BYTE_TOLERANCES[its.byte_cache],
            query_size=1 / (its.scale * its.head_dim**0.5),
            **more,
        )

    shared = block + 3
    ragged = [{"a": shared, "b": 1}, {"b": 1, "c": 5, "a": block, "d": 2}, {"a": 1, "d": 1}, dict.fromkeys("dca", 1)]
    yield scenario("a ragged batch", spec, ragged, range(1, shared), forks={"d": ("a", shared)})

    fewer = _with_fewer_heads(spec)
    fewer = spec if backend.unsupported(spec=fewer) else fewer
    if length > 2 * block + 8:
        first = (length - 2) * 5 // 9
        steps = [{"a": first}, {"b": 2, "a": length - 2 - first}, {"a": 1}, {"b": 1, "a": 1}]
        yield scenario(f"a sequence of {length} tokens", fewer, steps, range(first + 1, length - 3))
    if (count := min(spec.max_sequences, _MOST_SEQUENCES)) > 4:
        steps = [{f"s{i}": 1 + i % 3 for i in range(count)}, {f"s{i}": 1 for i in range(count)}]
        yield scenario(f"{count} sequences", fewer, steps, range(0))


def _with_fewer_heads(spec: AttentionSpec) -> AttentionSpec:
    most, group = max(2, _MOST_ELEMENTS // max(128, spec.head_dim)), spec.num_heads // spec.num_kv_heads
    group = min(group, most)
    kv_heads = min(spec.num_kv_heads, most // group, 2)
    return replace(spec, num_heads=kv_heads * group, num_kv_heads=kv_heads)
