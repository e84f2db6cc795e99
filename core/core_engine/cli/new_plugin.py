"""Write an installable, working plugin to start from."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from core_engine.contracts.hooks import CONTRACTS


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("kind", choices=list(CONTRACTS), metavar="KIND", help=", ".join(CONTRACTS))
    parser.add_argument("name", metavar="NAME", help="What users will select it by, such as my_backend.")
    parser.add_argument("--dir", type=Path, help="Where its pyproject.toml goes. Default: ./engine-NAME-KIND.")


def run(args: Namespace) -> int:
    from core_engine.registry.remedies import pip
    from core_engine.testing.scaffold import distribution_name, selecting_flag, write_plugin

    distribution = distribution_name(args.kind, args.name)
    # Absolute, because pip takes a bare folder name for a package on its index.
    folder = (args.dir or Path(distribution)).absolute()
    write_plugin(args.kind, args.name, folder)
    print(
        f"Wrote {distribution}. Next:\n"
        f"  {pip('install', '-e', str(folder))}\n"
        f"  core-engine check {args.kind} {args.name}\n"
        f"  core-engine generate MODEL Hello {selecting_flag(args.kind)} {args.name}"
    )
    return 0
