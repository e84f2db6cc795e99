"""Complete prompts from the command line or from a file."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, closing
from typing import Any

from core_engine import LLM, AsyncLLM, ConfigError, EngineError, RequestOutput
from core_engine.cli.batch.identity import identify
from core_engine.cli.batch.result_file import ResultFile
from core_engine.cli.batch.running import run_all
from core_engine.cli.engine_flags import add_engine_arguments, engine_options
from core_engine.cli.sampling_flags import add_sampling_arguments, sampling_options
from core_engine.engine.progress import Progress
from core_engine.registry.arguments import engine_args

_DEFAULT_MAX_TOKENS = 128


def add_arguments(parser: ArgumentParser) -> None:
    add_engine_arguments(parser)
    parser.add_argument("prompts", nargs="*", metavar="PROMPT")
    parser.add_argument(
        "--input",
        metavar="FILE.jsonl",
        help='a "prompt" or "messages" on each line, with any sampling parameters of its own; - is standard input',
    )
    parser.add_argument(
        "--output", metavar="FILE.jsonl", help="write the results of --input here; a second run does only the rest"
    )
    add_sampling_arguments(parser)


def run(args: Namespace) -> int:
    if (args.model_flag or args.stored_model) and args.model:
        args.model, args.prompts = None, [args.model, *args.prompts]
    options = engine_options(args)
    if bool(args.prompts) == bool(args.input):
        args.usage_error("give either prompts or --input FILE.jsonl")
    if args.output is not None and not (args.output and args.input):
        args.usage_error("--output takes the name of a file, and needs --input")
    sampling = sampling_options(args)
    if args.input:
        return _complete_lines(args.input, None if args.output == "-" else args.output, options, sampling)
    return _complete_prompts(args.prompts, options, sampling)


def _with_a_limit(sampling: dict[str, Any], llm: LLM | AsyncLLM) -> dict[str, Any]:
    return {"max_tokens": llm.engine.sampling_defaults.values.get("max_tokens", _DEFAULT_MAX_TOKENS)} | sampling


def _complete_prompts(prompts: list[str], options: dict[str, Any], sampling: dict[str, Any]) -> int:
    failed: list[int] = []
    turn = 0

    def write(index: int, outcome: RequestOutput | EngineError) -> None:
        nonlocal turn
        for skipped in range(turn, index):  # or the texts after Ctrl-C would be taken for those of other prompts
            progress.print(f"prompt {skipped + 1}: it was interrupted", file=sys.stderr)
        turn = index + 1
        if isinstance(outcome, EngineError):
            failed.append(index)
            progress.print(f"prompt {index + 1}: {outcome}", file=sys.stderr)
        else:
            progress.print(outcome.outputs[0].text)

    with LLM(**options) as llm:
        params = llm.engine.sampling_defaults.params(**_with_a_limit(sampling, llm))
        requests = [llm.engine.prepare(prompt, params) for prompt in prompts]
        with closing(Progress(len(requests), show=len(requests) > 1)) as progress:
            run_all(llm.engine, requests, write, progress, in_order=True)
    print(progress.summary(), file=sys.stderr)
    return 1 if failed else 0


def _complete_lines(name: str, output: str | None, options: dict[str, Any], sampling: dict[str, Any]) -> int:
    """One line out for each line in. A bad line gets an error in its place, and the others still run."""
    from core_engine.cli.batch.lines import LineReader, read_input, result_line  # pydantic is slow to import

    records = read_input(name)
    if output and name != "-" and os.path.exists(output) and os.path.samefile(name, output):
        raise ConfigError(f"--input and --output are the same file, {output}; name another --output")
    failed: list[int] = []

    def write(index: int, outcome: RequestOutput | EngineError) -> None:
        line = result_line(left[index], outcome)
        if isinstance(outcome, EngineError):
            failed.append(index)
            progress.print(f"{name}, line {line['line']}: {outcome}", file=sys.stderr)
        if file:
            file.write(line)
        else:
            progress.print(json.dumps(line))

    with ExitStack() as stack:
        file = None
        if output:
            identity = identify(records, engine_args(**options), sampling)
            file = stack.enter_context(closing(ResultFile(output, identity)))
        left = [record for record in records if not file or record.number not in file.finished]
        if len(left) < len(records):
            print(f"{output} has {len(records) - len(left)} of {len(records)} results already", file=sys.stderr)
        if left:
            llm = stack.enter_context(AsyncLLM(**options))
            reader = LineReader(llm, _with_a_limit(sampling, llm))
            # Finished lines are read too, so that the others get the seeds that one whole run would give them.
            requests = {record.number: reader.request(record) for record in records}
            with closing(Progress(len(left), show=True)) as progress:
                run_all(llm.engine, [requests[record.number] for record in left], write, progress, in_order=not file)
            print(
                progress.summary() + (f"; {len(failed)} of {len(records)} lines failed" if failed else ""),
                file=sys.stderr,
            )
        if file:
            file.put_in_order()
    return 1 if failed else 0
