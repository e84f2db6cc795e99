"""The very same GGUF files here and in llama.cpp, through a llama-cpp-python that was built for this processor.

python -m benchmarks.against_llama_cpp perplexity|start FILE...
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from core_engine import LLM
from llama_cpp import Llama

from benchmarks.perplexity import WINDOW, perplexity, prose

WINDOWS = 8
THREADS = len(os.sched_getaffinity(0))
START = """
import psutil, sys, time
from core_engine import LLM, SamplingParams
llm = LLM(sys.argv[1], max_model_len=64, kv_cache_memory_bytes=1 << 27)
llm.generate("Hello", SamplingParams(max_tokens=1), use_tqdm=False)
print(time.time(), psutil.Process().memory_info().rss)
"""


def perplexities(file: Path) -> list[str]:
    ours = []
    for dtype in "float32", "auto":
        with LLM(str(file), dtype=dtype, max_model_len=2 * WINDOW) as llm:
            ids = llm.get_tokenizer().encode(prose(), verbose=False)
            windows = [ids[start : start + WINDOW] for start in range(0, WINDOWS * WINDOW, WINDOW)]
            ours.append(perplexity(llm, windows))
    peer, losses = Llama(str(file), n_ctx=WINDOW, n_threads_batch=THREADS, logits_all=True, verbose=False), []
    for window in windows:
        peer.reset()
        peer.eval(window)
        logits = torch.from_numpy(peer.scores[: WINDOW - 1])
        losses.append(float(torch.nn.functional.cross_entropy(logits, torch.tensor(window[1:]))))
    (exact, fast), theirs = ours, math.exp(statistics.mean(losses))
    return [f"{exact:.3f}", f"{fast:.3f} ({fast / exact - 1:+.2%})", f"{theirs:.3f} ({theirs / exact - 1:+.2%})"]


def start(file: Path) -> list[str]:
    """Of a new process, from its launch. The file should be in the page cache."""
    began = time.time()
    ended, resident = map(float, subprocess.check_output([sys.executable, "-c", START, file]).split())
    return [f"{ended - began:.1f} s", f"{file.stat().st_size / 1e6:,.0f} MB", f"{resident / 1e6:,.0f} MB"]


def main() -> None:
    tables = {
        "perplexity": (perplexities, ["float32", "fast path", "llama.cpp"]),
        "start": (start, ["first token", "file", "resident"]),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    args = parser.parse_args()
    measure, columns = tables[args.table]
    print(f"| model | {' | '.join(columns)} |\n|---{'|---' * len(columns)}|")
    for file in args.files:
        print(f"| {file.stem} | {' | '.join(measure(file))} |", flush=True)


if __name__ == "__main__":
    main()
