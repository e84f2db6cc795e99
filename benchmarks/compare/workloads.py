"""What is timed."""

import random
from typing import NamedTuple

OURS, LIMIT = "core_engine", "limit"
"""The names that a workload's rates have beside the peer's."""


class Workload(NamedTuple):
    """With one new token the prompt's tokens are counted, and otherwise the new ones."""

    sequences: int
    prompt: int
    new: int
    rounds: int = 1

    @property
    def decodes(self) -> bool:
        """Whether the prompt's time is taken off."""
        return self.sequences == 1 and self.new > 1

    @property
    def counted(self) -> int:
        return self.sequences * (self.prompt if self.new == 1 else self.new - self.decodes)

    def prompts(self, rng: random.Random) -> list[list[int]]:
        """Fresh ones, so that no cache has seen them."""
        return [rng.choices(range(100, 49_000), k=self.prompt) for _ in range(self.sequences)]


WORKLOADS = {
    "decode": Workload(1, 8, 33, rounds=5),
    "prefill": Workload(1, 512, 1),
    "long": Workload(1, 4000, 1),
    "batch": Workload(8, 32, 32),
}
