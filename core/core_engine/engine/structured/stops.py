"""Fails a structured output that a stop string or token has left unfinished."""

from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import cast

from core_engine.config.sampling import SamplingParams, StructuredOutputs
from core_engine.contracts.errors import EngineError, RequestError
from core_engine.engine.outputs import CompletionOutput, RequestOutput
from core_engine.engine.request import Request
from core_engine.engine.scheduling.batcher import Delivery
from core_engine.engine.structured.grammar import Grammar, GrammarCompiler


class StopCheck:
    """Passes deliveries on. Those that need their grammar wait for it beside the step loop."""

    def __init__(self, compiler: GrammarCompiler, deliver: Callable[[list[Delivery]], None]) -> None:
        self._compiler = compiler
        self._deliver = deliver
        self._threads = ThreadPoolExecutor(8, "core-engine-stop")

    def __call__(self, deliveries: list[Delivery]) -> None:
        ready = []
        for request, outcome in deliveries:
            if stopped := _stopped(request, outcome):
                self._threads.submit(self._check, request, outcome, stopped)
            else:
                ready.append((request, outcome))
        self._deliver(ready)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _check(self, request: Request, outcome: RequestOutput | EngineError, stopped: list[CompletionOutput]) -> None:
        structured = cast(StructuredOutputs, request.params.structured_outputs)
        try:
            for output in stopped:
                if not _is_whole(output, request.params, self._compiler.compile(structured, request.cache_salt)):
                    raise RequestError(
                        f"the stop {output.stop_reason!r:.60} cut the structured output short; leave it out, as "
                        "the output ends by itself"
                    )
        except Exception as error:  # or the request would never end
            outcome = error if isinstance(error, EngineError) else RequestError(f"cannot check the output: {error}")
        self._deliver([(request, outcome)])


def _stopped(request: Request, outcome: RequestOutput | EngineError) -> list[CompletionOutput]:
    if request.params.structured_outputs and isinstance(outcome, RequestOutput):
        return [output for output in outcome.outputs if output.stop_reason is not None]
    return []


def _is_whole(output: CompletionOutput, params: SamplingParams, grammar: Grammar) -> bool:
    """By tokens, because the text may lack special ones that the grammar asks for."""
    ids, keeps_stop = list(output.token_ids), params.include_stop_str_in_output
    if not isinstance(output.stop_reason, str):
        return grammar.ends_with(ids if keeps_stop else ids[:-1], b"")
    pieces = [grammar.spelling(id, skip_special=params.skip_special_tokens) for id in ids]
    text, stop = b"".join(pieces), output.stop_reason.encode()
    if stop not in text:
        return False
    end = text.index(stop) + len(stop) * keeps_stop
    starts = list(accumulate(map(len, pieces), initial=0))
    count = bisect_right(starts, end) - 1
    return grammar.ends_with(ids[:count], text[starts[count] : end])
