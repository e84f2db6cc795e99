"""Who waits for whom, counted in steps and in places in line."""

import pytest
from core_engine import LLM, RequestError, SamplingParams
from core_engine.engine.scheduling.queue import MOST_OVERTAKINGS

from tests.engine.simulation import Simulation, make_request
from tests.engine.test_scheduler import FULL, alone


def add(simulation, count=1, length=4, prompt=(1, 2), **options):
    requests = [
        make_request([*prompt], max_tokens=length, ignore_eos=True, stream=True, **options) for _ in range(count)
    ]
    for request in requests:
        simulation.batcher.add(request)
    return requests


def steps_until_it_starts(simulation, request):
    before = simulation.steps
    while request not in simulation.outputs:
        simulation.step()
    return simulation.steps - before


def running(simulation, name):
    return sorted(getattr(job.request, name) for job in simulation.scheduler.running)


@pytest.mark.parametrize("places", [1, 8])
@pytest.mark.parametrize("run_ahead", [False, True])
def test_one_prompt_starts_as_soon_as_one_of_another_calls_thousands_ends(places, run_ahead):
    simulation = Simulation(FULL, [100], max_sequences=places, max_tokens=64, run_ahead=run_ahead)
    batch = add(simulation, 2000, group=1)
    simulation.step()
    steps_until_it_starts(simulation, *add(simulation, group=2))
    assert sum(simulation.outputs[one][-1].finished for one in batch if one in simulation.outputs) == places


def test_owners_share_the_places_equally_and_each_ones_calls_share_its_part():
    simulation = Simulation(FULL, [100], max_sequences=8, max_tokens=64)
    for owner, group in [("a", 1), ("a", 2), ("a", 3), ("a", 4), ("b", 5)]:
        add(simulation, 50, owner=owner, group=group)
    for _ in range(20):
        simulation.step()
        assert running(simulation, "group") in ([1, 2, 3, 4, 5, 5, 5, 5], [])


@pytest.mark.parametrize(("places", "blocks"), [(4, 1000), (64, 60)], ids=["places", "blocks"])
@pytest.mark.parametrize("run_ahead", [False, True])
def test_an_owner_that_fills_the_engine_with_long_answers_gives_way_to_another(places, blocks, run_ahead):
    simulation = Simulation(FULL, [blocks], max_sequences=places, max_tokens=256, run_ahead=run_ahead)
    long = [add(simulation, length=150, prompt=[token] * 50, owner="a", priority=-9)[0] for token in range(5)]
    simulation.step()
    assert steps_until_it_starts(simulation, *add(simulation, prompt=[5] * 50, owner="b")) <= 3
    simulation.drain()
    assert [simulation.outputs[one][-1].outputs for one in long] == [alone(one).outputs for one in long]


@pytest.mark.parametrize("whose", [{"owner": "b"}, {"group": 2}])
def test_a_short_request_is_answered_while_a_long_prompt_is_still_being_read(whose):
    simulation = Simulation(FULL, [1000], max_sequences=8, max_tokens=16)
    [long] = add(simulation, prompt=[3] * 400)
    simulation.step()
    [short] = add(simulation, **whose)
    for _ in range(4):
        simulation.step()
    assert simulation.outputs[short][-1].finished and long not in simulation.outputs


def test_long_prompts_of_one_owner_still_share_their_beginning():
    simulation = Simulation(FULL, [1000], max_sequences=8, max_tokens=16)
    requests = [add(simulation, prompt=[3] * 100 + [group], group=group)[0] for group in range(3)]
    simulation.drain()
    assert min(simulation.outputs[one][-1].num_cached_tokens for one in requests[1:]) >= 96


def test_many_samples_do_not_hold_up_the_line_until_every_place_is_free():
    simulation = Simulation(FULL, [1000], max_sequences=4, max_tokens=64)
    add(simulation, length=500, group=1)
    simulation.step()
    add(simulation, n=16, group=2)
    assert steps_until_it_starts(simulation, *add(simulation, group=3)) <= 5


def test_a_lower_priority_runs_sooner_and_equal_ones_in_order():
    simulation = Simulation(FULL, [100], max_sequences=1, max_tokens=64)
    requests = [add(simulation, priority=p, group=group)[0] for group, p in enumerate([0, 5, -1, 5, 0])]
    simulation.drain()
    assert [requests.index(request) for request in simulation.outputs] == [2, 0, 4, 1, 3]


def test_when_blocks_run_out_the_less_urgent_request_gives_way():
    simulation = Simulation(FULL, [12], max_sequences=3, max_tokens=64)
    for token, priority in enumerate([0, 1, -1]):
        add(simulation, length=30, prompt=[token] * 4, priority=priority)
        simulation.step()
    while not simulation.scheduler.preemptions:
        simulation.step()
    assert running(simulation, "priority") == [-1, 0]


def test_no_stream_of_urgent_requests_starves_another():
    simulation = Simulation(FULL, [100], max_sequences=1, max_tokens=64)
    [patient] = add(simulation, priority=1)
    for group in range(MOST_OVERTAKINGS + 1):
        assert patient not in simulation.outputs
        add(simulation, length=1, group=group)
        simulation.step()
    assert patient in simulation.outputs


def test_a_batchs_priorities_set_its_order_and_its_metrics_show_the_wait(llama):
    with LLM(llama, max_num_seqs=1, max_model_len=64) as llm:
        results = llm.generate(["a", "b", "c"], SamplingParams(max_tokens=3, ignore_eos=True), priority=[2, 0, 1])
        for wrong in ([1], 0.5, 2**63):
            with pytest.raises(RequestError, match="priorit"):
                llm.generate(["a", "b"], priority=wrong)
    last, first, second = (result.metrics for result in results)
    assert first.last_token_time < second.first_scheduled_time < second.last_token_time < last.first_scheduled_time
    assert last.queue_time == last.first_scheduled_time - last.arrival_time
    assert last.first_token_time == last.token_times[0] < last.token_times[1] < last.token_times[2]
