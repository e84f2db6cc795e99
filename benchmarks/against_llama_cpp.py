"""The very same GGUF files here and in llama.cpp, whose llama-bench and llama-perplexity must be on PATH.

python -m benchmarks.against_llama_cpp speed|perplexity|start FILE...
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import NamedTemporaryFile

from core_engine import LLM, SamplingParams

from benchmarks.perplexity import WINDOW, perplexity, prose

PROMPT, NEW_TOKENS, ROUNDS, WINDOWS = 512, 64, 3, 12
THREADS = str(len(os.sched_getaffinity(0)))
START = """
import psutil, sys, time
from core_engine import LLM, SamplingParams
llm = LLM(sys.argv[1], max_model_len=512, kv_cache_memory_bytes=1 << 27)
llm.generate("Hello", SamplingParams(max_tokens=1), use_tqdm=False)
print(time.time(), psutil.Process().memory_info().rss)
"""


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


def speed(file: Path) -> list[str]:
    """Tokens a second, as medians of rounds in which the two take turns."""
    rounds = []
    with LLM(str(file), max_model_len=2 * PROMPT, enable_prefix_caching=False) as llm:

        def rate(prompt: int, new: int) -> float:
            tokens = random.choices(range(1000, 30000), k=prompt)
            params, start = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True), time.perf_counter()
            llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
            return max(prompt, new) / (time.perf_counter() - start)

        rate(32, 4)
        for _ in range(ROUNDS):
            options = ["-m", file, "-p", PROMPT, "-n", NEW_TOKENS, "-t", THREADS, "-r", 1, "-o", "json"]
            prefill, decode = (test["avg_ts"] for test in json.loads(output_of("llama-bench", *options)))
            rounds.append([rate(1, NEW_TOKENS), decode, rate(PROMPT, 1), prefill])
    return [f"{statistics.median(column):.1f}" for column in zip(*rounds, strict=True)]


def perplexities(file: Path) -> list[str]:
    """llama.cpp scores the second half of each window, so all three do."""
    ours = []
    for dtype in "float32", "auto":
        with LLM(str(file), dtype=dtype, max_model_len=2 * WINDOW) as llm:
            ids, bos = llm.get_tokenizer().encode(prose(), verbose=False), llm.get_tokenizer().encode("")
            windows = [bos + ids[start + len(bos) : start + WINDOW] for start in range(0, WINDOWS * WINDOW, WINDOW)]
            ours.append(perplexity(llm, windows, first=WINDOW // 2 + 1))
    with NamedTemporaryFile("w") as text:
        print(prose(), file=text, flush=True)
        options = ["-m", file, "-f", text.name, "-c", WINDOW, "--chunks", WINDOWS, "-t", THREADS, "--no-escape"]
        theirs = float(re.findall(r"\[\d+\]([\d.]+)", output_of("llama-perplexity", *options))[-1])
    exact, fast = ours
    return [f"{exact:.3f}", f"{fast:.3f} ({fast / exact - 1:+.2%})", f"{theirs:.3f} ({theirs / exact - 1:+.2%})"]


def start(file: Path) -> list[str]:
    """Of a new process, from its launch. The file should be in the page cache."""
    began = time.time()
    ended, resident = map(float, output_of(sys.executable, "-c", START, file).split())
    return [f"{ended - began:.1f} s", f"{file.stat().st_size / 1e6:,.0f} MB", f"{resident / 1e6:,.0f} MB"]


def main() -> None:
    tables = {
        "speed": (speed, ["decode", "llama.cpp", "prefill", "llama.cpp"]),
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
