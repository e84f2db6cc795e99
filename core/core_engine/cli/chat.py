"""Talk to a model in the terminal."""

import re
import sys
from argparse import ArgumentParser, Namespace
from contextlib import closing
from typing import Any

from rich.console import Console

from core_engine import LLM, EngineError, RequestError, SamplingParams
from core_engine.chat.events import Event, Reasoning, Text
from core_engine.chat.messages import Messages
from core_engine.chat.parser import ReplyParser, message_of
from core_engine.chat.request import ChatRequest
from core_engine.chat.turn import Chat
from core_engine.cli.chat_flags import add_chat_arguments, chat_settings
from core_engine.cli.engine_flags import add_engine_arguments, engine_options
from core_engine.cli.sampling_flags import add_sampling_arguments, sampling_options
from core_engine.engine.blocking import outcomes
from core_engine.engine.progress import Progress
from core_engine.engine.request import Request

HELP = """\
/help    show this
/clear   forget the conversation
/bye     leave; so do /exit and Ctrl-D
Ctrl-C   stop an answer, or drop the line
//word   send /word to the model"""


def add_arguments(parser: ArgumentParser) -> None:
    add_engine_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    add_chat_arguments(parser)
    add_sampling_arguments(parser)


def run(args: Namespace) -> int:
    sampling, settings = sampling_options(args), chat_settings(args)
    opening = [{"role": "system", "content": args.system}] if args.system else []
    with LLM(**engine_options(args)) as llm:
        llm.engine.require_generator()
        chat = Chat(llm.engine.tokenizer, settings)
        params = llm.engine.sampling_defaults.params(**{"max_tokens": None} | sampling)
        # A missing template or a bad flag is reported before the user has typed anything.
        _prepare(llm, chat, [*opening, {"role": "user", "content": "."}], params)
        print("/help lists the commands, and /bye leaves.", file=sys.stderr)
        messages = opening
        while (line := _ask()) is not None:
            match line.lower() if re.fullmatch(r"/(\w*|\?)", line) else None:
                case "/bye" | "/exit" | "/quit":
                    break
                case "/clear":
                    messages = opening
                case "/help" | "/?":
                    print(HELP, file=sys.stderr)
                case str():
                    print(f"There is no command {line}.\n{HELP}", file=sys.stderr)
                case None if line:
                    asked = [*messages, {"role": "user", "content": re.sub(r"\A/(?=/\w*\Z)", "", line)}]
                    try:
                        messages = [*asked, _answer(llm, *_prepare(llm, chat, asked, params))]
                    except RequestError as error:
                        print(f"{error}\n/clear starts a new conversation.", file=sys.stderr)
    return 0


def _ask() -> str | None:
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if is_terminal:
        import readline  # noqa: F401  (gives `input` line editing and history)
    try:
        return input("> " if sys.stdout.isatty() else "").removeprefix("\N{BYTE ORDER MARK}").strip()
    except EOFError:
        return None
    except KeyboardInterrupt:
        if not is_terminal:
            raise
        print("\n/bye or Ctrl-D leaves.", file=sys.stderr)
        return ""


def _prepare(llm: LLM, chat: Chat, messages: Messages, params: SamplingParams) -> tuple[Request, ReplyParser]:
    turn = chat.prepare(ChatRequest(messages=messages), params)
    return llm.engine.prepare(llm.engine.prompts.from_chat(turn.prompt), turn.params, stream=True), turn.parser()


def _answer(llm: LLM, request: Request, parser: ReplyParser) -> dict[str, Any]:
    progress, aside = Progress(1, show=False), Console(stderr=True, soft_wrap=True)
    events: list[Event] = []
    try:
        with closing(outcomes(llm.engine, [request])) as arrivals:
            for _, outcome in arrivals:
                if isinstance(outcome, EngineError):
                    raise outcome
                for event in parser.feed(outcome.outputs[0]):
                    _show(event, events[-1] if events else None, aside)
                    events.append(event)
        progress.add(outcome)
        note = progress.summary()
    except KeyboardInterrupt:
        note = "stopped"
    print(flush=True)
    print(f"[{note}]", file=sys.stderr)
    return message_of(events)


def _show(event: Event, previous: Event | None, aside: Console) -> None:
    """Reasoning goes to standard error, so that a pipe gets only the answers."""
    if isinstance(event, Reasoning):
        aside.out(event.text if previous else f"Thinking:\n{event.text}", style="dim", highlight=False, end="")
    elif isinstance(previous, Reasoning):
        aside.out("\n")
    if isinstance(event, Text):
        print(event.text, end="", flush=True)
