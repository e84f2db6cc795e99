"""torch's operators as the card would take them: each is checked, counted, and then run or recorded."""

from functools import cache

import torch
from torch import Tag, Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from tests.card import copies
from tests.card.fault import Fault
from tests.card.memory import block_of, is_pinned, replaced, tensors_in
from tests.card.state import CARD

aten = torch.ops.aten
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Operators(TorchDispatchMode):
    """In force during one call of torch. `place` is its `device` argument: "cuda", "cpu" or None."""

    def __init__(self, place):
        super().__init__()
        self._place = place

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # skipping it would import it, which takes seconds

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _is_composite(operator):
            with self:
                return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if _is_view(operator):
            return operator(*args, **kwargs)
        operands = tensors_in((args, kwargs))
        on_host = [tensor for tensor in operands if block_of(tensor) is None]
        if operator is aten.copy_.default and len(on_host) == 1:
            return copies.across(*args[:2], non_blocking=args[2:] == (True,))
        if _is_factory(operator) and (self._place or not operands):  # it takes no more than a shape from an operand
            return operator(*args, **kwargs) if self._place == "cpu" else _run(operator, args, kwargs)
        if len(on_host) == len(operands):
            for tensor in filter(is_pinned, on_host):
                copies.require_arrived(tensor)
            return operator(*args, **kwargs)
        _check_devices(operator, args, kwargs, on_host)
        if _waits(operator, args, kwargs):
            CARD.stream.synchronize(str(operator))
        return _run(operator, args, kwargs)


def _run(operator, args, kwargs):
    if kwargs.get("generator") is not None:
        raise Fault(f"{operator} on the card was given a generator of the wrong device")
    if operator.overloadpacket in ALLOCATIONS:
        result = operator(*args, **kwargs)
        CARD.claim(result)
        CARD.fresh(result.untyped_storage())
        if not CARD.computing and result.dtype == torch.int32:
            result.fill_(1)  # a valid token, and the sampler's word for "finite"
        return result
    if not CARD.recording:
        CARD.counts.update(launches=1, kernels=1)
        if not CARD.computing and operator in (aten.mm.out, aten.addmm.out):
            return kwargs["out"]
        return _claimed(operator(*args, **kwargs))
    if written := _written(operator, args, kwargs):
        if any(tensor.numel() == 0 for tensor in written) and any(map(Tensor.numel, tensors_in(args))):
            raise Fault(f"an allocation inside a capture would outlive it: {operator} resizes its output")
        CARD.launch(operator, *args, **kwargs)
        return written[0] if len(written) == 1 else tuple(written)
    on_meta = replaced(kwargs, Tensor, _shape_only) | ({"device": "meta"} if _is_factory(operator) else {})
    shapes = operator(*replaced(args, Tensor, _shape_only), **on_meta)
    result = _claimed(replaced(shapes, Tensor, lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype)))
    CARD.launch(_compute_into, tensors_in(result), operator, args, kwargs)
    return result


def _compute_into(outputs, operator, args, kwargs):
    for output, value in zip(outputs, tensors_in(operator(*args, **kwargs)), strict=True):
        output.copy_(value)


def _claimed(result):
    for tensor in tensors_in(result):
        if block_of(tensor) is None:
            CARD.claim(tensor)
    return result


def _shape_only(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _check_devices(operator, args, kwargs, on_host):
    """The host may supply scalars, and the indices into a tensor of the card's."""
    indices = tensors_in(args[1]) if operator.overloadpacket in INDEXING and block_of(args[0]) else []
    written = _written(operator, args, kwargs)
    for tensor in on_host:
        if any(tensor is one for one in written) or (tensor.dim() and not any(tensor is one for one in indices)):
            raise Fault(f"{operator} was given a tensor on the wrong device: the host's {list(tensor.shape)}")


def _waits(operator, args, kwargs):
    """For a value or a shape that only the card knows, or for a copy of what the host supplied."""
    if operator.overloadpacket in INDEXING:
        indices, values = tensors_in(args[1]), tensors_in(args[2:])
        masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
        fills_a_mask = len(masks) == len(indices) == 1 and values and block_of(values[0]) is None
        return not all(map(block_of, indices)) or (not fills_a_mask and (masks or not all(map(block_of, values))))
    told_its_shape = kwargs.get("output_size") is not None
    return not told_its_shape and not {Tag.data_dependent_output, Tag.dynamic_output_shape}.isdisjoint(operator.tags)


def _written(operator, args, kwargs):
    arguments = operator._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return tensors_in([given.get(argument.name) for argument in arguments if argument.is_write])


@cache
def _is_composite(operator):
    has_kernel = operator.has_kernel_for_dispatch_key
    return has_kernel(DispatchKey.CompositeImplicitAutograd) and not has_kernel(DispatchKey.CPU)


@cache
def _is_view(operator):
    return operator.is_view or Tag.inplace_view in operator.tags or operator is aten._unsafe_view.default


@cache
def _is_factory(operator):
    return operator is not aten._to_copy.default and any(a.name == "device" for a in operator._schema.arguments)
