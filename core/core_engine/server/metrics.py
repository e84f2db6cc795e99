"""Prometheus metrics, under the names that vLLM's dashboards read."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from core_engine.engine.outputs import EngineStats, ReplicaState, RequestOutput
from core_engine.server.budget import Budget

SECONDS = tuple(float(f"{step}e{power}") for power in range(-3, 3) for step in (1, 2.5, 5, 7.5))
TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))


class Metrics(Collector):
    def __init__(self, model_name: str, stats: Callable[[], EngineStats], budget: Budget) -> None:
        self._model_name = model_name
        self._stats, self._budget = stats, budget
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            family = Histogram(f"vllm:{name}", meaning, ["model_name"], buckets=buckets, registry=self.registry)
            return family.labels(model_name)

        self.queue_time = histogram("request_queue_time_seconds", "From arrival to the first step.", SECONDS)
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.", SECONDS)
        self.between_tokens = histogram("inter_token_latency_seconds", "From one token to the next.", SECONDS)
        self.latency = histogram("e2e_request_latency_seconds", "From arrival to the last token.", SECONDS)
        self.prompt_tokens = histogram("request_prompt_tokens", "Tokens in a prompt.", TOKENS)
        self.generation_tokens = histogram("request_generation_tokens", "Tokens generated for a prompt.", TOKENS)
        labels = ["model_name", "finished_reason"]
        self._finished = Counter("vllm:request_success", "Answers finished.", labels, registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        usage = stats.blocks_used / max(stats.blocks_total, 1)
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, value in (
            (gauge, "num_requests_running", "Requests being computed.", stats.running),
            (gauge, "num_requests_waiting", "Requests waiting for room.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "Share of the cache in use, 0 to 1.", usage),
            (gauge, "request_memory_bytes", "Memory reserved for requests.", self._budget.used),
            (counter, "prompt_tokens", "Prompt tokens processed.", stats.prompt_tokens),
            (counter, "generation_tokens", "Tokens generated.", stats.generation_tokens),
            (counter, "prefix_cache_queries", "Tokens looked up in the prefix cache.", stats.prefix_cache_queries),
            (counter, "prefix_cache_hits", "Tokens found in the prefix cache.", stats.prefix_cache_hits),
            (counter, "num_preemptions", "Times that a request gave up its cache.", stats.preemptions),
            (counter, "images_encoded", "Times that the vision tower ran.", stats.images_encoded),
            (counter, "spec_decode_num_drafts", "Times that a sequence had guesses in a step.", stats.drafts),
            (counter, "spec_decode_num_draft_tokens", "Tokens guessed.", stats.guessed_tokens),
            (counter, "spec_decode_num_accepted_tokens", "Guessed tokens that were right.", stats.accepted_tokens),
        ):
            family = kind(f"vllm:{name}", meaning, labels=["model_name"])
            family.add_metric([self._model_name], value)
            yield family
        yield from self._replicas(stats)

    def count_finished(self, reason: str | None) -> None:
        self._finished.labels(self._model_name, reason).inc()

    def _replicas(self, stats: EngineStats) -> Iterator[Metric]:
        labels = ["model_name", "replica"]
        states = GaugeMetricFamily("vllm:replica_state", "1 for the state that it is in.", labels=[*labels, "state"])
        restarts = CounterMetricFamily("vllm:replica_restarts", "Times that a replica has come back.", labels=labels)
        for number, replica in enumerate(stats.replicas):
            restarts.add_metric([self._model_name, str(number)], replica.restarts)
            for state in get_args(ReplicaState):
                states.add_metric([self._model_name, str(number), state], state == replica.state)
        yield from (states, restarts)


class Progress:
    """Records one prompt's results. The times are the engine's, so they do not depend on how the client reads."""

    def __init__(self, metrics: Metrics, arrival_time: float) -> None:
        """It arrived with its headers, before it was read and tokenized."""
        self.tokens = 0
        self._metrics, self._arrival_time = metrics, arrival_time
        self._has_begun = False

    def observe(self, result: RequestOutput) -> None:
        metrics, times = self._metrics, result.metrics
        if not self._has_begun and times.first_scheduled_time is not None and times.first_token_time is not None:
            self._has_begun = True
            metrics.queue_time.observe(times.first_scheduled_time - self._arrival_time)
            metrics.first_token.observe(times.first_token_time - self._arrival_time)
        for earlier, later in pairwise(times.token_times[max(self.tokens - 1, 0) :]):
            metrics.between_tokens.observe(later - earlier)
        self.tokens = max(self.tokens, len(times.token_times))
        if result.finished:
            metrics.latency.observe((times.last_token_time or self._arrival_time) - self._arrival_time)
            metrics.prompt_tokens.observe(len(result.prompt_token_ids))
            metrics.generation_tokens.observe(sum(len(output.token_ids) for output in result.outputs))
            for output in result.outputs:
                metrics.count_finished(output.finish_reason)
