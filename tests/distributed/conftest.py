from contextlib import closing

import pytest

from tests.distributed.hosts import HOST_OF_TEST, Host, pytest_pyfunc_call  # noqa: F401


@pytest.fixture(scope="session")
def ray_host():
    """A host on which a Ray cluster of one node is running."""
    pytest.importorskip("engine_ray")
    with closing(Host()) as host:
        host.start_ray(cpus=4, gpus=2)
        yield host


@pytest.fixture
def on_ray(request, ray_host):
    request.node.stash[HOST_OF_TEST] = ray_host


@pytest.fixture(params=["mp", "ray"])
def backend(request):
    """An executor's name. With "ray", the test runs on the cluster's host."""
    if request.param == "ray":
        request.getfixturevalue("on_ray")
    return request.param
