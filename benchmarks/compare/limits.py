"""The tokens a second that this machine's bandwidth and arithmetic allow, as limits.c measures them."""

import json
import math
import subprocess
from pathlib import Path
from typing import NamedTuple

import gguf
from transformers import AutoConfig

from benchmarks.compare.workloads import Workload

HELD_BYTES = 12.2 / 8
"""Of a 16-bit weight, as core-engine holds it."""


class Peaks(NamedTuple):
    """Bytes and operations a second."""

    memory: float
    floats: float
    int8: float

    def __str__(self) -> str:
        return f"{self.memory / 1e9:.0f} GB/s; {self.floats / 1e9:.0f} Gop/s in floats, {self.int8 / 1e9:.0f} in int8"

    @property
    def sixteen_bits(self) -> float:
        """Integers of 16 bits go at half the rate of bytes."""
        return max(self.floats, self.int8 / 2)


class Machine:
    def __init__(self, cache: Path) -> None:
        self.program, source = cache / "limits", Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-O2", "-march=native", "-fopenmp", source, "-o", self.program], check=True)

    def peaks(self) -> Peaks:
        """Measures afresh, as a shared host's limits move by the minute."""
        report = subprocess.check_output([self.program], text=True)
        rates = {name: float(rate) * 1e9 for name, rate, _ in map(str.split, report.splitlines())}
        return Peaks(rates["memory"], max(rates["float32"], rates.get("bf16", 0)), rates["int8"])


class Matrix(NamedTuple):
    """What one token uses of a weight."""

    weights: float
    bytes: float
    packed: bool

    def arithmetic_seconds(self, peaks: Peaks) -> float:
        return 2 * self.weights / (peaks.int8 if self.packed else peaks.sixteen_bits)


def tensors_of(file: Path) -> dict[str, tuple[str, list[int], int]]:
    """Each one's type, shape and bytes. They are kept, as gguf takes half a minute to get past a large vocabulary."""
    if not (kept := file.with_suffix(".json")).exists():
        tensors = gguf.GGUFReader(file).tensors
        kept.write_text(json.dumps({t.name: (t.tensor_type.name, t.shape.tolist(), t.n_bytes) for t in tensors}))
    return dict(json.loads(kept.read_text()))


class Costs:
    """The least that a model's steps need. Whatever is in doubt is left out, so a share of the limit errs low."""

    def __init__(self, folder: Path, file: Path) -> None:
        self.config = config = AutoConfig.from_pretrained(folder)
        matrices = {name: self._matrix(name, *facts) for name, facts in tensors_of(file).items()}
        self.head = matrices.get("output.weight", matrices["token_embd.weight"])
        self.layers = [matrix for name, matrix in matrices.items() if name.startswith("blk.")]
        # A prompt's earlier tokens need little of the last layer.
        last = f"blk.{config.num_hidden_layers - 1}."
        self.last_layer = [matrix for name, matrix in matrices.items() if name.startswith(last)]

        kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
        reach = {"sliding_attention": getattr(config, "sliding_window", 0), "full_attention": math.inf}
        self.windows = [reach.get(kind, 0) for kind in kinds]
        self.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.state_values = sum(
            config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
            for kind in kinds
            if kind == "linear_attention"
        )

    def _matrix(self, name: str, kind: str, shape: list[int], size: int) -> Matrix:
        share = self.config.num_experts_per_tok / shape[-1] if "_exps." in name else 1
        packed, weights = kind not in ("F32", "F16", "BF16"), math.prod(shape)
        return Matrix(share * weights, share * (size if packed else weights * HELD_BYTES), packed)

    def tokens_a_second(self, workload: Workload, peaks: Peaks) -> float:
        layers, last_layer = (sum(m.arithmetic_seconds(peaks) for m in part) for part in (self.layers, self.last_layer))
        weight_bytes = self.head.bytes + sum(matrix.bytes for matrix in self.layers)

        def keys(position: int, windows: list[float] = self.windows) -> float:
            return sum(min(position + 1, window) for window in windows)

        def mixing_seconds(position: int, windows: list[float] = self.windows) -> float:
            attention = 4 * keys(position, windows) * self.config.num_attention_heads * self.head_dim
            return float(attention / peaks.sixteen_bits + 6 * self.state_values / peaks.floats)

        def step_seconds(position: int) -> float:
            cache_bytes = 4 * keys(position) * self.config.num_key_value_heads * self.head_dim + 4 * self.state_values
            arithmetic = layers + self.head.arithmetic_seconds(peaks) + mixing_seconds(position)
            reading = (weight_bytes + workload.sequences * cache_bytes) / peaks.memory
            return float(max(workload.sequences * arithmetic, reading))

        prompt = sum(layers - last_layer + mixing_seconds(at, self.windows[:-1]) for at in range(workload.prompt))
        steps = sum(step_seconds(workload.prompt + step) for step in range(workload.new - 1))
        return workload.counted / (steps + (0 if workload.decodes else workload.sequences * prompt))
