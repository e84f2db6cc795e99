"""Up to 64 threads, on however few cores there are. The nodes are made up, so no test sees where a page lies."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from core_engine import LLM
from core_engine_builtin.cpu import _native, packing, recording
from core_engine_builtin.cpu.threads import Crew, native_plan, plan_crews
from core_engine_builtin.cpu.topology import Core, allowed_cpus

from tests.cpu.backends import attention, expert, kernels, output, packed, recorded, threads
from tests.cpu.test_attention import LENGTH, each_setting, poisoned_cache, step, tokens
from tests.cpu.test_states import convolution, scan
from tests.engine.test_same_bits import CPU, bits, mixed_requests
from tests.tiny import tiny_checkpoint

CPUS = tuple(sorted(allowed_cpus()))
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs two processors")


def on_nodes(count, nodes):
    """Every core of these nodes is all the real processors."""
    return plan_crews(count, [Core(node=core // 8, cache=core // 4, cpus=CPUS) for core in range(8 * nodes)])


TEAMS = {"64": plan_crews(64), "64 on two nodes": on_nodes(64, 2), "23 on three nodes": on_nodes(23, 3)}
each_team = pytest.mark.parametrize("crews", TEAMS.values(), ids=TEAMS)


@contextmanager
def team(crews):
    plan = native_plan(crews)
    with pytest.MonkeyPatch.context() as patch:
        for module in packing, recording:
            patch.setattr(module, "current_plan", lambda: plan)
        yield
    _native.release_threads()


def count_tasks(run, crews=TEAMS["64"]):
    """Of each loop that `run` posts."""
    counts, plan = [], native_plan(crews)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recording, "_run", lambda call: counts.extend(call.count_tasks(plan)))
        run()
    _native.release_threads()
    return counts


@pytest.mark.parametrize(
    ("kv_heads", "head_dim", "length", "expected"),
    [
        (1, 256, 500, [16, 16]),
        (1, 256, 2000, [64, 64]),
        (1, 128, 4000, [64, 64]),
        (2, 256, 1000, [64, 64]),
        (4, 128, 1000, [64, 64]),
        (8, 128, 500, [64, 64]),
        (8, 64, 1000, [64, 64]),
        (8, 128, 4000, [128]),
    ],
)
def test_one_sequence_decoding_gives_64_threads_work(kv_heads, head_dim, length, expected):
    backend = attention(num_heads=4 * kv_heads, num_kv_heads=kv_heads, head_dim=head_dim, dtype="bfloat16")
    cache, pieces = backend.allocate_cache(num_blocks=256), [(range(250), range(length - 1, length))]
    counts = count_tasks(lambda: step(backend, cache, pieces, tokens(backend.spec, 1)))
    assert counts[-len(expected) - 1 : -1] == expected  # the last loop merges the spans


def test_a_long_sequence_among_many_short_ones_is_still_shared():
    backend = attention(num_heads=1, num_kv_heads=1)
    pieces = [*(([block], range(1)) for block in range(250, 270)), (range(250), range(3999, 4000))]
    cache = backend.allocate_cache(num_blocks=270)
    assert 20 + 16 in count_tasks(lambda: step(backend, cache, pieces, tokens(backend.spec, 21)), plan_crews(2))


@pytest.mark.parametrize(
    ("rows", "outputs", "expected"), [(1, 2048, 64), (1, 1024, 32), (96, 1024, 64), (512, 256, 64)]
)
def test_a_product_has_a_task_for_each_panel_and_a_prompt_cuts_its_rows_too(rows, outputs, expected):
    backend, x, out = kernels(), torch.randn(rows, 32), output(rows, outputs)
    weight = backend.prepare_linear(weight=torch.randn(outputs, 32), bias=None)
    assert count_tasks(lambda: backend.linear(x=x, weight=weight, out=out))[-1] == expected


def mixture(backend, rows, width=256, inner=256):
    """A call that runs eight experts of ten, and its output."""
    shapes = (inner, width), (inner, width), (width, inner)
    experts = [expert(*(torch.randn(shape).bfloat16() for shape in shapes)) for _ in range(10)]
    weights = backend.prepare_mixture(experts=experts, activation="silu")
    shares, chosen = torch.rand(rows, 10).topk(8)
    x, chosen, out = torch.randn(rows, width), chosen.int(), output(rows, width)
    return lambda: backend.mixture(x=x, chosen=chosen, shares=shares, weights=weights, out=out), out


def test_the_experts_of_one_token_and_the_state_layers_of_one_prompt_give_64_threads_work():
    backend = kernels()
    assert count_tasks(mixture(backend, 1)[0]).count(64) == 2
    for layer in convolution(4096, 4), scan("gated_delta_rule", 16, 16, 8, 128), scan("selective_scan", 32, 1, 8, 64):
        assert count_tasks(lambda layer=layer: layer.whole(backend, layer.tokens())) == [64]


@each_setting
def test_attention_has_the_same_bits_in_slices_of_spans(isa, settings):
    backend = attention(**settings)
    rows, (cache, table) = tokens(backend.spec), poisoned_cache(backend)
    found = []
    for start, stop in (0, 255), (255, 256), (256, 258), (258, 529), (529, 530), (530, LENGTH):
        with team(TEAMS["64"] if stop - start < 20 else plan_crews(1)):
            found.append(step(backend, cache, [(table, range(start, stop))], rows[start:stop]))
    with threads(1):
        assert torch.cat(found).equal(step(backend, cache, [(table, range(LENGTH))], rows))


@each_team
def test_products_experts_and_states_have_the_same_bits(crews):
    def results():
        torch.manual_seed(0)
        backend, found = kernels("bfloat16"), []
        first = backend.prepare_gated(gate=torch.randn(320, 96).bfloat16(), up=packed(320, 96))
        second = backend.prepare_linear(weight=torch.randn(70, 320).half(), bias=torch.randn(70))
        for rows in 1, 150:
            x, hidden, out = torch.randn(rows, 96), output(rows, 320), output(rows, 70)
            mix, mixed = mixture(backend, rows, width=70, inner=150)

            def run(x=x, hidden=hidden, out=out, mix=mix):
                backend.gated_linear(x=x, weight=first, activation="silu", out=hidden)
                backend.linear(x=hidden, weight=second, out=out)
                mix()

            recorded(run)()
            found += [out, mixed]
        layers = convolution(1031, 4), scan("gated_delta_rule", 3, 3, 13, 75)
        return found + [layer.whole(backend, layer.tokens()) for layer in layers]

    with threads(1):
        expected = results()
        with team(crews):
            assert all(map(torch.equal, results(), expected))


@each_team
def test_every_task_of_many_short_loops_runs_once(crews):
    backend, total, ones = kernels(), torch.zeros(100, 4096), torch.ones(100, 4096)
    sizes = torch.randint(1, 100, (300,))
    views = [(ones[:size], total[:size]) for size in sizes.tolist()]
    replay = recorded(lambda: [backend.scale_add(x=x, factor=1.0, addend=out, out=out) for x, out in views])
    with team(crews):
        replay()
        replay()
    assert total.equal(2 * (torch.arange(100)[:, None] < sizes).sum(1, keepdim=True) * ones)


@pytest.mark.parametrize("crews", [on_nodes(9, 2), pytest.param(on_nodes(64, 2), marks=pytest.mark.slow)])
def test_an_engine_gives_the_same_bits_on_several_nodes(tmp_path, crews):
    folder = tiny_checkpoint(tmp_path, "mixtral", torch.bfloat16, max_position_embeddings=512)
    prompts, params = mixed_requests(3)
    prompts[0]["prompt_token_ids"] = list(range(2, 300))
    with LLM(folder, **CPU) as llm:
        expected = bits(llm.generate(prompts, params))
    with team(crews), LLM(folder, **CPU) as llm:
        assert bits(llm.generate(prompts, params)) == expected


def observe_pool(crews, run):
    """The page faults and processors of a new thread that calls `run`, and then of its followers."""

    def faults(thread):
        return int(Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(")")[2].split()[7])

    def lead():
        others = set(os.listdir("/proc/self/task"))
        with team(crews):
            run()
            pool = [threading.get_native_id(), *map(int, set(os.listdir("/proc/self/task")) - others)]
            return [(faults(thread), os.sched_getaffinity(thread)) for thread in pool]

    with threads(1), ThreadPoolExecutor(1) as executor:
        return executor.submit(lead).result()


@needs_two_cpus
def test_followers_are_bound_and_the_callers_thread_is_left_as_it_was():
    backend, weight = kernels(), torch.randn(64, 64)
    for first, second in (CPUS[:1], CPUS[1:]), (CPUS[1:], CPUS[:1]):
        crews = [Crew(1, first, node=0), Crew(1, second, node=1)]
        pool = observe_pool(crews, lambda: backend.prepare_linear(weight=weight, bias=None))
        assert [cpus for _, cpus in pool] == [set(CPUS), set(second)]


def test_a_binding_that_the_system_refuses_stops_nothing():
    mix, out = mixture(kernels(), 1)
    pool = observe_pool([Crew(1, (8000,), node=0), Crew(1, (8001,), node=1)], mix)
    assert out.isfinite().all() and [cpus for _, cpus in pool] == [set(CPUS)] * 2


@pytest.mark.skipif("libasan" in os.environ.get("LD_PRELOAD", ""), reason="the sanitizer has its own allocator")
def test_each_thread_touches_its_own_share_of_a_weight_first():
    """The weight is one panel, so the leader packs all of it: any other thread's faults come from placing."""
    backend, weight = kernels(), torch.randn(32, 1 << 16)
    crews = [Crew(2, node=0), Crew(2, node=1)]
    _, *followers = observe_pool(crews, lambda: backend.prepare_linear(weight=weight, bias=None))
    share = weight.nbytes // 4 // os.sysconf("SC_PAGE_SIZE")
    assert len(followers) == 3 and all(share - 1 <= faults < share + 50 for faults, _ in followers)


@each_team
def test_a_weight_and_a_cache_of_many_huge_pages_keep_their_contents_on_several_nodes(crews):
    with team(crews):
        backend, weight, out = kernels(), torch.randn(6200, 1024), output(3, 1024)
        ids = torch.tensor([0, 3100, 6199], dtype=torch.int32)
        backend.embed(token_ids=ids, table=backend.prepare_embedding(weight=weight), out=out)
        assert out.equal(weight[ids])
        backend = attention()
        cache, rows = backend.allocate_cache(num_blocks=1500), tokens(backend.spec, 5)
        for block in range(1, 1400, 200):
            expected = step(backend, cache, [([block], range(5))], rows)[-1:]
            step(backend, cache, [([block + 99], range(1))], rows[:1])
            assert step(backend, cache, [([block], range(4, 5))], rows[-1:]).equal(expected)


@pytest.mark.parametrize(
    ("crews", "message"),
    [([], "at least one thread"), ([(0, [0])], "at least one thread"), ([(1, [0, 0]), (1, [1, 0])], "every crew once")],
)
def test_a_plan_that_would_leave_tasks_undone_is_refused(crews, message):
    with pytest.raises(ValueError, match=message):
        _native.ThreadPlan([_native.Crew(count, -1, [], order) for count, order in crews])
