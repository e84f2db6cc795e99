import pytest
from core_engine.testing import assert_conforms

SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("mp", "ray")]


@pytest.mark.parametrize("backend", ["uni", *SLOW], indirect=True)
def test_each_executor_passes_the_kit(backend):
    assert_conforms("executor", backend, device="cpu")
