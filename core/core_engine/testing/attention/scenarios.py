"""What an attention backend is put through, smallest first."""

from collections.abc import Mapping, Sequence
from typing import Any

from core_engine.trials.attention.scenario import Scenario


def scenarios(block: int) -> list[Scenario]:
    """For a backend whose usual block holds `block` tokens."""
    short = [{"a": 5}, {"a": 1, "b": 3}, {"a": 1, "b": 1}]
    mixed = [{"a": 19, "b": 1}, {"b": 1, "c": 5, "a": 15}, {"a": 1, "b": 1, "c": 1}]
    decodes = [{"a": 1, "b": 1, "c": 1}, {"c": 1, "a": 1}, {"d": 3, "a": 1}, {"a": 1}, dict.fromkeys("dcba", 1)]
    replays = [{"a": 2 * block - 2, "b": 3, "c": block}, *decodes, {"b": block}, {"b": 1, "c": 1, "d": 1}]
    past_window = [{"a": 2 * block + 3, "b": 2}, {"a": 1, "b": 1}, {"a": block + 2, "b": 1}, {"a": 1, "b": 1}]
    shapes = [(4, 2, 64), (9, 3, 64), (7, 1, 64), (2, 1, 8), (2, 2, 20), (2, 1, 80), (4, 1, 128), (2, 1, 256)]
    shapes.append((3, 1, 576))  # latent attention
    byte_caches: list[tuple[str, Sequence[Mapping[str, int]], dict[str, Any]]] = [
        ("", mixed, {}),
        (" under a window", past_window, {"windows": (5,)}),
        (" with copied blocks", [{"a": block + 3}, {"b": 1, "a": 1}], {"forks": {"b": ("a", block + 3)}}),
    ]
    both_ways = {"bidirectional": True}
    with_spans = [{"a": 2 * block + 6, "b": 2}, {"b": 9, "a": 1}, {"a": 1, "b": 1}]
    spans = {"a": [range(2, block + 3), range(block + 3, 2 * block + 4)], "b": [range(2, 11)]}
    return [
        Scenario("one prompt", [{"a": 4}]),
        Scenario("a prompt in chunks", [{"a": 3}, {"a": 4}, {"a": block}]),
        Scenario("decoding from one token", [{"a": 1}] * 4),
        Scenario("a scale other than 1/sqrt(head_dim)", short, {"scale": 0.2}),
        Scenario("a soft cap", short, {"soft_cap": 1.5}),
        Scenario("a window shorter than the prompt", [{"a": 8}, {"a": 1}], windows=(3,)),
        Scenario("a window of one", short, windows=(1,)),
        Scenario("decoding across a block's end", [{"a": block + 1, "b": block}, {"a": 1, "b": 1}, {"b": block}]),
        Scenario("a ragged batch of prompts", [{"a": 3, "b": 2 * block + 1, "c": 1, "d": block}]),
        Scenario("prompts and decoding in one batch", mixed),
        Scenario("two layers after one plan", short, layers=2),
        Scenario("shared blocks", [{"a": block + 2}, {"b": 2, "a": 1}, {"a": 1, "b": 1}], forks={"b": ("a", block)}),
        Scenario(
            "blocks that one sequence writes and another reads in the same step",
            [{"b": 2, "a": 2 * block + 1, "c": 1}],
            forks={"b": ("a", 2 * block), "c": ("a", block)},
        ),
        Scenario(
            "copied blocks",
            [{"a": block + 3, "d": 2}, {"b": 1, "a": 1, "c": 2, "e": 1}],
            forks={"b": ("a", block + 3), "c": ("a", block + 3), "e": ("d", 2)},
        ),
        Scenario("a window that releases blocks", past_window, windows=(5,)),
        Scenario("a window of exactly one block", past_window, windows=(block,)),
        Scenario("a window longer than the sequence", short, windows=(4096,)),
        Scenario("a window with a soft cap", mixed, {"soft_cap": 1.5, "num_heads": 4}, windows=(7,)),
        Scenario("one cache under two windows", past_window, windows=(None, 5)),
        *(
            Scenario(
                f"{heads} heads of {dim} on {kv_heads} KV heads",
                mixed,
                {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": dim, "scale": dim**-0.5},
            )
            for heads, kv_heads, dim in shapes
        ),
        *(Scenario(f"blocks of {size}", mixed, {"block_size": size}) for size in (1, 4, 5, 32) if size != block),
        Scenario("a window over blocks of 4", mixed, {"block_size": 4}, windows=(8,)),
        Scenario("scores that overflow exp", mixed, {"scale": 8.0}, slack=10.0),
        Scenario("padded steps, replayed after new plans", replays, layers=2, captured_sizes=(2, 4)),
        Scenario("padded steps, replayed under two windows", replays, windows=(None, 5), captured_sizes=(4,)),
        Scenario("sinks", short, {"sinks": True}),
        Scenario("sinks of heads that share KV heads", mixed, {"sinks": True, "num_heads": 6}, layers=2),
        Scenario("sinks with a window and a soft cap", past_window, {"sinks": True, "soft_cap": 1.5}, windows=(5,)),
        Scenario("sinks in replayed steps", replays, {"sinks": True}, layers=2, captured_sizes=(4,)),
        *(
            Scenario(f"a cache of {kind}{detail}", steps, {"byte_cache": kind}, **more)
            for kind in ("int8", "fp8_e4m3")
            for detail, steps, more in byte_caches
        ),
        Scenario("inputs that are one span", [{"a": 5, "b": 3}], both_ways, spans={"a": [range(5)], "b": [range(3)]}),
        Scenario("spans among causal tokens", with_spans, both_ways | {"num_heads": 6}, spans=spans),
        Scenario("spans longer than the window", with_spans, both_ways, spans=spans, windows=(None, 5)),
        Scenario("spans before replayed steps", with_spans, both_ways, spans=spans, captured_sizes=(4, 16)),
        Scenario(
            "a long span", [{"a": 30}, {"a": 290}], both_ways | {"num_kv_heads": 1}, spans={"a": [range(35, 310)]}
        ),
        Scenario("many sequences", [{f"s{i}": 1 + i % 3 for i in range(35)}, {f"s{i}": 1 for i in range(35)}]),
        Scenario("a long window", [{"a": 200}, {"a": 70}, {"a": 1}], windows=(100,)),
        Scenario("a long sequence", [{"a": 400}, {"a": 200, "b": 2}, {"a": 1, "b": 1}], {"num_kv_heads": 1}),
        Scenario("sinks in a long sequence", [{"a": 600}, {"a": 1}], {"sinks": True, "num_kv_heads": 1}),
    ]
