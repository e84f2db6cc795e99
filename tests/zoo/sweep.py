"""Compare core-engine with transformers on a tiny random checkpoint of every architecture.

    python sweep.py                          # everything; the same as `all`
    python sweep.py gemma3_text llama:yarn   # a model type with all its variants, and one variant
    python sweep.py --json results.json

Nothing is downloaded; a few towers need scipy or timm. Each case runs in a process of its own, so a crash or a hang
costs only that case. The exit status is 1 if a case is wrong or crashed.
"""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import random
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from core_engine import LLM, EngineError, SamplingParams
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from tests.zoo.checkpoints import CHUNK, NEW_TOKENS, PROMPT_LENGTHS, SPECIAL, VOCAB, all_cases, build

MATCHES, WRONG, CRASHED, UNBUILT = "matches", "WRONG SILENTLY", "crashed", "not built by transformers"
REFUSED, OBSCURE = "refused clearly", "refused with an internal error"

SLOW_IMPORTS = ("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto")
TOLERANCE = 2e-3


def reference_logprobs(model, tokens):
    with torch.no_grad():
        logprobs = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
    return logprobs[range(len(tokens) - 1), tokens[1:]]


def engine_logprobs(folder, prompts):
    """For each prompt: its tokens with the new ones, and the logprobs of all but the first."""
    words = Tokenizer(WordLevel({f"t{token}": token for token in range(VOCAB)}, unk_token="t0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "tokenizer")
    params = SamplingParams(
        seed=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=1, prompt_logprobs=1,
        logit_bias=dict.fromkeys(range(SPECIAL), -100),
    )  # fmt: skip
    with LLM(
        str(folder), tokenizer=str(folder / "tokenizer"), dtype="float32", max_model_len=128,
        max_num_batched_tokens=CHUNK, max_num_seqs=8, kv_cache_memory_bytes=2**26,
    ) as llm:  # fmt: skip
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        [output] = result.outputs
        tokens, rows = [*prompt, *output.token_ids], [*result.prompt_logprobs[1:], *output.logprobs]
        yield tokens, torch.tensor([row[token].logprob for row, token in zip(rows, tokens[1:], strict=True)])


def failure(status, error):
    """The error, with the last places that it passed through."""
    frames = traceback.extract_tb((error.__cause__ or error).__traceback__)[-3:]
    where = [f"{'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno}" for frame in frames]
    return {"status": status, "detail": f"{type(error).__name__}: {' '.join(str(error).split())}"[:400], "where": where}


def check(case, folder, report):
    """Run one case. `report` is first told what it would mean for the process to die at each stage."""
    rng = random.Random(0)
    prompts = [[rng.randrange(SPECIAL, VOCAB) for _ in range(length)] for length in PROMPT_LENGTHS]
    report({"status": UNBUILT})
    try:
        model = build(case, folder)
        if not reference_logprobs(model, prompts[0]).isfinite().all():
            raise ValueError("transformers' own logprobs are not finite")
    except Exception as error:
        return failure(UNBUILT, error)
    report({"status": CRASHED})
    try:
        answers = list(engine_logprobs(folder, prompts))
    except EngineError as error:
        return failure(REFUSED if isinstance(error.__cause__, EngineError | None) else OBSCURE, error)
    except Exception as error:
        return failure(CRASHED, error)
    errors = [(got - reference_logprobs(model, tokens)).abs().nan_to_num(torch.inf) for tokens, got in answers]
    prompt = max(error[:-NEW_TOKENS].max().item() for error in errors)
    decode = max(error[-NEW_TOKENS:].max().item() for error in errors)
    result = {"status": MATCHES, "detail": f"prompt {prompt:.1e}, decode {decode:.1e}", "error": max(prompt, decode)}
    if result["error"] > TOLERANCE:
        # The position hints at the cause: 0 is arithmetic, WINDOW is a mask, CHUNK is state lost between steps.
        first = [next(iter((error > TOLERANCE).nonzero().flatten().tolist()), None) for error in errors]
        result |= {"status": WRONG, "detail": f"{result['detail']}, from positions {first}"}
    return result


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
        print(f"{case:32} {result['status']:30} {result['detail']}", flush=True)
        if args.json:
            versions = {"transformers": transformers.__version__, "torch": torch.__version__}
            args.json.write_text(json.dumps(versions | {"results": results}, indent=1) + "\n")
    counts = Counter(result["status"] for result in results.values())
    print(", ".join(f"{count} {status}" for status, count in counts.most_common()))
    return int(bool(counts[WRONG] or counts[CRASHED]))


if __name__ == "__main__":
    sys.exit(main())
