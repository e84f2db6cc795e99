"""Write a quantized checkpoint with the method's own library."""

import signal
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A dense model: a hub name or a folder.")
    parser.add_argument(
        "--method", required=True, help="An installed method that writes; `core-engine doctor` lists them."
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="A folder that is new or empty.")
    parser.add_argument("--bits", type=int, default=4, choices=(2, 3, 4, 8), help="Bits for each weight. Default: 4.")
    parser.add_argument(
        "--group-size",
        "--group_size",
        type=group_size,
        metavar="N",
        help="Inputs that share a scale, or -1 for a whole row. Default: the largest usual size that fits the model.",
    )
    parser.add_argument(
        "--calibration",
        "--calibration-file",
        type=Path,
        metavar="FILE",
        help="Text like that which the model will see: plain text, .jsonl or .json. Default: the model writes some.",
    )
    parser.add_argument(
        "--calibration-tokens",
        "--calibration_tokens",
        type=positive,
        metavar="N",
        help="The most tokens to calibrate on. Default: 65536 of a file, or else 8 times the model's hidden size.",
    )
    parser.add_argument("--python", metavar="PATH", help="The Python of another environment that has the library.")
    parser.add_argument("--revision", help="The branch, tag or commit of a hub model.")
    parser.add_argument(
        "--trust-remote-code", "--trust_remote_code", action="store_true", help="Run code that comes with the model."
    )


def run(args: Namespace) -> int:
    from core_engine.quantize.launch import quantize
    from core_engine.quantize.order import Order
    from core_engine.quantize.texts import read_texts

    order = Order(
        model=args.model,
        method=args.method,
        bits=args.bits,
        group_size=args.group_size,
        texts=None if args.calibration is None else read_texts(args.calibration),
        calibration_tokens=args.calibration_tokens,
        trust_remote_code=args.trust_remote_code,
    )
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) == signal.SIG_DFL:  # nohup keeps its say
            signal.signal(ending, signal.default_int_handler)  # clean up as on Ctrl-C
    quantize(order, out=args.out, revision=args.revision, python=args.python)
    print(args.out)
    return 0


def positive(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError(f"must be positive, not {text}")
    return int(text)


def group_size(text: str) -> int:
    return -1 if int(text) == -1 else positive(text)
