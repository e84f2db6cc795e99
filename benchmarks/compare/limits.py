"""The tokens a second that this machine's bandwidth and arithmetic allow, as limits.c measures them."""

import subprocess
import sys
from pathlib import Path

from transformers import AutoConfig

HELD_BITS = {16: 12.2, 4: 4.5}
"""For each weight as core-engine holds it, with its share of the tables or scales."""


class Limits:
    def __init__(self, checkpoint: Path, bits: int, avx2: bool, cache: Path) -> None:
        self.bits, self.program = bits, cache / "limits"
        processor = "-march=haswell" if avx2 else "-march=native"
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-O2", processor, "-fopenmp", source, "-o", self.program], check=True)

        config = AutoConfig.from_pretrained(checkpoint)
        attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
        layer = config.hidden_size * (attention + 3 * config.intermediate_size)
        self.layer_weights: int = config.num_hidden_layers * layer
        # The last layer stops at attention for a prompt's earlier tokens.
        last_projections = config.hidden_size * (attention - config.num_attention_heads * config.head_dim)
        self.prompt_weights: int = self.layer_weights - layer + last_projections
        self.head_weights: int = config.vocab_size * config.hidden_size

    def tokens_a_second(self, workload: str) -> float:
        """Measures afresh, as a shared host's limits move by the minute. Attention and its cache are left out."""
        report = subprocess.run([self.program], check=True, capture_output=True, text=True).stdout
        print(f"{workload}, limits: {' '.join(report.split())}", file=sys.stderr)
        peaks = {name: float(rate) * 1e9 for name, rate, _ in map(str.split, report.splitlines())}
        if workload in ("decode", "long"):
            bits_read = self.layer_weights * HELD_BITS[self.bits] + self.head_weights * HELD_BITS[16]
            return peaks["memory"] * 8 / bits_read

        # 16-bit integers go at half the rate of bytes.
        dense_peak = max(peaks["float32"], peaks.get("bf16", 0), peaks["int8"] / 2)
        layer_peak = peaks["int8"] if self.bits == 4 else dense_peak
        prompt_seconds = 2 * self.prompt_weights / layer_peak
        if workload == "prefill":
            return 1 / prompt_seconds
        # A batch counts only its new tokens, and has a token of prompt for each.
        return 1 / (prompt_seconds + 2 * self.layer_weights / layer_peak + 2 * self.head_weights / dense_peak)
