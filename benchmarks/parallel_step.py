"""What an executor adds to a step: the round trip of a real decode step to a worker that computes nothing.

python -m benchmarks.parallel_step --executor mp
"""

import argparse
import statistics
import time
from contextlib import closing

import numpy as np
from core_engine.contracts.step import Draw, DrawSettings
from core_engine.plugin import DeviceSpec, ExecutorSpec, Step, StepResult, WorkerSpec
from core_engine.registry import discover


class IdleRunner:
    def __init__(self, spec: WorkerSpec) -> None:
        self._draws = 0

    def launch(self, *, step: Step) -> None:
        self._draws = len(step.draws)

    def finish(self) -> StepResult:
        return StepResult(token_ids=list(range(self._draws)))

    def close(self) -> None:
        pass


def decode_step(sequences: int, length: int = 512) -> Step:
    ones = np.ones(sequences, np.int32)
    return Step(
        token_ids=ones,
        positions=ones * (length - 1),
        query_starts=np.arange(sequences + 1, dtype=np.int32),
        sequence_lengths=ones * length,
        block_tables=(np.ones((sequences, length // 16), np.int32),),
        draws=[Draw(row=row, settings=DrawSettings(temperature=0.7), uniform=0.5) for row in range(sequences)],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--executor", default="mp", help="ray joins a running cluster or starts a private one")
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()

    with closing(discover().load("executor", args.executor)(spec=ExecutorSpec(device_type="cpu"))) as executor:
        executor.start(worker=WorkerSpec(device=DeviceSpec(dtype="float32"), setup=None), build=IdleRunner)
        for sequences in args.sequences:
            step, samples = decode_step(sequences), []
            for _ in range(args.steps):
                start = time.perf_counter()
                executor.submit(step=step)
                executor.collect()
                samples.append(1000 * (time.perf_counter() - start))
            median, slow = statistics.median(samples), statistics.quantiles(samples, n=100)[98]
            print(f"{args.executor}, {sequences} sequences: {median:.3f} ms a step (99th percentile {slow:.3f} ms)")


if __name__ == "__main__":
    from benchmarks import parallel_step  # Workers cannot unpickle what `__main__` defines.

    parallel_step.main()
