from contextlib import closing

import pytest

from tests.distributed.hosts import HOST_OF_TEST, Host, pytest_pyfunc_call  # noqa: F401


@pytest.fixture
def on_a_host_without_ray(request):
    with closing(Host()) as host:
        request.node.stash[HOST_OF_TEST] = host
        yield
