"""The Ray that the executor starts when no cluster is running."""

import ipaddress
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.distributed.hosts import is_gone, wait_for
from tests.distributed.stand_in import PID, running

ray = pytest.importorskip("ray")
session = pytest.importorskip("engine_ray.session")


@pytest.mark.usefixtures("on_a_host_without_ray")
def test_replicas_share_one_ray_on_loopback_that_ends_with_the_last_of_them():
    before = dict(os.environ)
    with ExitStack() as outer, ExitStack() as inner:
        with ThreadPoolExecutor(1) as short_lived:
            first = short_lived.submit(inner.enter_context, running("ray", replica=0, num_replicas=2)).result()
        second = outer.enter_context(running("ray", replica=1, num_replicas=2))
        pids = first.broadcast(call=PID) + second.broadcast(call=PID)
        started = psutil.Process().children(recursive=True)
        assert set(pids) < {process.pid for process in started}
        assert os.environ["HOME"] == before["HOME"]

        listening = [c.laddr.ip for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN]
        assert listening and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)

        inner.close()
        assert second.broadcast(call=PID) == pids[2:]
    assert not ray.is_initialized()
    wait_for(lambda: all(is_gone(process.pid) for process in started))


@pytest.mark.slow
@pytest.mark.usefixtures("on_a_host_without_ray")
def test_neither_it_nor_a_stopped_worker_outlives_a_killed_driver():
    with subprocess.Popen(
        [sys.executable, "-m", "tests.distributed.stand_in", "ray"], stdout=subprocess.PIPE
    ) as driver:
        try:
            stuck, stopped = map(int, driver.stdout.readline().split())
            started = psutil.Process(driver.pid).children(recursive=True)
            os.kill(stopped, signal.SIGSTOP)
        finally:
            driver.kill()
    wait_for(lambda: is_gone(stuck) and is_gone(stopped))
    wait_for(lambda: all(is_gone(process.pid) for process in started), 180)  # Ray's agents wait a minute for it.


def test_it_is_started_with_reports_and_probes_off_and_the_users_files_in_reach(tmp_path, monkeypatch):
    real, scratch = tmp_path / "real", tmp_path / "scratch"
    (real / ".cache").mkdir(parents=True)
    scratch.mkdir()
    monkeypatch.setenv("HOME", str(real))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    before = dict(os.environ)
    with session._kept_private(scratch):
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        assert (Path.home() / "ray_bootstrap_config.yaml").read_text() == "{}"
        assert (Path.home() / ".cache").resolve() == (real / ".cache").resolve()
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
    assert dict(os.environ) == before
    assert not (real / "ray_bootstrap_config.yaml").exists()
