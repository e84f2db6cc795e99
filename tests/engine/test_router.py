from core_engine.engine.router import Router

from tests.engine.simulation import make_request


def test_requests_spread_by_load():
    router = Router(3)
    assert [router.assign(make_request([i % 6] * 10)) for i in range(6)] == [0, 1, 2, 0, 1, 2]


def test_a_long_shared_prefix_goes_where_it_is_cached_until_that_replica_is_busier():
    router = Router(2)
    first, second = make_request([1] * 320), make_request([2] * 320)
    assert (router.assign(first), router.assign(second)) == (0, 1)
    router.finished(first)
    router.finished(second)
    replicas = [router.assign(make_request([2] * 320 + [3], max_tokens=100)) for _ in range(6)]
    assert replicas[:3] == [1, 1, 1] and 0 in replicas


def test_a_replica_that_is_down_gets_no_requests_and_comes_back_without_its_prefixes():
    router = Router(2)
    router.choose_among([1])
    first = make_request([1] * 320)
    assert router.assign(first) == 1
    router.finished(first)
    router.choose_among([0])
    router.choose_among([0, 1])
    assert router.assign(make_request([1] * 320)) == 0
