"""Serve a model over OpenAI's and Anthropic's HTTP APIs."""

import ipaddress
import json
import os
import re
import socket
import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from core_engine.cli.chat_flags import add_chat_arguments, chat_settings
from core_engine.cli.engine_flags import add_engine_arguments, engine_options, size, spellings
from core_engine.cli.lora_flags import add_lora_arguments, lora_modules
from core_engine.cli.tls_flags import add_tls_arguments, tls_context
from core_engine.contracts.errors import ConfigError
from core_engine.server.process import room_for_connections, room_for_requests, without_long_pauses
from core_engine.server.settings import ServerSettings

_KEY_VARIABLES = ("CORE_ENGINE_API_KEY", "VLLM_API_KEY")
_IPV6_HOST = re.compile(r"\[[\da-fA-F:.]+\](:\d+)?")
_ALWAYS_ON = (
    "enable-auto-tool-choice",
    "disable-fastapi-docs",
    "enable-log-requests",
    "enable-prompt-tokens-details",
    "enable-tokenizer-info-endpoint",
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "`core-engine as-vllm -- vllm serve` also takes vLLM's other flags, where they change nothing."
    group = parser.add_argument_group("server")

    def flag(name: str, help: str, **options: Any) -> None:
        group.add_argument(*spellings(name.replace("-", "_")), help=help, **options)

    flag("host", "The address to listen on. Default: %(default)s.", default="127.0.0.1")
    flag("port", "0 takes any free port. Default: %(default)s.", type=_integer(0, 65535), default=8000)
    flag("api-key", "Require one of these keys. Default: $CORE_ENGINE_API_KEY or $VLLM_API_KEY.", nargs="+")
    flag("metrics-key", "The only key that opens /metrics. Needed there with several API keys.", metavar="KEY")
    flag("served-model-name", "The names that requests may use. Default: MODEL.", nargs="+", metavar="NAME")
    flag("allowed-origins", "Web pages that may call the API. Default: none.", nargs="+", default=(), metavar="ORIGIN")
    flag("allowed-hosts", "Names that it may be called by, beside localhost.", nargs="+", default=(), metavar="HOST")
    flag(
        "request-memory-bytes",
        "Memory for all requests and their answers, of which one may take half. Default: 2G, or a quarter of the "
        "memory that is free once the model has loaded, if that is less.",
        type=size,
        metavar="N",
    )
    flag("max-pending-requests", "Answer 429 while this many prompts are in hand.", type=_integer(1), metavar="N")
    flag(
        "max-connections",
        f"Default: {ServerSettings.max_connections}, or what the limit on open files leaves.",
        type=_integer(2),
        metavar="N",
    )
    flag(
        "client-timeout",
        "How long a client may take over a request's headers, or pause in sending or reading. Default: %(default)s.",
        type=_integer(1),
        default=ServerSettings.client_timeout,
        metavar="SECONDS",
    )
    flag(
        "response-store-bytes",
        "Memory for the responses that previous_response_id continues. 0 keeps none. Default: 256M.",
        type=size,
        default=ServerSettings.response_store_bytes,
        metavar="N",
    )
    flag("root-path", "The prefix under which a proxy offers the server, such as /llm.", default="", metavar="PATH")
    flag(
        "shutdown-timeout",
        "How long requests have to finish after SIGTERM. Default: %(default)s.",
        type=_integer(0),
        default=ServerSettings.shutdown_timeout,
        metavar="SECONDS",
    )
    flag("disable-log-requests", "Log no line for each request.", action="store_true")
    flag("no-enable-log-requests", SUPPRESS, dest="disable_log_requests", action="store_true")
    # vLLM's flags for what this server does anyway.
    for name in _ALWAYS_ON:
        flag(name, SUPPRESS, action="store_true")
    flag("disable-uvicorn-access-log", SUPPRESS, action="store_true")
    flag("uvicorn-log-level", SUPPRESS)
    flag("max-log-len", SUPPRESS)  # no text is logged
    add_lora_arguments(parser)
    add_tls_arguments(parser)
    add_chat_arguments(parser)
    add_engine_arguments(parser)


def run(args: Namespace) -> int:
    options = engine_options(args)
    if args.lora_modules or args.lora_folder:
        options.setdefault("enable_lora", True)
    if sys.platform == "linux" and not options.get("distributed_executor_backend"):
        options.setdefault("isolate_workers", True)  # or a native crash would end the server, and a hang go unseen
    budget = _budget(args.request_memory_bytes)
    model_names = tuple(args.served_model_name or [options["model"]])
    settings = ServerSettings(
        model_names=model_names,
        lora_modules=lora_modules(args, model_names),
        lora_folder=args.lora_folder,
        api_keys=_api_keys(args.api_key),
        metrics_key=_metrics_key(args.metrics_key),
        allowed_origins=_listed("--allowed-origins", args.allowed_origins),
        allowed_hosts=_listed("--allowed-hosts", args.allowed_hosts),
        chat=chat_settings(args),
        max_pending_requests=args.max_pending_requests,
        max_connections=room_for_connections(args.max_connections),
        client_timeout=args.client_timeout,
        response_store_bytes=args.response_store_bytes,
        root_path=f"/{args.root_path.strip('/')}".rstrip("/"),
        tls=tls_context(args),
        shutdown_timeout=args.shutdown_timeout,
        log_requests=not args.disable_log_requests,
    )
    with claim_port(args.host, args.port) as listener:
        from core_engine.engine.async_llm import AsyncLLM
        from core_engine.server.lifecycle import Server

        on_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        settings = replace(settings, loopback_host=args.host if on_loopback else None)
        with AsyncLLM(**options) as llm:
            llm.engine.index_vocabulary()
            server = Server(llm, replace(settings, request_memory_bytes=budget or room_for_requests()))
            with _blaming_the_address(args.host, args.port):
                listener.listen()  # fails if another server was loading for the same port, and finished first
            with without_long_pauses(lambda: server.traffic.budget.used):
                server.run([listener])
            if llm.engine.failure:
                raise llm.engine.failure
    return 0


def claim_port(host: str, port: int) -> socket.socket:
    """Binds without listening: connections are refused, not left waiting, while the model loads."""
    with _blaming_the_address(host, port):
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)  # asyncio turns Nagle's delay off only if this says TCP
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # the last run's connections may linger
        listener.bind(address)
        return listener


@contextmanager
def _blaming_the_address(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        remedy = "choose another --host or --port"
        raise ConfigError(f"cannot listen on {host} port {port}: {error}\n  fix: {remedy}") from error


def _api_keys(given: list[str] | None) -> tuple[str, ...]:
    variable = next((name for name in _KEY_VARIABLES if name in os.environ), None)
    lines = os.environ[variable].removeprefix("\ufeff").splitlines() if variable else []
    from_variable = [line for line in lines if line.strip()] or ([""] if variable else [])
    keys = tuple(key.strip() for key in given or from_variable)
    if not all(keys):
        without = "leave out --api-key" if given else f"unset {variable}"
        raise ConfigError(f"the API key is empty; give a key, or {without} to serve without one")
    return keys


def _metrics_key(given: str | None) -> str | None:
    if given is not None and not given.strip():
        raise ConfigError("the metrics key is empty; give a key, or leave out --metrics-key")
    return given and given.strip()


def _budget(given: int | None) -> int | None:
    if given is not None and given < 2**20:
        raise ConfigError(f"--request-memory-bytes is {given}, too little for a request; give 1M or more, such as 2G")
    return given


def _listed(flag: str, given: Sequence[str]) -> tuple[str, ...]:
    """vLLM takes them as one JSON list. They are compared with headers, which browsers write in lower case."""
    if len(given) == 1 and given[0].startswith("[") and not _IPV6_HOST.fullmatch(given[0]):
        try:
            given = json.loads(given[0])
        except ValueError as error:
            raise ConfigError(f"{flag} needs names separated by spaces, or a JSON list of them: {error}") from error
    return tuple(str(name).lower().removesuffix("/") for name in given)


def _integer(lowest: int, highest: int = 2**31) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not lowest <= int(text) <= highest:
            raise ArgumentTypeError(f"must be from {lowest} to {highest}")
        return int(text)

    return integer
