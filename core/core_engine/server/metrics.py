"""Prometheus metrics, under the names that vLLM's dashboards read."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from core_engine.engine.outputs import EngineStats, RequestOutput

SECONDS = tuple(float(f"{step}e{power}") for power in range(-3, 3) for step in (1, 2.5, 5, 7.5))
TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))


class Metrics(Collector):
    def __init__(self, model_name: str, stats: Callable[[], EngineStats]) -> None:
        self._model_name = model_name
        self._stats = stats
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            family = Histogram(f"vllm:{name}", meaning, ["model_name"], buckets=buckets, registry=self.registry)
            return family.labels(model_name)

        self._first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.", SECONDS)
        self._between_tokens = histogram("inter_token_latency_seconds", "From one token to the next.", SECONDS)
        self._latency = histogram("e2e_request_latency_seconds", "From arrival to the last token.", SECONDS)
        self._prompt_tokens = histogram("request_prompt_tokens", "Tokens in a prompt.", TOKENS)
        self._generation_tokens = histogram("request_generation_tokens", "Tokens generated for a prompt.", TOKENS)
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
            (counter, "prompt_tokens", "Prompt tokens processed.", stats.prompt_tokens),
            (counter, "generation_tokens", "Tokens generated.", stats.generation_tokens),
            (counter, "prefix_cache_queries", "Tokens looked up in the prefix cache.", stats.prefix_cache_queries),
            (counter, "prefix_cache_hits", "Tokens found in the prefix cache.", stats.prefix_cache_hits),
            (counter, "num_preemptions", "Times that a request gave up its cache.", stats.preemptions),
            (counter, "images_encoded", "Times that the vision tower ran.", stats.images_encoded),
        ):
            family = kind(f"vllm:{name}", meaning, labels=["model_name"])
            family.add_metric([self._model_name], value)
            yield family

    def observe(self, result: RequestOutput, seen: tuple[int, float] | None) -> tuple[int, float] | None:
        """Records a request's progress. `seen` is what the last call for it returned: its length, and when."""
        times = result.metrics
        if times.first_token_time is not None and times.last_token_time is not None:
            if seen is None:
                self._first_token.observe(times.first_token_time - times.arrival_time)
                seen = 1, times.first_token_time
            length = max((len(output.token_ids) for output in result.outputs), default=0)
            for _ in range(length - seen[0]):  # tokens that are delivered together count at their mean
                self._between_tokens.observe((times.last_token_time - seen[1]) / (length - seen[0]))
            seen = max(length, seen[0]), times.last_token_time
        if result.finished:
            self._latency.observe((times.last_token_time or times.arrival_time) - times.arrival_time)
            self._prompt_tokens.observe(len(result.prompt_token_ids))
            self._generation_tokens.observe(sum(len(output.token_ids) for output in result.outputs))
            for output in result.outputs:
                self._finished.labels(self._model_name, output.finish_reason).inc()
        return seen
