"""The real dispatcher, supervisor and replicas, on one thread and a made-up clock, over stand-ins for workers.

A stand-in computes nothing. It stores tokens in its cache and reads each prefix back through the step's tables, so a
request that counts on blocks that its workers never wrote gets another answer.
"""

import heapq
import itertools
from collections import Counter, defaultdict, deque

from core_engine import EngineError
from core_engine.engine.cache.manager import CacheManager
from core_engine.engine.dispatcher import Dispatcher
from core_engine.engine.outputs import is_last
from core_engine.engine.replica import Replica
from core_engine.engine.scheduling.scheduler import Scheduler
from core_engine.engine.supervisor import Supervisor

from tests.engine.simulation import batcher_of, result_of

POISON = 7
"""A token that crashes whichever worker reads it."""


class Workers:
    def __init__(self, fleet):
        self.fleet, self.fault, self.is_closed = fleet, None, False
        self._slots, self._states, self._results, self._drawn = {}, {}, deque(), []

    def submit(self, *, step):
        assert not self.is_closed and len(self._results) < 2
        if POISON in step.token_ids:
            self.fault = "crash"
        elif self.fleet.kills_in_a_step:
            self.fault, self.fleet.kills_in_a_step = "crash", self.fleet.kills_in_a_step - 1
        self._results.append(None if self.fault else self._run(step))

    def collect(self):
        if self.fault == "hang":
            self.fleet.time += 300
            [plan] = [one._in_flight[0] for one in self.fleet.replicas if one._executor is self]
            self.fleet.hangs_alone[plan.chunks[0].job.request] += plan.is_trial
        if self.fault:
            raise EngineError(
                f"a {self.fault}\nTraceback (most recent call last):\n  a stack\nthe {self.fault} in short"
            )
        return self._results.popleft()

    def check_health(self):
        if self.fault == "crash":
            raise EngineError("a crash")

    def close(self):
        self.is_closed = True

    def _run(self, step):
        layout, size, prefixes = self.fleet.layout, self.fleet.layout.block_size, []
        for pool, source, target in step.block_copies:
            if pool:
                self._states[target] = self._states.get(source)
            else:
                self._slots.update({(target, i): self._slots.get((source, i)) for i in range(size)})
        for index, (first, stop) in enumerate(itertools.pairwise(step.query_starts.tolist())):
            slots = [(block, i) for block in step.block_tables[0][index].tolist() for i in range(size)]
            for row in range(first, stop):
                token, position = int(step.token_ids[row]), int(step.positions[row])
                self._slots[slots[position]] = token if token >= 0 else self._drawn[-1 - token]
                prefixes.append(tuple(self._slots.get(slot) for slot in slots[: position + 1]))
            if layout.has_state:
                before, slot = prefixes[first][:-1], int(step.state_slots[index])
                self.fleet.wrong_states += bool(before) and self._states.get(slot) != before
                self._states[slot] = prefixes[-1]
        self._states.update({slot: prefixes[row] for row, slot in step.snapshots})
        result = result_of(step, prefixes)
        self._drawn = result.token_ids
        return result


class Fleet(Supervisor):
    def __init__(self, layout, num_blocks, *, replicas=1, max_restarts=5, run_ahead=False, max_guesses=0, **limits):
        self.layout, self.time, self.timers, self._order = layout, 0.0, [], itertools.count()
        self.failing_starts = self.wrong_states = self.kills_in_a_step = 0
        self.hangs_alone = Counter()
        self.workers, self.all_workers, self.deaths, self.starts = {}, [], [], []
        self.outcomes = defaultdict(list)
        self.dispatcher = Dispatcher(replicas)
        super().__init__(self.dispatcher, self, replicas=replicas, max_restarts=max_restarts)
        self.batchers = [
            batcher_of(Scheduler(CacheManager(layout, num_blocks, prefix_caching=True), **limits), max_guesses)
            for _ in range(replicas)
        ]
        self.replicas = self.dispatcher.replicas
        for index, batcher in enumerate(self.batchers):
            options = {"run_ahead": run_ahead, "deliver": self.dispatcher.deliver, "on_death": self.on_death}
            self.replicas.append(Replica(self.spawn(index), batcher, None, **options))

    def spawn(self, replica):
        assert replica not in self.workers or self.workers[replica].is_closed, "the old workers still hold memory"
        self.workers[replica] = Workers(self)
        self.all_workers.append(self.workers[replica])
        self.starts.append(self.time)
        return self.workers[replica]

    def restore(self, executor):
        if self.failing_starts:
            self.failing_starts -= 1
            raise EngineError("no memory")

    def on_death(self, replica, death):
        self.deaths.append(death)
        super().on_death(replica, death)

    def submit(self, *requests):
        self.dispatcher.submit(requests, self._sink)

    def next_timer(self):
        if self.timers:
            when, _, call = heapq.heappop(self.timers)
            self.time = max(self.time, when)
            call()

    def turn(self, times=1):
        for _ in range(times):
            for replica in self.replicas:
                replica.turn(0)

    def drain(self):
        for _ in range(20_000):
            self.turn(2)
            if not (self.dispatcher.unfinished or self.timers):
                return
            self.next_timer()
        raise AssertionError("a request never ends")

    def _sink(self, deliveries):
        for request, outcome in deliveries:
            self.outcomes[request].append(outcome)

    def last(self, request):
        [last] = filter(is_last, self.outcomes[request])
        assert last is self.outcomes[request][-1]
        return last

    def _now(self):
        return self.time

    def _later(self, seconds, call):
        heapq.heappush(self.timers, (self.time + seconds, next(self._order), call))
