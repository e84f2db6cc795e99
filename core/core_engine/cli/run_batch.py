"""Answer a file of requests in OpenAI's batch format. A second run does only the rest."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict

from core_engine import AsyncLLM, ConfigError
from core_engine.chat.request import ChatSettings
from core_engine.cli.batch.identity import identify
from core_engine.cli.batch.result_file import ResultFile
from core_engine.cli.batch.running import Outcome, run_all
from core_engine.cli.chat_flags import add_chat_arguments, chat_settings
from core_engine.cli.engine_flags import add_engine_arguments, engine_options, spellings
from core_engine.cli.lora_flags import add_lora_arguments, lora_modules
from core_engine.config.aliases import engine_args
from core_engine.engine.progress import Progress
from core_engine.records import Record
from core_engine.server.settings import ServerSettings


def add_arguments(parser: ArgumentParser) -> None:
    for name, help in (("input", "a request on each line; - is standard input"), ("output", "a result on each line")):
        flags = f"-{name[0]}", f"--{name}", *spellings(f"{name}_file")
        parser.add_argument(*flags, dest=name, required=True, metavar="FILE.jsonl", help=help)
    parser.add_argument(
        *spellings("served_model_name"), nargs="+", metavar="NAME", help="The names that lines may use. Default: MODEL."
    )
    add_lora_arguments(parser, serving=False)
    add_chat_arguments(parser)
    add_engine_arguments(parser)


def run(args: Namespace) -> int:
    from core_engine.cli.batch.lines import read_input  # pydantic is slow to import
    from core_engine.cli.batch.openai_lines import EXAMPLE

    options, name, output = engine_options(args), args.input, args.output
    if output in ("", "-"):
        args.usage_error("-o takes the name of a file")
    if args.lora_modules:
        options.setdefault("enable_lora", True)
    names = tuple(args.served_model_name or [options["model"]])
    settings = ServerSettings(model_names=names, lora_modules=lora_modules(args, names), chat=chat_settings(args))
    records = read_input(name, EXAMPLE)
    if name != "-" and os.path.exists(output) and os.path.samefile(name, output):
        raise ConfigError(f"-i and -o are the same file, {output}; name another output")

    usual = asdict(ChatSettings())
    chosen = {name: value for name, value in asdict(settings.chat).items() if value != usual[name]}
    identity = identify(records, engine_args(**options), {"command": "run-batch", **chosen}, settings.lora_modules)
    failed = 0
    with closing(ResultFile(output, identity)) as file:
        if file.finished:
            print(f"{output} has {len(file.finished)} of {len(records)} results already", file=sys.stderr)
        if len(file.finished) < len(records):
            with AsyncLLM(**options) as llm:
                failed = _answer(llm, settings, name, records, file)
        file.put_in_order()
    return 1 if failed else 0


def _answer(llm: AsyncLLM, settings: ServerSettings, name: str, records: Sequence[Record], file: ResultFile) -> int:
    """Returns how many lines failed."""
    from core_engine.cli.batch.openai_lines import BatchLine
    from core_engine.server.service import Service

    service, failed = Service(llm, settings), 0
    first_uses: dict[str, int] = {}
    # Finished lines are read too, so that the others get the seeds that one whole run would give them.
    every = (BatchLine(record, service, first_uses) for record in records)
    lines = {line.number: line for line in every if line.number not in file.finished}
    places = [(line.number, number) for line in lines.values() for number in range(len(line.requests))]
    requests = [request for line in lines.values() for request in line.requests]

    def write_if_ended(line: BatchLine) -> None:
        nonlocal failed
        if line.result:
            file.write(line.result)
            del lines[line.number]
            if error := line.result["error"]:
                failed += 1
                progress.print(f"{name}, line {line.number}: {error['message']}", file=sys.stderr)

    def take(index: int, outcome: Outcome) -> None:
        if line := lines.get(places[index][0]):  # or another of its requests has failed
            line.take(places[index][1], outcome)
            write_if_ended(line)

    with closing(Progress(len(requests), show=True, pooling=bool(llm.engine.model.pooler))) as progress:
        for line in list(lines.values()):
            write_if_ended(line)
        run_all(llm.engine, requests, take, progress, in_order=False)
    print(progress.summary() + (f"; {failed} of {len(records)} lines failed" if failed else ""), file=sys.stderr)
    return failed
