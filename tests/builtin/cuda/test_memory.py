from dataclasses import replace

import pytest
from core_engine import ConfigError
from core_engine_builtin.cuda.memory import GIB, HEADROOM, MemoryUse

USE = MemoryUse(total=80 * GIB, free=63 * GIB, weights=16 * GIB, step=4 * GIB)


def test_the_cache_gets_what_the_weights_and_the_largest_step_leave_of_the_share():
    assert USE.cache_budget(0.5) == 20 * GIB


@pytest.mark.parametrize("free", [63 * GIB, 10 * GIB])
def test_a_share_beyond_what_is_free_still_leaves_room_for_the_largest_step(free):
    assert replace(USE, free=free).cache_budget(1.0) == free - USE.step - HEADROOM


def test_too_small_a_share_is_refused_with_numbers_and_one_that_works():
    with pytest.raises(ConfigError, match=r"(?s)16.00 GiB.*4.00 GiB.*8.00 of the card's 80.00.*utilization to 0.26 "):
        USE.cache_budget(0.1)
    assert USE.cache_budget(0.26) > 0


def test_a_full_card_is_refused_without_advice_to_raise_the_share():
    with pytest.raises(ConfigError, match=r"(?s)3.00 GiB are free.*fix: free the card"):
        replace(USE, free=3 * GIB).cache_budget(0.99)
