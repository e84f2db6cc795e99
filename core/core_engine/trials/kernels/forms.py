"""The ways in which a weight can be stored, and random weights of each."""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from core_engine.contracts.packed import FloatCode, PackedWeight
from core_engine.trials.tensors import normal, torch_dtype


@dataclass(frozen=True, kw_only=True)
class Form:
    """Dense unless it has `bits`."""

    bits: int | None = None
    group_size: int | None = 32
    """None is one group for all inputs."""
    scales: str = "float16"
    """The type of the offsets too."""
    code_book: bool = False
    floats: FloatCode | None = None
    symmetric: bool = False
    """Every zero is the middle code."""
    offsets: bool = False
    super_group: int | None = None
    """How many groups share a scale of the second level."""
    super_scales: str = "float16"
    act_order: bool = False
    shard: bool = False
    """Cut from a larger weight along both axes, which leaves partial and uneven groups."""
    empty_groups: bool = False
    transposed: bool = False

    def __repr__(self) -> str:
        stated = [f"{one.name}={value!r}" for one in fields(self) if (value := getattr(self, one.name)) != one.default]
        return f"Form({', '.join(stated)})" if stated else "dense"

    @property
    def features(self) -> frozenset[str]:
        return frozenset() if self.bits is None else random_weight(1, 1, self, torch.Generator()).features


ONE_SUPER_GROUP = 2**20
DENSE = Form()
K_QUANT = Form(bits=4, scales="uint8", offsets=True, super_group=8)
SIX_BITS = Form(bits=6, group_size=16, scales="int8", symmetric=True, super_group=16)
FP8 = Form(bits=8, floats="e4m3", group_size=128, scales="float32")
MXFP4 = Form(bits=4, floats="e2m1", scales="float8_e8m0fnu")
NVFP4 = Form(
    bits=4, floats="e2m1", group_size=16, scales="float8_e4m3fn", super_group=ONE_SUPER_GROUP, super_scales="float32"
)


def form_of(weight: PackedWeight) -> Form:
    def size(groups: Tensor) -> int:
        return int(groups.bincount().max())

    def name(part: Tensor) -> str:
        return str(part.dtype).removeprefix("torch.")

    zeros, supers = weight.zeros, weight.super_scales
    form = Form(
        bits=weight.bits,
        group_size=None if weight.scales.shape[1] == 1 else size(weight.groups),
        scales=name(weight.scales),
        code_book=weight.code_book is not None,
        floats=weight.floats,
        symmetric=zeros is not None and bool((zeros == 2 ** (weight.bits - 1)).all()),
        offsets=weight.offsets is not None,
        act_order=bool((weight.groups.diff() < 0).any()),
    )
    if supers is None or weight.super_groups is None:
        return form
    count = ONE_SUPER_GROUP if supers.shape[1] == 1 else size(weight.super_groups)
    return replace(form, super_group=count, super_scales=name(supers))


def random_weight(outputs: int, inputs: int, form: Form, generator: torch.Generator) -> PackedWeight:
    """Its products with normal inputs are about as large as those."""
    bits = form.bits or 8
    count = 2**bits

    def integers(*shape: int) -> Tensor:
        return torch.randint(count, shape, generator=generator, dtype=torch.uint8)

    def about_one(*shape: int) -> Tensor:
        return 0.5 + torch.rand(shape, generator=generator, dtype=torch.float32)

    groups = torch.arange(inputs) // (form.group_size or inputs)
    if form.act_order:
        groups = groups[torch.randperm(inputs, generator=generator)]
    if form.empty_groups:
        groups = 2 * groups + 1
    shape = outputs, int(groups.max()) + 1 + form.empty_groups
    weight = PackedWeight(codes=integers(outputs, inputs), bits=bits, scales=about_one(*shape), groups=groups.int())
    if form.floats:
        weight = replace(weight, floats=form.floats)
    elif form.code_book:
        weight = replace(weight, code_book=(normal(generator, count) / 2).tanh())
    elif form.symmetric:
        weight = replace(weight, zeros=torch.tensor(count // 2, dtype=torch.uint8).expand(shape))
    elif not form.offsets:
        weight = replace(weight, zeros=integers(*shape))
    if (levels := weight.levels()) is not None and form.floats:
        weight.codes.masked_fill_(levels[weight.codes.int()] == 0, 0)  # some are not finite
    span = count if levels is None else float(levels.abs().max())

    def stored(size: float) -> tuple[Tensor, Tensor | None]:
        """Scales or offsets of about this size, with their second level."""
        dtype, values = torch_dtype(form.scales), about_one(*shape)
        if form.super_group is None:
            return (values * size).to(dtype), None
        if dtype == torch.int8:
            values *= normal(generator, *shape).sign()
        factors = about_one(outputs, -(-shape[1] // form.super_group)) * size / 40
        return (values * 40).to(dtype), factors.to(torch_dtype(form.super_scales))

    scales, super_scales = stored(2 * inputs**-0.5 / span)
    offsets, super_offsets = stored(-(inputs**-0.5)) if form.offsets else (None, None)
    super_groups = None if form.super_group is None else (torch.arange(shape[1]) // form.super_group).int()
    return replace(
        weight,
        scales=scales,
        offsets=offsets,
        super_groups=super_groups,
        super_scales=super_scales,
        super_offsets=super_offsets,
    )
