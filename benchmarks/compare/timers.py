"""The two ways to time an engine: in a worker process of ours, or by a llama-bench."""

import json
import random
import subprocess
import sys
from pathlib import Path

from benchmarks.compare.engines import threads
from benchmarks.compare.workloads import Workload


class Worker:
    def __init__(self, engine: str, python: list[str], model: Path, log: Path) -> None:
        self.engine, self.log = engine, log
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                [*python, "-m", "benchmarks.compare.worker", engine, model],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        for warming in Workload(1, 32, 3), Workload(8, 8, 3):
            self.seconds(warming.prompts(random.Random(0)), warming.new)

    def generate(self, prompts: list[list[int]], new: int) -> tuple[list[list[int]], float]:
        print(json.dumps([prompts, new]), file=self.process.stdin, flush=True)
        reply = self.process.stdout and self.process.stdout.readline()
        if not reply:
            sys.exit(f"{self.log.read_text()[-2000:]}\n{self.engine} stopped; all its output is in {self.log}")
        tokens, seconds = json.loads(reply)
        if [len(row) for row in tokens] != [new] * len(prompts):
            sys.exit(f"{self.engine} did not return {new} tokens for each of {len(prompts)} prompts")
        return tokens, seconds

    def seconds(self, prompts: list[list[int]], new: int) -> float:
        return self.generate(prompts, new)[1]

    def rate(self, workload: Workload, rng: random.Random) -> float | None:
        prompts = workload.prompts(rng)
        if not workload.decodes:
            return workload.counted / self.seconds(prompts, workload.new)
        self.seconds(prompts, 1)  # so that the next two find the same in the cache
        return workload.counted / (self.seconds(prompts, workload.new) - self.seconds(prompts, 1))

    def close(self) -> None:
        self.process.communicate()


class LlamaBench:
    """It runs one sequence at a time, so it has no rate for a batch."""

    def __init__(self, program: Path, model: Path) -> None:
        self.command = [str(program.absolute()), "-m", str(model), "-t", str(threads()), "-r", "1", "-o", "json"]

    def rate(self, workload: Workload, rng: random.Random) -> float | None:
        if workload.sequences > 1:
            return None
        prompt, new = (0, workload.counted) if workload.decodes else (workload.counted, 0)
        ran = subprocess.run([*self.command, "-p", str(prompt), "-n", str(new)], capture_output=True, text=True)
        if ran.returncode:
            sys.exit(f"{ran.stderr[-2000:]}\n{self.command[0]} failed")
        return float(json.loads(ran.stdout)[0]["avg_ts"])

    def close(self) -> None:
        pass
