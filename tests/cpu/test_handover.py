"""On a tape, operations hand their outputs to the next product and skip writes that nothing reads. It must not show."""

import random
from functools import partial

import pytest
import torch
from core_engine.plugin import ExpertWeights, Routing
from core_engine_builtin.cpu.recording import record

from tests.cpu.backends import attention, batch, kernels, packed, threads

HEADS = 2


def random_weight(rng, width):
    if rng.random() < 0.6:
        return (torch.randn(width, width) / width**0.5).to(rng.choice([torch.bfloat16, torch.float16]))
    return packed(width, width, group=rng.choice([32, 64]), scattered=rng.random() < 0.2)


def random_step(rng, rows, width):
    """Operations on a few arrays, which overlap in part, and the memory that they all lie in."""
    backend = kernels(rng.choice(["bfloat16", "bfloat16", "float32"]))
    attender = attention(num_heads=HEADS, num_kv_heads=HEADS, head_dim=width // HEADS, dtype="bfloat16")
    cache = attender.allocate_cache(num_blocks=rows // 16 + 2)
    attender.plan(batch=batch(16, [(range(1, rows // 16 + 2), range(rows))]))
    memory = torch.randn(4, rows + 1, width)
    positions, cos_sin = torch.arange(rows).int(), torch.randn(rows, width // HEADS) / 2
    table = backend.prepare_embedding(weight=torch.randn(rows, width))

    def heads(x):
        return x.unflatten(1, (HEADS, -1))

    def operation(x, other, out):
        weight, scale = random_weight(rng, width), rng.choice([torch.rand(width), other[0]])
        kind = rng.choice(["linear", "linear", "gated", "gated", "norm", "add", "heads", "attend", "rotate", "embed"])
        if kind == "linear":
            bias = rng.choice([None, torch.randn(width)])
            return partial(backend.linear, x=x, weight=backend.prepare_linear(weight=weight, bias=bias), out=out)
        if kind == "gated":
            both = backend.prepare_gated(gate=rng.choice([weight, random_weight(rng, width)]), up=weight)
            return partial(backend.gated_linear, x=x, weight=both, activation="silu", out=out)
        return {
            "norm": partial(backend.rms_norm, x=x, weight=scale, eps=1e-5, out=out),
            "add": partial(backend.add_rms_norm, x=x, residual=other, weight=torch.rand(width), eps=1e-5, out=out),
            "heads": partial(backend.rms_norm, x=heads(x), weight=scale[: width // HEADS], eps=1e-5, out=heads(out)),
            "attend": partial(
                attender.run, query=heads(x), key=heads(other), value=heads(x), cache=cache, out=heads(out)
            ),
            "rotate": partial(backend.rotary, query=heads(out), key=heads(x), positions=positions, cos_sin=cos_sin),
            "embed": partial(backend.embed, token_ids=positions, table=table, out=out),
        }[kind]

    def array(index):
        return memory[index, 1:] if rng.random() < 0.1 else memory[index, :-1]

    operations, last, last_index = [], array(0), 0
    for _ in range(14):
        other, index = rng.sample([index for index in range(4) if index != last_index], 2)
        out = array(index)
        operations.append(operation(last if rng.random() < 0.9 else array(last_index), array(other), out))
        last, last_index = out, index
    return operations, memory


@pytest.mark.parametrize(("rows", "width"), [(1, 64), (13, 64), (50, 76), (50, 128), (300, 64)])
def test_a_replay_leaves_all_memory_as_eager_calls_do(isa, rows, width):
    for seed in range(10):
        operations, memory = random_step(random.Random(seed), rows, width)
        before = memory.clone()

        def run(operations=operations):
            for operation in operations:
                operation()

        run()
        expected = memory.clone()
        memory.copy_(before)
        with threads(1 + seed % 2):
            record(run)()
        torch.testing.assert_close(memory, expected, rtol=0, atol=0, msg=f"seed {seed} differs")


def readers(backend, array, out):
    """Operations that read `array`, each in another of its arguments, and write `out`."""
    rows, width = array.shape
    other, weight, positions = torch.randn(rows, width), torch.randn(width, width) / 8, torch.arange(rows).int()
    attender = attention(num_heads=1, num_kv_heads=1, head_dim=width)
    attender.plan(batch=batch(16, [([1, 2], range(rows))]))
    experts = backend.prepare_experts(experts=[ExpertWeights(gate=weight, up=weight, down=weight)] * 2)
    attend = partial(attender.run, cache=attender.allocate_cache(num_blocks=3), out=out[:, None])
    mix = partial(
        backend.experts, weights=experts, routing=Routing(top_k=1, renormalize=False), activation="silu", out=out
    )
    gate = partial(backend.gated_activation, activation="silu", out=out)
    norm = partial(backend.add_rms_norm, eps=1e-5, out=out)
    rotate = partial(backend.rotary, key=other[:, None], positions=positions)
    for operation, arguments in [
        (attend, dict.fromkeys(("query", "key", "value"), other[:, None])),
        (mix, {"x": other, "router_logits": other[:, :2]}),
        (gate, {"gate": other, "up": other}),
        (norm, {"x": other, "residual": torch.zeros(rows, width), "weight": other[0]}),
    ]:
        for name, like in arguments.items():
            view = {1: array[0], 2: array[:, : like.shape[-1]], 3: array[:, None]}[like.ndim]
            yield partial(operation, **arguments | {name: view})
    yield partial(rotate, query=out[:, None], cos_sin=array)
    yield partial(backend.linear, x=array, weight=backend.prepare_linear(weight=weight, bias=None), out=out)


def test_a_write_is_kept_for_any_later_reader():
    backend, (x, middle, product, out) = kernels(), torch.randn(4, 20, 64)
    layer = backend.prepare_linear(weight=torch.randn(64, 64) / 8, bias=None)

    def run(reader):
        backend.linear(x=x, weight=layer, out=middle)
        backend.linear(x=middle, weight=layer, out=product)
        reader()
        backend.linear(x=x, weight=layer, out=middle)

    for reader in readers(backend, middle, out):
        middle.fill_(torch.nan)
        out.fill_(1)
        record(partial(run, reader))()
        assert out.isfinite().all(), reader


VIEWS = {
    "fewer rows": lambda memory: memory[:15, :64],
    "more rows": lambda memory: memory[:25, :64],
    "narrower": lambda memory: memory[:20, :32],
    "wider": lambda memory: memory[:20, :96],
    "every other row": lambda memory: memory[::2, :64],
    "no rows": lambda memory: torch.empty(0, 128)[:, :64],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("view_is", ["read", "overwritten"])
def test_another_view_from_the_same_start_is_not_taken_for_the_output(view, view_is):
    backend, x, start = kernels(), torch.randn(20, 64), torch.randn(2, 40, 128)
    rows, width = view(start[0]).shape
    first, second = (backend.prepare_linear(weight=torch.randn(n, n), bias=None) for n in (64, width))
    fresh = torch.randn(rows, width)

    def run(memory, out):
        backend.linear(x=x, weight=first, out=memory[:20, :64])
        if view_is == "read":
            backend.linear(x=view(memory), weight=second, out=out[:rows, :width])
        else:
            backend.linear(x=memory[:20, :64], weight=first, out=out[:20, :64])
            backend.linear(x=fresh, weight=second, out=view(memory))

    results = [start.clone(), start.clone()]
    run(*results[0])
    record(partial(run, *results[1]))()
    assert results[1].equal(results[0])


def test_a_write_that_only_the_next_product_reads_is_skipped():
    backend, x, (middle, out) = kernels(), torch.randn(20, 64), torch.zeros(2, 20, 64)
    table, layer = backend.prepare_tied(weight=torch.eye(64))

    def run():
        backend.linear(x=x, weight=layer, out=middle)
        backend.linear(x=middle, weight=layer, out=out)
        backend.embed(token_ids=torch.full((20,), 64).int(), table=table, out=middle)  # fails before it overwrites

    with pytest.raises(ValueError, match="outside the embedding table"):
        record(run)()
    assert out.equal(x)
    assert not middle.any()


@pytest.mark.parametrize("count", [1, 2, 3, 7])
@pytest.mark.parametrize(("length", "window"), [(1, None), (40, None), (700, None), (700, 100)])
def test_products_that_fetch_the_next_attentions_history_keep_their_bits(isa, length, window, count):
    """The lists are short or long beside the weights, and under the sanitizer no task may read past their ends."""
    rows, width, blocks = 13, 96, length // 16 + 1
    backend = kernels("bfloat16")
    attender = attention(num_heads=2, num_kv_heads=2, head_dim=width // 2, dtype="bfloat16", sliding_window=window)
    cache = attender.allocate_cache(num_blocks=blocks + rows + 1)
    shared = list(range(1, blocks))
    history = torch.randn(16 * len(shared), 2, width // 2)
    attender.plan(batch=batch(16, [(shared or [1], range(len(history)))]))
    attender.run(query=history, key=history, value=history, cache=cache, out=torch.empty_like(history))
    position = len(history)
    attender.plan(batch=batch(16, [([*shared, blocks + row], range(position, position + 1)) for row in range(rows)]))
    up, down = (
        backend.prepare_linear(weight=(torch.randn(shape) / 20).bfloat16(), bias=None)
        for shape in [(700, width), (width, 700)]
    )
    x, inner, heads = torch.randn(rows, width), torch.empty(rows, 700), torch.empty(rows, 2, width // 2)
    out = torch.empty_like(heads)

    def run():
        backend.linear(x=x, weight=up, out=inner)
        backend.linear(x=inner, weight=down, out=heads.flatten(1))
        attender.run(query=heads, key=heads, value=heads, cache=cache, out=out)

    run()
    expected = out.clone()
    with threads(count):
        replay = record(run)
        out.zero_()
        replay()
    assert torch.equal(out, expected)
