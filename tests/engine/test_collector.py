"""What start-up does to the garbage collector of the program around it."""

import gc
import weakref

import pytest
from core_engine.collector import MANY_OBJECTS, importing_libraries


def is_old(value):
    return any(each is value for each in gc.get_objects(generation=2))


def make_many():
    return [[] for _ in range(2 * MANY_OBJECTS)]


@pytest.mark.parametrize("collecting", [True, False])
def test_the_collector_is_restored_after_a_failure(collecting):
    if not collecting:
        gc.disable()
    try:
        with pytest.raises(KeyError), importing_libraries():
            assert not gc.isenabled()
            raise KeyError
        assert gc.isenabled() == collecting
    finally:
        gc.enable()


def test_many_new_objects_are_aged_and_a_few_are_not():
    if gc.get_freeze_count():
        pytest.skip("this Python keeps frozen objects of its own")
    with importing_libraries():
        many = make_many()
    with importing_libraries():
        few = []
    assert is_old(many) and not is_old(few)


def test_the_programs_young_garbage_is_freed_and_not_aged():
    gc.collect()

    def cycle(): ...

    cycle.itself, alive = cycle, weakref.ref(cycle)
    del cycle
    with importing_libraries():
        assert alive() is None


def test_what_the_program_froze_stays_frozen():
    frozen = []
    gc.freeze()
    try:
        with importing_libraries():
            made = make_many()
        assert not is_old(frozen) and not is_old(made)
    finally:
        gc.unfreeze()
