"""What `bench --url` runs: streamed completions against any OpenAI-compatible server."""

from __future__ import annotations

import asyncio
import itertools
import json
import math
import random
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from core_engine.contracts.errors import ConfigError

if TYPE_CHECKING:
    import httpx

WORDS = "time year people way day man thing world life hand part child eye place work week case point home water"
PERCENTILES = (50, 90, 99)
SILENCE_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class Load:
    url: str
    model: str | None = None
    api_key: str | None = None
    num_requests: int = 64
    concurrency: int | None = None
    rate: float | None = None
    prompt_words: int = 128
    output_tokens: int = 128
    seed: int = 0


@dataclass
class Trace:
    due: float
    arrivals: list[float] = field(default_factory=list)
    usage: dict[str, int] = field(default_factory=dict)
    error: str | None = None


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("loading a server")
    group.add_argument("--url", help="Load this OpenAI-compatible server instead. MODEL defaults to its first.")
    group.add_argument("--api-key", help="The server's key.")
    group.add_argument("--num-requests", type=_count, default=Load.num_requests, help="Default: %(default)s.")
    group.add_argument(
        "--concurrency", type=_count, help="The most requests in flight. Default: 8, or any with --rate."
    )
    group.add_argument("--rate", type=_rate, help="Start this many requests a second, at random (Poisson) times.")
    group.add_argument("--prompt-words", type=_count, default=Load.prompt_words, help="Default: %(default)s.")
    group.add_argument("--output-tokens", type=_count, default=Load.output_tokens, help="Default: %(default)s.")


def run(args: Namespace) -> int:
    names = ("url", "model", "api_key", "num_requests", "concurrency", "rate", "prompt_words", "output_tokens")
    # New prompts each run, so that a second run does not measure the server's prefix cache.
    report = asyncio.run(measure(Load(**{name: getattr(args, name) for name in names}, seed=time.time_ns())))
    print(json.dumps(report, indent=2) if getattr(args, "json", False) else _as_text(report))
    for error, count in report["errors"].items():
        print(f"{count} failed: {error}", file=sys.stderr)
    return 1 if report["errors"] else 0


def prompts_of(load: Load) -> list[str]:
    rng = random.Random(load.seed)
    return [" ".join(rng.choices(WORDS.split(), k=load.prompt_words)) for _ in range(load.num_requests)]


async def measure(load: Load) -> dict[str, Any]:
    import httpx

    base = load.url.rstrip("/").removesuffix("/v1") + "/v1"
    headers = {"Authorization": f"Bearer {load.api_key}"} if load.api_key else {}
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(headers=headers, timeout=SILENCE_SECONDS, limits=limits) as client:
        model = load.model or await _first_model(client, base)
        settings = {"model": model, "max_tokens": load.output_tokens, "temperature": 0, "ignore_eos": True}
        settings |= {"stream": True, "stream_options": {"include_usage": True}}
        slots = asyncio.Semaphore(load.concurrency or (load.num_requests if load.rate else 8))

        async def request(prompt: str, delay: float) -> Trace:
            await asyncio.sleep(delay)
            async with slots:
                # At a set rate, waiting for a slot is part of the latency.
                trace = Trace(started + delay if load.rate else time.perf_counter())
                await _stream(client, f"{base}/completions", {**settings, "prompt": prompt}, trace)
                return trace

        rng, prompts = random.Random(load.seed), prompts_of(load)
        delays = itertools.accumulate((rng.expovariate(load.rate) if load.rate else 0 for _ in prompts), initial=0.0)
        started = time.perf_counter()
        traces = await asyncio.gather(*map(request, prompts, delays))
        return summarize(traces, time.perf_counter() - started)


async def _first_model(client: httpx.AsyncClient, base: str) -> str:
    import httpx

    try:
        return str((await client.get(f"{base}/models")).raise_for_status().json()["data"][0]["id"])
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"cannot list the models at {base}: {error}\n  fix: check --url and --api-key") from error


async def _stream(client: httpx.AsyncClient, url: str, body: dict[str, Any], trace: Trace) -> None:
    import httpx

    try:
        async with client.stream("POST", url, json=body) as response:
            if not response.is_success:
                raise ValueError(f"HTTP {response.status_code}: {(await response.aread())[:300]!r}")
            finished = False
            async for line in response.aiter_lines():
                if not line.startswith("data:") or line[5:].strip() == "[DONE]":
                    continue
                event = json.loads(line[5:])
                if "error" in event:
                    raise ValueError(repr(event["error"]))
                trace.usage = event.get("usage") or trace.usage
                for choice in event.get("choices") or ():
                    finished = finished or bool(choice.get("finish_reason"))
                    if choice.get("text") or not choice.get("finish_reason") or not trace.arrivals:
                        trace.arrivals.append(time.perf_counter())
            if not finished:
                raise ValueError("the stream ended before the answer did")
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        trace.error = str(error) or type(error).__name__


def summarize(traces: list[Trace], seconds: float) -> dict[str, Any]:
    done = [trace for trace in traces if trace.error is None]
    output_tokens = sum(trace.usage.get("completion_tokens", len(trace.arrivals)) for trace in done)
    gaps = [later - earlier for trace in done for earlier, later in itertools.pairwise(trace.arrivals)]
    return {
        "completed": len(done),
        "failed": len(traces) - len(done),
        "seconds": seconds,
        "prompt_tokens": sum(trace.usage.get("prompt_tokens", 0) for trace in done),
        "output_tokens": output_tokens,
        "requests_per_second": len(done) / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "time_to_first_token_ms": _percentiles([trace.arrivals[0] - trace.due for trace in done]),
        "time_between_tokens_ms": _percentiles(gaps),
        "request_latency_ms": _percentiles([trace.arrivals[-1] - trace.due for trace in done]),
        "errors": dict(Counter(trace.error for trace in traces if trace.error)),
    }


def _percentiles(seconds: list[float]) -> dict[str, float]:
    ordered = sorted(seconds)
    return {f"p{share}": 1000 * ordered[math.ceil(len(ordered) * share / 100) - 1] for share in PERCENTILES if ordered}


def _as_text(report: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, dict):
            return "  ".join(f"{name} {number:.1f}" for name, number in value.items())
        return str(round(value, 2))

    return "\n".join(
        f"{name.replace('_', ' '):<26}{shown(value)}" for name, value in report.items() if name != "errors"
    )


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError("must be a whole number, at least 1")
    return int(text)


def _rate(text: str) -> float:
    if not float(text) > 0:
        raise ArgumentTypeError("must be above 0")
    return float(text)
