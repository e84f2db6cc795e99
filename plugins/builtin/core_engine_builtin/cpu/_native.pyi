"""The module that csrc/ builds. Arrays are DLPack capsules or NumPy arrays; functions check and return their work."""

from collections.abc import Sequence
from enum import Enum

ISA_NAMES: tuple[str, ...]
MAX_HEAD_DIM: int

class Type(Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    int8 = 3
    fp8_e4m3 = 4

class Number(Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    uint8 = 3
    int8 = 4
    float8_e4m3fn = 5
    float8_e8m0fnu = 6
    low_nibble = 7
    high_nibble = 8

class Activation(Enum):
    silu = 0
    gelu = 1
    gelu_tanh = 2
    identity = 3
    sigmoid = 4
    relu = 5

class Isa:
    @property
    def name(self) -> str: ...

class Crew:
    def __init__(self, threads: int, node: int, cpus: Sequence[int], order: Sequence[int], /) -> None: ...

class ThreadPlan:
    def __init__(self, crews: Sequence[Crew], /) -> None: ...

class Recording:
    def extend(self, more: Recording, /) -> None: ...
    def run(self, threads: ThreadPlan, /) -> None: ...
    def count_tasks(self, threads: ThreadPlan, /) -> list[int]:
        """Runs, and returns how many tasks each loop had."""

class Matrix:
    @property
    def nbytes(self) -> int: ...

class DenseMatrix(Matrix): ...
class PackedMatrix(Matrix): ...

class Layer:
    def __init__(self, weight: Matrix, gate: Matrix | None = None) -> None: ...

class Clamp:
    def __init__(self, limit: float, alpha: float) -> None: ...

class Experts:
    def __init__(
        self,
        gates: Sequence[Layer],
        ups: Sequence[Layer],
        downs: Sequence[Layer],
        activation: Activation,
        clamp: Clamp | None = None,
    ) -> None: ...

class Packer:
    def __init__(self, isa: Isa, exact: bool, /) -> None: ...
    def dense(self, weight: object, bias: object, threads: ThreadPlan) -> DenseMatrix: ...
    def packed(
        self,
        codes: object,
        bits: int,
        groups: object,
        scales: tuple[object, Number] | None,
        zeros: object,
        code_book: object,
        floats: bool,
        offsets: tuple[object, Number] | None,
        super_groups: object,
        super_scales: tuple[object, Number] | None,
        super_offsets: tuple[object, Number] | None,
        bias: object,
        threads: ThreadPlan,
    ) -> PackedMatrix: ...

class KvCache:
    def copy_blocks(self, sources: object, targets: object, /) -> None: ...

class Attention:
    def __init__(
        self,
        isa: Isa,
        type: Type,
        heads: int,
        kv_heads: int,
        head_dim: int,
        block_size: int,
        window: int,
        scale: float,
        cap: float,
    ) -> None: ...
    def bytes_per_block(self) -> int: ...
    def allocate(self, blocks: int, /) -> KvCache: ...
    def plan(
        self, query_starts: object, lengths: object, tables: object, slots: object, last_visible: object = None
    ) -> None: ...

def supported_isas() -> list[Isa]: ...
def openmp_places() -> list[list[int]]: ...
def release_threads() -> None: ...
def linear(layer: Layer, activation: Activation, x: object, out: object, /) -> Recording: ...
def route(
    isa: Isa,
    logits: object,
    chosen: object,
    shares: object,
    renormalize: bool,
    sigmoid: bool,
    groups: int,
    top_groups: int,
    bias: object,
    scales: object,
) -> Recording: ...
def mixture(experts: Experts, x: object, chosen: object, shares: object, out: object, /) -> Recording: ...
def embed(table: Matrix, token_ids: object, out: object, /) -> Recording: ...
def rms_norm(isa: Isa, x: object, weight: object, eps: float, out: object, /) -> Recording: ...
def add_rms_norm(isa: Isa, x: object, residual: object, weight: object, eps: float, out: object, /) -> Recording: ...
def layer_norm(
    isa: Isa, x: object, addend: object, weight: object, bias: object, eps: float, out: object
) -> Recording: ...
def rotary(isa: Isa, query: object, key: object, positions: object, cos_sin: object, /) -> Recording: ...
def gated_activation(isa: Isa, gate: object, up: object, activation: Activation, out: object, /) -> Recording: ...
def scale_add(isa: Isa, x: object, factor: float, addend: object, out: object) -> Recording: ...
def soft_cap(isa: Isa, x: object, cap: float, /) -> Recording: ...
def add_low_rank(isa: Isa, x: object, *slots_down_up_ranks_widths_out: object) -> Recording: ...
def add_low_rank_rows(isa: Isa, token_ids: object, *slots_down_up_ranks_widths_out: object) -> Recording: ...
def convolve(isa: Isa, x: object, weight: object, bias: object, silu: bool, *state_rows_out: object) -> Recording: ...
def gated_delta_rule(isa: Isa, /, *arrays: object) -> Recording: ...
def selective_scan(isa: Isa, /, *arrays_then_limits: object) -> Recording: ...
def sample(isa: Isa, logits: object, settings: object, tokens: object, finite: object, /) -> Recording: ...
def attend(
    attention: Attention, cache: KvCache, query: object, key: object, value: object, out: object, sinks: object = None
) -> Recording: ...
