"""GPTQ's layout: little-endian bit streams in int32, along the inputs in `qweight` and the outputs in `qzeros`."""

from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

import torch
from core_engine.plugin import (
    ConfigError,
    PackedWeight,
    QuantizationMethod,
    QuantizationSpec,
    QuantizedSample,
    StoredLinear,
    WriteJob,
)
from torch import Tensor
from torch.nn.functional import pad

from engine_gptq import with_auto_gptq, with_gptqmodel
from engine_gptq.settings import Settings

PARTS = ("qweight", "qzeros", "scales", "g_idx")
# What gptqmodel before 7 subtracts from each three words of 3-bit zero points. It is not 1 from each.
OLD_3_BIT_OFFSETS = (0x24924924, 0x92492492, 0x49249249)


class Gptq(QuantizationMethod):
    def __init__(self, *, spec: QuantizationSpec) -> None:
        super().__init__(spec=spec)
        self._settings = Settings(spec.settings)

    @classmethod
    def unsupported(cls, *, spec: QuantizationSpec) -> list[str]:
        return Settings(spec.settings).problems()

    def read(self, *, layer: StoredLinear) -> PackedWeight | None:
        if not any(part in layer.tensors for part in PARTS):
            return None
        inputs, outputs = layer.in_features, layer.out_features
        bits_by_shape = {(words(inputs, bits), outputs): bits for bits in self._settings.values("bits")}
        qweight, bits = one_of(layer, "qweight", "int32", bits_by_shape)
        sizes = [inputs if size == -1 else size for size in self._settings.values("group_size")]
        scales, size = one_of(layer, "scales", "float", {(-(-inputs // size), outputs): size for size in sizes})
        return PackedWeight(
            codes=unpack(qweight.T, bits)[:, :inputs],
            bits=bits,
            scales=scales.T,
            zeros=self._zeros(layer, bits, len(scales)).T,
            groups=self._groups(layer, size, len(scales)),
        )

    def _zeros(self, layer: StoredLinear, bits: int, groups: int) -> Tensor:
        settings, outputs, top = self._settings, layer.out_features, 2**bits - 1
        stored = layer.tensor("qzeros", shape=(groups, words(outputs, bits)), dtype="int32")
        major = settings.gptqmodel_major
        if settings.layout == "gptq_v2":
            zeros = unpack(stored, bits)
        elif major is not None and bits != 3:
            # Version 1 stores z - 1. gptqmodel subtracts from whole words, so a zero borrows from its neighbour.
            zeros = unpack(stored + (2**32 - 1) // top, bits)
        elif major is not None and major < 7:
            offsets = torch.tensor(OLD_3_BIT_OFFSETS)[torch.arange(stored.shape[1]) % 3]
            zeros = unpack((stored + offsets).int(), bits)
        else:
            zeros = (unpack(stored, bits) + 1) & top
        zeros = zeros[:, :outputs]

        # Symmetric zero points lie in the middle, which gives away a file that is not of the version it claims.
        offset = zeros.int() - 2 ** (bits - 1)
        if all(settings.values("sym")) and ((offset.abs() == 1).all() or (major is not None and offset.any())):
            raise ConfigError(
                f"{layer.name}.qzeros does not hold the zero points of a symmetric {settings.layout!r} checkpoint\n"
                "  fix: check `checkpoint_format` (gptq or gptq_v2) and `sym` against the checkpoint's source"
            )
        return zeros

    def _groups(self, layer: StoredLinear, size: int, count: int) -> Tensor:
        if "g_idx" not in layer.tensors and (count == 1 or not any(self._settings.values("desc_act"))):
            return torch.arange(layer.in_features, dtype=torch.int32) // size
        groups = layer.tensor("g_idx", shape=(layer.in_features,))
        used = groups.unique()
        if groups.is_floating_point() or used.tolist() != list(range(count)):
            raise ConfigError(
                f"{layer.name}.g_idx names {len(used)} groups from {used[0]} to {used[-1]}, and the layer has "
                f"{count}, from 0\n  fix: download the checkpoint again, or quantize the model again"
            )
        return groups.int()

    @classmethod
    def samples(cls) -> Iterable[QuantizedSample]:
        return QuantizedSample.stored_in(Path(__file__).with_name("samples.safetensors"))

    @classmethod
    def write(cls, *, job: WriteJob) -> None:
        writer = with_gptqmodel if find_spec("gptqmodel") else with_auto_gptq
        writer.write_checkpoint(job)


def words(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def one_of(layer: StoredLinear, part: str, dtype: str, settings: dict[tuple[int, int], int]) -> tuple[Tensor, int]:
    """A tensor, and the setting that its shape stands for."""
    tensor = layer.tensor(part, dtype=dtype)
    for shape, setting in settings.items():
        if tensor.shape == shape:
            return tensor, setting
    raise ConfigError(
        f"{layer.name}.{part} has shape {list(tensor.shape)}, and the checkpoint's settings need "
        f"{' or '.join(str(list(shape)) for shape in settings)}\n"
        "  fix: download the checkpoint again, or check `bits` and `group_size` against its source"
    )


def unpack(streams: Tensor, bits: int) -> Tensor:
    """From an int32 bit stream a row to one code a byte."""
    data = streams.contiguous().flatten().view(torch.uint8).view(len(streams), -1)
    if bits == 8:
        return data
    if bits == 4:
        pairs = data.to(torch.int16)
        return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    octets = pad(data, (0, -data.shape[1] % bits)).unflatten(1, (-1, bits))  # eight codes fill `bits` bytes
    joined = pad(octets, (0, 4 - bits)).view(torch.int32)[..., 0]
    codes = torch.empty(*joined.shape, 8, dtype=torch.uint8)
    for index in range(8):
        codes[..., index] = joined >> bits * index
    return codes.bitwise_and_(2**bits - 1).flatten(1)
