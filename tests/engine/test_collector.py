"""Start-up pauses the garbage collector, and must leave it as the program had it."""

import gc

import pytest
from core_engine.collector import collector_paused


@pytest.mark.parametrize("collecting", [True, False])
def test_the_collector_is_restored_after_a_failure(collecting):
    if not collecting:
        gc.disable()
    try:
        with pytest.raises(KeyError), collector_paused():
            assert not gc.isenabled()
            raise KeyError
        assert gc.isenabled() == collecting
    finally:
        gc.enable()


def test_what_was_made_meanwhile_is_old_and_can_still_be_collected():
    gc.unfreeze()
    with collector_paused():
        made = []
    assert any(each is made for each in gc.get_objects(generation=2))


def test_what_the_program_froze_stays_frozen():
    frozen = []
    gc.freeze()
    try:
        with collector_paused():
            pass
        assert not any(each is frozen for each in gc.get_objects())
    finally:
        gc.unfreeze()
