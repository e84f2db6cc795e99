"""In a recording, an operation writes the next product's input and skips writes that nothing reads. None may show."""

import random
from functools import partial

import pytest
import torch
from core_engine.plugin import Routing

from tests.cpu.backends import attention, batch, expert, kernels, packed, recorded, state_rows, threads

HEADS = 2
KINDS = (
    *("linear", "gated") * 4,
    *("norm", "add", "heads", "attend", "rotate", "embed", "scale", "gate", "cap", "mix", "convolve", "scan"),
)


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
    experts = backend.prepare_mixture(experts=[expert(*torch.randn(3, width, width) / width)] * 2, activation="silu")
    chosen, slots = torch.randint(2, (rows, 1)).int(), state_rows((1, range(rows)))

    def heads(x):
        return x.unflatten(1, (HEADS, -1))

    def operation(x, other, out):
        weight, scale = random_weight(rng, width), rng.choice([torch.rand(width), other[0]])
        kind = rng.choice(KINDS)
        if kind == "linear":
            bias = rng.choice([None, torch.randn(width)])
            return partial(backend.linear, x=x, weight=backend.prepare_linear(weight=weight, bias=bias), out=out)
        if kind == "gated":
            both = backend.prepare_gated(gate=rng.choice([weight, random_weight(rng, width)]), up=weight)
            return partial(backend.gated_linear, x=x, weight=both, activation="silu", out=out)
        if kind == "convolve":
            taps, state = torch.randn(3, width) / 2, torch.empty(2, 2, width)
            return partial(backend.convolve, x=x, weight=taps, bias=scale, silu=True, state=state, rows=slots, out=out)
        if kind == "scan":
            tensors = {"query": heads(other), "key": heads(other), "value": heads(x), "out": heads(out)}
            by_head = {"beta": x[:, :HEADS], "dt": x[:, -HEADS:], "dt_bias": scale[:HEADS], "rates": torch.rand(HEADS)}
            state = torch.empty(2, HEADS, width // HEADS, width // HEADS)
            return partial(backend.gated_delta_rule, **tensors, **by_head, state=state, rows=slots)
        return {
            "scale": partial(backend.scale_add, x=x, factor=0.5, addend=rng.choice([None, other, out]), out=out),
            "gate": partial(backend.gate, gate=other, up=x, function="sigmoid", out=out),
            "cap": partial(backend.soft_cap, x=x, cap=2.0),
            "mix": partial(backend.mixture, x=x, chosen=chosen, shares=other[:, :1], weights=experts, out=out),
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
    for _ in range(20):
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
            recorded(run)()
        torch.testing.assert_close(memory, expected, rtol=0, atol=0, msg=f"seed {seed} differs")


ROWS, WIDTH = 20, 64


def reading_calls(backend, out):
    """By operation, arguments with which it leaves in `out` something of every array of floats that it reads."""
    matrix, heads, positions = torch.rand(ROWS, WIDTH), torch.rand(ROWS, 1, WIDTH), torch.arange(ROWS).int()
    weight, vector, one = torch.randn(WIDTH, WIDTH) / 8, torch.rand(WIDTH), torch.rand(1)
    attender = attention(num_heads=1, num_kv_heads=1, head_dim=WIDTH, sinks=True)
    attender.plan(batch=batch(16, [([1, 2], range(ROWS))]))
    chosen, rows = torch.zeros(ROWS, 2, dtype=torch.int32), state_rows((1, range(1, 1 + ROWS)))
    experts = backend.prepare_mixture(experts=[expert(weight, weight, weight)], activation="silu")
    attended = {"query": heads, "key": heads, "value": heads}
    by_head = {"dt": matrix[:, :1], "dt_bias": one, "rates": one, "rows": rows, "out": out[:, None]}
    scan = by_head | {"query": heads[..., :4], "key": heads[..., :4], "value": heads}
    routing = Routing(top_k=2, renormalize=False)
    return {
        attender.run: attended | {"sinks": one, "cache": attender.allocate_cache(num_blocks=3), "out": out[:, None]},
        backend.linear: {"x": matrix, "weight": backend.prepare_linear(weight=weight, bias=None), "out": out},
        backend.rotary: {"query": out[:, None], "key": heads.clone(), "positions": positions, "cos_sin": matrix},
        backend.gated_activation: {"gate": matrix, "up": matrix, "activation": "silu", "out": out},
        backend.add_rms_norm: {"x": matrix, "residual": matrix.clone(), "weight": vector, "eps": 1e-5, "out": out},
        backend.scale_add: {"x": matrix, "factor": 2.0, "addend": matrix, "out": out},
        backend.gate: {"gate": matrix[:, :1], "up": matrix, "function": "sigmoid", "out": out},
        backend.route: {"router_logits": matrix, "routing": routing, "bias": vector, "scales": vector}
        | {"chosen": chosen.clone(), "shares": out[:, :2]},
        backend.mixture: {"x": matrix, "chosen": chosen, "shares": matrix[:, :2], "weights": experts, "out": out},
        backend.convolve: {"x": matrix, "weight": matrix[:3], "bias": vector, "silu": True, "rows": rows, "out": out}
        | {"state": torch.zeros(2, 2, WIDTH)},
        backend.gated_delta_rule: scan | {"beta": matrix[:, :1], "state": torch.zeros(2, 1, 4, WIDTH)},
        backend.selective_scan: scan | {"skip": one, "dt_limits": (0, 9), "state": torch.zeros(2, 1, 4, WIDTH)},
    }


READS = {
    "run": "query key value sinks",
    "linear": "x",
    "rotary": "cos_sin",
    "gated_activation": "gate up",
    "add_rms_norm": "x residual weight",
    "scale_add": "x addend",
    "gate": "gate up",
    "route": "router_logits bias scales",
    "mixture": "x shares",
    "convolve": "x weight bias state",
    "gated_delta_rule": "query key value beta dt dt_bias rates state",
    "selective_scan": "query key value dt dt_bias rates skip state",
}


@pytest.mark.parametrize(("operation", "argument"), [(one, name) for one in READS for name in READS[one].split()])
def test_a_write_is_kept_for_any_later_reader(operation, argument):
    backend, (x, middle, product, out) = kernels(), torch.rand(4, ROWS, WIDTH)
    layer = backend.prepare_linear(weight=torch.rand(WIDTH, WIDTH) / 16, bias=None)
    [(reader, arguments)] = [pair for pair in reading_calls(backend, out).items() if pair[0].__name__ == operation]
    like = arguments[argument]
    arguments[argument] = middle.flatten()[: like.numel()].view(like.shape)

    def run():
        backend.linear(x=x, weight=layer, out=middle)
        backend.linear(x=middle, weight=layer, out=product)
        reader(**arguments)
        backend.linear(x=x, weight=layer, out=middle)

    def result(step):
        for name in {"state", "residual"} & set(arguments):
            arguments[name].zero_()
        middle.fill_(torch.nan)
        out.fill_(1)
        step()
        return out.clone()

    assert result(recorded(run)).equal(result(run))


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
    recorded(partial(run, *results[1]))()
    assert results[1].equal(results[0])


def test_a_write_that_only_the_next_product_reads_is_skipped():
    backend, x, (middle, out) = kernels(), torch.randn(20, 64), torch.zeros(2, 20, 64)
    table, layer = backend.prepare_tied(weight=torch.eye(64))
    unknown = torch.full((20,), 64).int()

    def run():
        backend.linear(x=x, weight=layer, out=middle)
        backend.linear(x=middle, weight=layer, out=out)
        backend.embed(token_ids=unknown, table=table, out=middle)  # fails before it overwrites

    with pytest.raises(ValueError, match="outside the embedding table"):
        recorded(run)()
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
        backend.linear(x=inner, weight=down, out=heads.view(rows, width))
        attender.run(query=heads, key=heads, value=heads, cache=cache, out=out)

    run()
    expected = out.clone()
    with threads(count):
        replay = recorded(run)
        out.zero_()
        replay()
    assert torch.equal(out, expected)
