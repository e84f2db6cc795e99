import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch
from core_engine.plugin import DeviceSpec, Placement, machine
from core_engine.testing import assert_conforms
from core_engine_builtin.cpu.recording import submit
from core_engine_builtin.cpu.worker import CpuWorker

from tests.cpu.backends import attention, kernels, output, recorded, threads

GB = 2**30


@pytest.mark.parametrize("kind", ["attention", "kernels"])
def test_the_backends_pass_the_conformance_kit(kind):
    with threads(1):
        assert_conforms(kind, "cpu", dtype="bfloat16")


def chain(backend, depth=20):
    """A step of many dependent operations, its input and its output."""
    table, weight = backend.prepare_tied(weight=torch.randn(300, 300) / 17)
    token_ids, x, y = torch.zeros(30, dtype=torch.int32), output(30, 300), output(30, 300)
    ones = torch.ones(300)

    def run():
        backend.embed(token_ids=token_ids, table=table, out=x)
        for _ in range(depth):
            backend.linear(x=x, weight=weight, out=y)
            backend.rms_norm(x=y, weight=ones, eps=1e-5, out=x)

    return run, token_ids, x


@pytest.mark.parametrize("count", [1, 2, 9])
def test_a_replay_reads_new_inputs_and_gives_the_bits_of_eager_calls(count):
    run, token_ids, x = chain(kernels())
    replay = recorded(run)
    token_ids.random_(300)
    run()
    expected = x.clone()
    x.fill_(torch.nan)
    del run
    gc.collect()
    with threads(count):
        replay()
    assert x.equal(expected)


def test_a_replay_checks_its_indices_again_and_survives():
    run, token_ids, x = chain(kernels(), depth=1)
    replay = recorded(run)
    token_ids[3] = 300
    with pytest.raises(ValueError, match="outside the embedding table"):
        replay()
    token_ids[3] = 0
    replay()
    assert x.isfinite().all()


def test_python_calls_keep_their_place_among_native_ones():
    backend, x = kernels(), torch.ones(1, 4)
    double = backend.prepare_linear(weight=2 * torch.eye(4), bias=None)

    def run():
        backend.linear(x=x, weight=double, out=x)
        submit(lambda: x.add_(1))
        backend.linear(x=x, weight=double, out=x)

    recorded(run)()
    assert x.tolist() == [[6] * 4]


def test_threads_record_and_replay_at_once_without_meeting():
    def replays_like_eager(run, _, x):
        run()
        expected = x.clone()
        for _ in range(5):
            x.fill_(torch.nan)
            recorded(run)()
        return x.equal(expected)

    with ThreadPoolExecutor(3) as pool:
        results = [pool.submit(replays_like_eager, *chain(kernels())) for _ in range(3)]
    assert all(result.result() for result in results)


def test_a_cache_takes_no_memory_until_it_is_used():
    backend, process = attention(), psutil.Process()
    before = process.memory_info().rss
    cache = backend.allocate_cache(num_blocks=GB // backend.bytes_per_block())
    assert process.memory_info().rss - before < GB / 4
    del cache


@pytest.fixture
def host_with_16_gb(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=16 * GB))


def v2(folder, limit, used, cached=0, high="max"):
    stat = f"anon 1\nactive_file {cached // 2}\ninactive_file {cached // 2}"
    values = {"max": limit, "high": high, "current": used, "stat": stat}
    return {f"sys/fs/cgroup/{folder}/memory.{name}": value for name, value in values.items()}


def v1(limit, used, cached):
    values = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": f"total_inactive_file {cached}"}
    return {f"sys/fs/cgroup/memory/memory.{name}": value for name, value in values.items()}


@pytest.mark.parametrize(
    ("membership", "files", "gigabytes"),
    [
        (None, {}, 16),
        ("0::/", {}, 16),
        ("0::/", v2("", "max", GB), 16),
        ("0::/", v2("", 64 * GB, GB), 16),
        ("0::/", v2("", 4 * GB, 3 * GB, cached=2 * GB), 3),
        ("0::/", v2("", 8 * GB, GB, high=2 * GB), 1),
        ("0::/", v2("", GB, 2 * GB), 0),
        ("0::/pod/app", v2("pod", 6 * GB, 4 * GB) | v2("pod/app", 5 * GB, GB), 2),
        ("4:cpu,cpuacct:/docker/a1\n3:memory:/docker/a1\n0::/", v1(8 * GB, 4 * GB, GB), 5),
        ("3:memory:/", v1(2**63 - 4096, GB, 0), 16),
    ],
)
def test_available_memory_is_the_least_that_the_host_and_every_cgroup_leave(
    tmp_path, host_with_16_gb, membership, files, gigabytes
):
    write(tmp_path, files | ({"proc/self/cgroup": membership} if membership else {}))
    assert machine.available_memory(tmp_path) == gigabytes * GB


def test_workers_on_one_host_share_its_memory_and_leave_it_room(monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 16 * GB)
    spec = DeviceSpec(dtype="float32", memory_utilization=0.5, placement=Placement(workers_on_host=4, threads=3))
    assert CpuWorker(spec=spec).cache_budget(worst_case=lambda: None) == GB
    assert torch.get_num_threads() == 3


def write(root, files):
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{value}\n")


@pytest.mark.parametrize(
    ("membership", "files", "workers", "expected"),
    [
        ("0::/", {}, 1, 16),
        ("0::/", {"cpu.max": "max 100000"}, 1, 16),
        ("0::/", {"cpu.max": "100000 100000"}, 1, 1),
        ("0::/", {"cpu.max": "20000 100000"}, 1, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 1, 16),
        ("0::/pod/app", {"pod/cpu.max": "450000 100000", "pod/app/cpu.max": "800000 100000"}, 2, 2),
        ("4:cpu,cpuacct:/docker/a1", {"cpu/cpu.cfs_quota_us": 150000, "cpu/cpu.cfs_period_us": 50000}, 1, 3),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 1, 16),
    ],
)
def test_threads_are_no_more_than_every_cgroups_quota(tmp_path, membership, files, workers, expected):
    write(tmp_path / "sys/fs/cgroup", files)
    write(tmp_path, {"proc/self/cgroup": membership})
    assert machine.within_cpu_quota(16, workers=workers, root=tmp_path) == expected


@pytest.mark.parametrize(("variable", "expected"), [(None, 1), ("4", 4)])
def test_a_worker_follows_the_quota_unless_its_threads_are_stated(tmp_path, monkeypatch, variable, expected):
    write(tmp_path, {"cpu.max": "100000 100000"})
    monkeypatch.setattr(machine, "_binding_groups", lambda *_: [(tmp_path, 2)])
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if variable:
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
    with threads(4):
        CpuWorker(spec=DeviceSpec(dtype="float32"))
        assert torch.get_num_threads() == expected
