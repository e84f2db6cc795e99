"""Run the conformance kit on one plugin."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from functools import partial

from core_engine.contracts.hooks import CONTRACTS


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("kind", choices=list(CONTRACTS), metavar="KIND", help=", ".join(CONTRACTS))
    parser.add_argument("name", metavar="NAME", help="The plugin's name, as `core-engine doctor` lists it.")
    parser.add_argument("--device", default="auto", help="The worker plugin to run on. Default: the best that fits.")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="Default: all three. An architecture runs in float32.",
    )
    parser.add_argument("--match", default="", metavar="TEXT", help="Run only the cases whose names contain this.")


def run(args: Namespace) -> int:
    from core_engine.testing import check

    show = partial(print, file=sys.stdout, flush=True)
    with redirect_stdout(sys.stderr):
        report = check(args.kind, args.name, device=args.device, dtype=args.dtype, match=args.match, on_result=show)
    show(f"\n{report}" if report.results else report)
    return 0 if report.passed else 1
