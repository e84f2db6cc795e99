"""Times are the engine's own readings, and each request reaches it under its key and priority."""

from array import array

import pytest
from core_engine import AsyncLLM
from core_engine.engine.outputs import EngineStats, ReplicaStats, RequestMetrics, RequestOutput
from core_engine.server.budget import Budget
from core_engine.server.metrics import Metrics, Progress

from tests.server.serving import CHAT, INPUT, MESSAGES, RESPONSES, TEXT, error_of, server_thread


def result(token_times, *, finished):
    times = RequestMetrics(
        arrival_time=11,
        first_scheduled_time=12,
        first_token_time=token_times[0],
        last_token_time=token_times[-1],
        token_times=array("d", token_times),
    )
    empty = {"prompt": None, "prompt_token_ids": [], "prompt_logprobs": None, "outputs": [], "num_cached_tokens": 0}
    return RequestOutput(request_id="a", finished=finished, metrics=times, **empty)


def reader_of(metrics):
    return lambda name, **labels: metrics.registry.get_sample_value(f"vllm:{name}", {"model_name": "m", **labels})


@pytest.mark.parametrize("deliveries", [[], [1, 2, 3], [2, 2]])
def test_each_gap_counts_as_it_was_however_the_tokens_are_delivered(deliveries):
    metrics, times = Metrics("m", EngineStats, Budget(1, by_key=False)), [13, 13.125, 13.25, 43.25]
    progress, read = Progress(metrics, arrival_time=10), reader_of(metrics)
    for count in deliveries:
        progress.observe(result(times[:count], finished=False))
    progress.observe(result(times, finished=True))
    assert [read("inter_token_latency_seconds_bucket", le=edge) for edge in ("0.1", "0.25", "25.0", "50.0")] == [
        0,
        2,
        2,
        3,
    ]
    sums = [
        read(f"{name}_seconds_sum") for name in ("request_queue_time", "time_to_first_token", "e2e_request_latency")
    ]
    assert sums == [2, 3, 33.25]


def test_each_replica_has_its_state_and_its_restarts():
    stats = EngineStats(replicas=(ReplicaStats("ready", 2), ReplicaStats("restarting", 0)))
    read = reader_of(Metrics("m", lambda: stats, Budget(1, by_key=False)))
    states = [[read("replica_state", replica=n, state=s) for s in ("ready", "restarting", "failed")] for n in "01"]
    assert states == [[1, 0, 0], [0, 1, 0]]
    assert [read("replica_restarts_total", replica=number) for number in "01"] == [2, 0]


def test_the_engine_learns_each_requests_key_and_priority(llm, monkeypatch):
    real, seen = AsyncLLM.submit, []
    monkeypatch.setattr(AsyncLLM, "submit", lambda self, requests: seen.append(requests) or real(self, requests))
    short = {"max_tokens": 1}
    bodies = {TEXT: {"prompt": ["a", "b"]} | short, CHAT: INPUT[CHAT] | short, MESSAGES: INPUT[CHAT] | short}
    bodies[RESPONSES] = {"input": "a", "max_output_tokens": 1}
    with server_thread(llm, api_keys=("first", "second")) as client:
        for path, body in bodies.items():
            client.post(path, json=body, headers={"x-api-key": "first"}).raise_for_status()
            client.post(path, json=body | {"priority": -3}, headers={"x-api-key": "second"}).raise_for_status()
        for wrong in ("high", 2**63):
            refused = client.post(TEXT, json=bodies[TEXT] | {"priority": wrong}, headers={"x-api-key": "first"})
            assert error_of(refused, 400)["param"] == "priority"
    assert [{(one.owner, one.priority) for one in requests} for requests in seen] == [{("0", 0)}, {("1", -3)}] * 4
    assert len({one.group for requests in seen for one in requests}) == len(seen)
