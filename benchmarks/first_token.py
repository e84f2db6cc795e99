"""Seconds from the command line to the first token, beside a plain transformers script."""

import argparse
import os
import statistics
import subprocess
import sys
import time

PROMPT = "The capital of France is"
TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
ids = model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), max_new_tokens=1, do_sample=False)
print(tokenizer.decode(ids[0, -1:]), flush=True)
"""


def seconds_to_output(command: list[str]) -> float:
    start = time.perf_counter()
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=offline) as process:
        if not (process.stdout and process.stdout.readline()):
            raise SystemExit("no token came; download the model first")
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    commands = {
        "core-engine": ["-m", "core_engine", "generate", model, PROMPT, "--temperature=0", "--max-tokens=1"],
        "transformers": ["-c", TRANSFORMERS, model, PROMPT],
    }
    rounds = [[seconds_to_output([sys.executable, *words]) for words in commands.values()] for _ in range(3)]
    for name, samples in zip(commands, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(samples):.2f} s")


if __name__ == "__main__":
    main()
