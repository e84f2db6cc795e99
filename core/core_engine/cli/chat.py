"""Talk to a model in the terminal."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import closing

from core_engine import LLM, EngineError, RequestError, SamplingParams
from core_engine.cli.engine_flags import add_engine_arguments, engine_options
from core_engine.cli.sampling_flags import add_sampling_arguments, sampling_options
from core_engine.engine.blocking import outcomes
from core_engine.engine.progress import Progress


def add_arguments(parser: ArgumentParser) -> None:
    add_engine_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    add_sampling_arguments(parser)


def run(args: Namespace) -> int:
    sampling = sampling_options(args)
    opening = [{"role": "system", "content": args.system}] if args.system else []
    with LLM(**engine_options(args)) as llm:
        params = llm.engine.sampling_defaults.params(**{"max_tokens": None} | sampling)
        # A missing template or a bad flag is reported before the user has typed anything.
        llm.engine.prepare(llm.engine.prompts.from_chat([*opening, {"role": "user", "content": "."}]), params)
        print("Ctrl-C stops an answer, /clear forgets the conversation, and /exit or Ctrl-D leaves.", file=sys.stderr)
        messages = opening
        while (line := _ask()) not in (None, "/exit"):
            if line == "/clear":
                messages = opening
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    messages = [*asked, {"role": "assistant", "content": _answer(llm, asked, params)}]
                except RequestError as error:
                    print(f"{error}\n/clear starts a new conversation.", file=sys.stderr)
    return 0


def _ask() -> str | None:
    if sys.stdin.isatty() and sys.stdout.isatty():
        import readline  # noqa: F401  (gives `input` line editing and history)
    try:
        return input("> " if sys.stdout.isatty() else "").strip()
    except EOFError:
        return None


def _answer(llm: LLM, messages: list[dict[str, str]], params: SamplingParams) -> str:
    request = llm.engine.prepare(llm.engine.prompts.from_chat(messages), params, stream=True)
    progress, shown = Progress(1, show=False), ""
    try:
        with closing(outcomes(llm.engine, [request])) as arrivals:
            for _, outcome in arrivals:
                if isinstance(outcome, EngineError):
                    raise outcome
                print(outcome.outputs[0].text[len(shown) :], end="", flush=True)
                shown = outcome.outputs[0].text
        progress.add(outcome)
        note = progress.summary()
    except KeyboardInterrupt:
        note = "stopped"
    print(flush=True)
    print(f"[{note}]", file=sys.stderr)
    return shown
