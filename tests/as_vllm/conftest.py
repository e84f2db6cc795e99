from tests.distributed.conftest import pytest_pyfunc_call, ray_host  # noqa: F401
