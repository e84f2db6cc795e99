"""How one of a checkpoint's groups of layers has its weights quantized."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from core_engine.plugin import StoredLinear

STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
_READ = ("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "actorder", "dynamic")
# These say how the numbers were found, or what the tensors show anyway.
_UNUSED = ("observer", "observer_kwargs", "scale_dtype", "zp_dtype")


@dataclass(frozen=True, kw_only=True)
class Scheme:
    bits: int
    floats: bool
    symmetric: bool
    rows: int | None
    """The outputs that share a scale. None is all."""
    columns: int | None
    """The inputs that share one."""
    scattered: bool
    """Act-order: a tensor says which group each input is in."""

    def block(self, layer: StoredLinear) -> tuple[int, int]:
        return self.rows or layer.out_features, self.columns or layer.in_features


def parse(stated: Mapping[str, Any]) -> Scheme:
    """From a group's `weights`. Raises ValueError with what cannot be read."""
    if unknown := [key for key, value in stated.items() if value is not None and key not in (*_READ, *_UNUSED)]:
        raise ValueError(f"the setting {unknown[0]}, which is not applied")
    if stated.get("dynamic"):
        raise ValueError("dynamic weights, whose scales are not stored")
    kind, bits = str(stated.get("type", "int")).lower(), stated.get("num_bits", 8)
    if not isinstance(bits, int) or bits not in {"int": range(2, 9), "float": (4, 8)}.get(kind, ()):
        raise ValueError(f"weights of type {kind!r} in {bits!r} bits; int in 2 to 8 and float in 4 or 8 are read")
    rows, columns = _sharing(stated)
    scheme = Scheme(
        bits=bits,
        floats=kind == "float",
        symmetric=bool(stated.get("symmetric", True)),
        rows=rows,
        columns=columns,
        scattered=str(stated.get("actorder")).lower() in ("group", "dynamic", "true"),
    )
    if scheme.floats and not scheme.symmetric:
        raise ValueError("floats that are not symmetric")
    if scheme.floats and bits == 4 and (rows, columns) not in ((1, 16), (1, 32)):
        raise ValueError("4-bit floats whose group_size is neither 16 (NVFP4) nor 32 (MXFP4)")
    return scheme


def _sharing(stated: Mapping[str, Any]) -> tuple[int | None, int | None]:
    size = stated.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = str(stated.get("strategy") or implied).lower()
    if strategy not in STRATEGIES:
        raise ValueError(f"the strategy {strategy!r}; {', '.join(STRATEGIES)} are read")
    if strategy in ("tensor", "channel"):
        return None if strategy == "tensor" else 1, None
    key, block = (
        ("block_structure", stated.get("block_structure")) if strategy == "block" else ("group_size", [1, size])
    )
    if isinstance(block, str):  # as "128x128"
        block = [side.isdecimal() and int(side) for side in block.split("x")]
    if not isinstance(block, list | tuple) or len(block) != 2 or not all(isinstance(n, int) and n > 0 for n in block):
        raise ValueError(f"a {key} of {stated.get(key)!r}, which does not suit the strategy {strategy!r}")
    return block[0], block[1]
