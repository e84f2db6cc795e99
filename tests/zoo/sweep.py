"""Compare core-engine with transformers on a tiny random checkpoint of every architecture.

    python -m tests.zoo.sweep                          # everything; the same as `all`
    python -m tests.zoo.sweep gemma3_text llama:yarn   # a model type with all its variants, and one variant
    python -m tests.zoo.sweep --json results.json

Nothing is downloaded; a few towers need scipy or timm. Each case runs in a process of its own, so a crash or a hang
costs only that case. The exit status is 1 if a case is wrong or crashed.
"""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from core_engine import EngineError
from core_engine.testing.architecture.comparison import compare, require_reference

from tests.zoo.checkpoints import all_cases, build

MATCHES, WRONG, CRASHED, UNBUILT = "matches", "WRONG SILENTLY", "crashed", "not built by transformers"
REFUSED, OBSCURE = "refused clearly", "refused with an internal error"

SLOW_IMPORTS = ("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto")


def failure(status, error):
    """The error, with the last places that it passed through."""
    frames = traceback.extract_tb((error.__cause__ or error).__traceback__)[-3:]
    where = [f"{'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno}" for frame in frames]
    return {"status": status, "detail": f"{type(error).__name__}: {' '.join(str(error).split())}"[:400], "where": where}


def check(case, folder, report=lambda result: None):
    """Run one case. `report` is first told what it would mean for the process to die at each stage."""
    report({"status": UNBUILT})
    try:
        require_reference(model := build(case, folder))
    except Exception as error:
        return failure(UNBUILT, error)
    report({"status": CRASHED})
    try:
        found = compare(model, folder)
    except EngineError as error:
        return failure(REFUSED if is_deliberate(error) else OBSCURE, error)
    except Exception as error:
        return failure(CRASHED, error)
    status = MATCHES if found.matches else WRONG
    return {"status": status, "architecture": found.architecture, "detail": str(found), "error": found.error}


def is_deliberate(error):
    """No error of Python's or of a library lies behind it."""
    return error is None or (isinstance(error, EngineError) and is_deliberate(error.__cause__))


def child(case, folder, pipe, verbose):
    if not verbose:
        warnings.simplefilter("ignore")
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    result = check(case, Path(folder), pipe.send)
    pipe.send({name: without(folder, value) for name, value in result.items()})


def without(folder, value):
    return value.replace(folder, "CHECKPOINT") if isinstance(value, str) else value


def run_isolated(case, timeout, verbose):
    context = multiprocessing.get_context("fork")  # saves importing torch again for every case
    reader, writer = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, reader, writer:
        process = context.Process(target=child, args=(case, folder, writer, verbose))
        process.start()
        process.join(timeout)
        ending = f"no answer in {timeout} s" if process.is_alive() else f"died with status {process.exitcode}"
        process.kill()
        process.join()
        result = {"status": UNBUILT}
        while reader.poll():
            result = reader.recv()
    return {"status": result["status"], "detail": ending} | result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=["all"], help="model types, type:variant, or all")
    parser.add_argument("--json", type=Path, metavar="OUT", help="write the results to this file")
    parser.add_argument("--timeout", type=int, default=120, help="seconds for each case")
    parser.add_argument("--verbose", action="store_true", help="show what the libraries print")
    args = parser.parse_args()

    known = all_cases()
    if unknown := set(args.types) - {"all", *known}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    cases = dict.fromkeys(c for wanted in args.types for c in known if wanted in ("all", c, c.partition(":")[0]))
    for module in SLOW_IMPORTS:
        importlib.import_module(module)
    gc.freeze()  # or every child would copy the memory that its collector walks through

    results = {}
    for case in cases:
        results[case] = result = run_isolated(case, args.timeout, args.verbose)
        print(f"{case:32} {result['status']:30} {result.get('architecture', ''):12} {result['detail']}", flush=True)
        if args.json:
            versions = {"transformers": transformers.__version__, "torch": torch.__version__}
            args.json.write_text(json.dumps(versions | {"results": results}, indent=1) + "\n")
    counts = Counter(result["status"] for result in results.values())
    print(", ".join(f"{count} {status}" for status, count in counts.most_common()))
    return int(bool(counts[WRONG] or counts[CRASHED]))


if __name__ == "__main__":
    sys.exit(main())
