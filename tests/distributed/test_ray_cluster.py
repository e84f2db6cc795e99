"""The ray executor on a cluster that is already running, with four CPUs and two logical GPUs."""

import os
from operator import attrgetter
from unittest import mock

import psutil
import pytest
from core_engine import EngineError

from tests.distributed.hosts import wait_for
from tests.distributed.stand_in import PID, running

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.usefixtures("on_ray")


def wait_until_idle():
    ray.init(address="auto", ignore_reinit_error=True)
    wait_for(lambda: ray.available_resources().get("CPU") == 4)


def test_replicas_share_the_cpus_and_give_them_back_to_a_cluster_that_stays():
    wait_until_idle()
    with (
        mock.patch.dict(os.environ, OMP_NUM_THREADS=""),
        running("ray", world_size=1, replica=0, num_replicas=2) as first,
        running("ray", world_size=1, replica=1, num_replicas=2) as second,
    ):
        assert [e.broadcast(call=attrgetter("placement.threads")) for e in (first, second)] == [[2], [2]]
    assert ray.is_initialized()
    wait_until_idle()


def test_each_rank_sees_a_gpu_of_its_own():
    with running("ray", device_type="cuda") as executor:
        seen = [psutil.Process(pid).environ()["CUDA_VISIBLE_DEVICES"] for pid in executor.broadcast(call=PID)]
    assert sorted(seen) == ["0", "1"]


def test_missing_resources_are_named_after_a_bounded_wait():
    with (
        mock.patch.dict(os.environ, CORE_ENGINE_RAY_WAIT="1"),
        pytest.raises(EngineError, match=r"after 1 s .* lacks GPU: the 3 worker.* need 1 each.* have 2 in all"),
        running("ray", device_type="cuda", world_size=3),
    ):
        pass
    assert all(group["state"] == "REMOVED" for group in ray.util.placement_group_table().values())


def test_losing_an_actor_loses_its_worker():
    with running("ray") as executor:
        psutil.Process(executor.broadcast(call=PID)[1]).parent().kill()
        with pytest.raises(EngineError, match=r"rank 1 .* lost together with its Ray actor"):
            wait_for(executor.check_health)


def test_an_engine_in_a_task_runs_on_what_the_task_holds():
    @ray.remote(num_cpus=4, num_gpus=2)
    def task():
        with running("ray", world_size=1) as alone, running("ray", world_size=2, device_type="cuda") as pair:
            parents = [psutil.Process(pid).ppid() for pid in pair.broadcast(call=PID)]
            return os.getpid(), alone.broadcast(call=PID), parents

    wait_until_idle()
    pid, alone, parents = ray.get(task.remote())
    assert (alone, parents) == ([pid], [pid, pid])
