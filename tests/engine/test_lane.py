import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from core_engine.engine.structured import lane


@pytest.fixture
def one_place(monkeypatch):
    monkeypatch.setattr(lane, "CORES_FOR_EACH_MASK", 10**6)
    return lane.Lane()


def test_quick_masks_run_side_by_side(one_place):
    together = threading.Barrier(4, timeout=60)

    def mask(_):
        with one_place.turn():
            return together.wait()

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(mask, range(4))) == [0, 1, 2, 3]


def test_slow_masks_take_turns(one_place, monkeypatch):
    monkeypatch.setattr(time, "thread_time", count().__next__)
    inside = []

    def mask(number):
        with one_place.turn():
            inside.append(number)
            time.sleep(0.01)
            crowd = len(inside)
            inside.remove(number)
        return crowd

    mask(0)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(mask, range(8))) == [1] * 8
