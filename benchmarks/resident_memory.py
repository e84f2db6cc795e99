"""What loading a checkpoint and generating adds to a process's resident memory, against the size of its files.

python -m benchmarks.resident_memory FOLDER...

Each is measured in a new process that has already run a tiny model, so that the libraries are not counted. The
buffers of a step and a cache of 64 tokens are.
"""

import argparse
import multiprocessing
import tempfile
from pathlib import Path

import psutil
from core_engine import LLM, SamplingParams

from tests.tiny import tiny_checkpoint


def resident_with(folder: Path) -> int:
    with LLM(str(folder), max_model_len=64, max_num_batched_tokens=64, num_gpu_blocks_override=5) as llm:
        llm.generate("The capital of France is", SamplingParams(max_tokens=8), use_tqdm=False)
        return int(psutil.Process().memory_info().rss)


def report(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        before = resident_with(tiny_checkpoint(scratch))
    added, size = resident_with(folder) - before, sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    print(f"| {folder} | {size / 1e6:.0f} | {added / 1e6:.0f} | {added / size:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    print("| model | files, MB | resident, MB | ratio |\n|---|---|---|---|", flush=True)
    for folder in parser.parse_args().folders:
        process = multiprocessing.get_context("spawn").Process(target=report, args=(folder,))
        process.start()
        process.join()


if __name__ == "__main__":
    main()
