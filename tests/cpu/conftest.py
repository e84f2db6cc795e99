import pytest
import torch
from core_engine_builtin.cpu.isa import LIMIT_VARIABLE, NAMES, choose_isa


@pytest.fixture(params=NAMES)
def isa(request, monkeypatch):
    """Backends made during the test use this instruction set."""
    monkeypatch.setenv(LIMIT_VARIABLE, request.param)
    if choose_isa().name != request.param:
        pytest.skip(f"this processor has no {request.param}")
    return request.param


@pytest.fixture(autouse=True)
def seeded_on_two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
    torch.set_num_threads(threads)
