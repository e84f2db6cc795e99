"""Complete prompts from the command line or from a JSONL file."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from core_engine import LLM, EngineError, RequestError, RequestOutput, SamplingParams
from core_engine.cli import jsonl
from core_engine.cli.engine_flags import add_engine_arguments, engine_options
from core_engine.cli.sampling_flags import add_sampling_arguments, sampling_options
from core_engine.engine.blocking import outcomes
from core_engine.engine.progress import Progress

if TYPE_CHECKING:
    from core_engine.engine.request import Request

_DEFAULT_MAX_TOKENS = 128


def add_arguments(parser: ArgumentParser) -> None:
    add_engine_arguments(parser)
    parser.add_argument("prompts", nargs="*", metavar="PROMPT")
    parser.add_argument(
        "--input",
        metavar="FILE.jsonl",
        help='a "prompt" or "messages" on each line, with any sampling parameters of its own; - is standard input',
    )
    add_sampling_arguments(parser, max_tokens=_DEFAULT_MAX_TOKENS)


def run(args: Namespace) -> int:
    if args.model_flag and args.model:
        args.model, args.prompts = None, [args.model, *args.prompts]
    options = engine_options(args)
    if bool(args.prompts) == bool(args.input):
        args.usage_error("give either prompts or --input FILE.jsonl")
    lines = list(jsonl.numbered_lines(args.input)) if args.input else []
    if args.input and not lines:
        raise RequestError(f'{args.input} is empty; write one {{"prompt": "..."}} on each line')
    sampling = sampling_options(args)
    with LLM(**options) as llm:
        if args.input:
            return _complete_lines(llm, args.input, lines, sampling)
        _complete_prompts(llm, args.prompts, SamplingParams(**sampling))
    return 0


def _complete_prompts(llm: LLM, prompts: list[str], params: SamplingParams) -> None:
    requests = [llm.engine.prepare(prompt, params) for prompt in prompts]
    with closing(Progress(len(requests), show=len(requests) > 1)) as progress:
        for outcome in _in_order(llm, requests, progress):
            if isinstance(outcome, EngineError):
                raise outcome
            progress.print(outcome.outputs[0].text)
    print(progress.summary(), file=sys.stderr)


def _complete_lines(llm: LLM, name: str, lines: list[tuple[int, bytes]], defaults: dict[str, Any]) -> int:
    """One line out for each line in. A bad line gets an error in its place, and the others still run."""
    labels: list[dict[str, Any]] = []
    requests: list[Request | RequestError] = []
    for number, line in lines:
        labels.append({"line": number})
        try:
            entry = jsonl.parse_line(line)
            if "id" in entry:
                labels[-1]["id"] = entry.pop("id")
            requests.append(_prepare(llm, entry, defaults))
        except RequestError as error:
            requests.append(error)

    failed = 0
    with closing(Progress(len(requests), show=True)) as progress:
        for label, outcome in zip(labels, _in_order(llm, requests, progress), strict=True):
            if isinstance(outcome, EngineError):
                failed += 1
                progress.print(f"{name}, line {label['line']}: {outcome}", file=sys.stderr)
                progress.print(json.dumps(label | {"error": str(outcome)}))
            else:
                progress.print(json.dumps(label | jsonl.result_fields(outcome)))
    print(progress.summary() + (f"; {failed} of {len(lines)} lines failed" if failed else ""), file=sys.stderr)
    return 1 if failed else 0


def _prepare(llm: LLM, entry: dict[str, Any], defaults: dict[str, Any]) -> Request:
    prompt: dict[str, Any] = {
        key: entry.pop(key) for key in ("prompt", "prompt_token_ids", "cache_salt") if key in entry
    }
    if "messages" in entry:
        prompt |= llm.engine.prompts.from_chat(entry.pop("messages"), truncating="truncate_prompt_tokens" in entry)
    return llm.engine.prepare(prompt, SamplingParams(**defaults | entry))


def _in_order(
    llm: LLM, requests: Sequence[Request | RequestError], progress: Progress
) -> Iterator[RequestOutput | EngineError]:
    """Each outcome, as soon as those before it are done."""
    accepted = [request for request in requests if not isinstance(request, RequestError)]
    done: dict[Request, RequestOutput | EngineError] = {}
    with closing(outcomes(llm.engine, accepted)) as arrivals:
        for request in requests:
            if isinstance(request, RequestError):
                progress.add(request)
                yield request
                continue
            while request not in done:
                index, outcome = next(arrivals)
                done[accepted[index]] = outcome
                progress.add(outcome)
            yield done.pop(request)
