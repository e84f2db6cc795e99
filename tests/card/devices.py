"""Makes torch's Python functions take and give the device "cuda", which a CPU build of torch does not have."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.card import copies
from tests.card.fault import Fault
from tests.card.memory import block_of, is_pinned, pin, tensors_in
from tests.card.operators import Operators
from tests.card.state import CARD

DEVICE = torch.device("cuda:0")
FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
UNTOUCHED = {torch._C._nn._parse_to, Tensor.size, Tensor.stride, Tensor.dim, Tensor.__len__, Tensor.__repr__} | {
    attribute.__get__ for attribute in (Tensor.shape, Tensor.dtype, Tensor.ndim)
}


class Devices(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in UNTOUCHED:
            return function(*args, **kwargs)
        if function in METHODS:
            return METHODS[function](*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            return _pin_memory(function(*args, **kwargs))
        if (place := _place(kwargs.get("device"))) == "cuda":
            kwargs["device"] = "cpu"
        if function in FROM_DATA:
            return _from_data(function, place, args, kwargs)
        if place == "meta" or (place != "cuda" and not any(map(_concerns_the_card, tensors_in((args, kwargs))))):
            return function(*args, **kwargs)
        with Operators(place):
            return function(*args, **kwargs)


def _concerns_the_card(tensor):
    return block_of(tensor) is not None or is_pinned(tensor)


def _place(device):
    if device is None:
        return None
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise Fault(f"a tensor on the wrong device: there is no {device}")
    return device.type


def _device(tensor):
    return DEVICE if block_of(tensor) else tensor.device


def _from_data(function, place, args, kwargs):
    first = args[0] if args else None
    if function in (torch.as_tensor, torch.asarray) and isinstance(first, Tensor):
        return _to(first, place or _device(first), kwargs.get("dtype", first.dtype))
    if place is None and isinstance(first, Tensor):
        place = _device(first).type
    result = function(*args, **kwargs)
    return _to(result, DEVICE, copy=True) if place == "cuda" else result


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (_device(args[0]), args[0].dtype, *args[1:])
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = f"cuda:{kwargs['device']}"
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    source, layout = _device(tensor).type, layout or torch.preserve_format
    target = _place(device) or source
    if "cuda" not in (source, target) or target == "meta":
        return tensor.to(target, dtype or tensor.dtype, copy=copy, memory_format=layout)
    if source == target:
        with Operators(None):
            return tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout)
    with Operators(target):
        result = torch.empty_like(tensor, dtype=dtype, memory_format=layout)
    if target == "cpu" and non_blocking:
        result = _pin_memory(result)
    with Operators(None):
        return result.copy_(tensor, non_blocking)


def _pin_memory(tensor):
    if block_of(tensor):
        raise Fault("pin_memory was given a tensor on the wrong device")
    if is_pinned(tensor):
        return tensor
    CARD.refuse_in_capture("an allocation of pinned memory")
    return pin(tensor.clone())


def _numpy(tensor, *, force=False):
    if block_of(tensor) and not force:
        raise Fault("numpy was given a tensor on the wrong device")
    return _to(tensor, "cpu").numpy(force=force)


def _tolist(tensor):
    if is_pinned(tensor):
        copies.require_arrived(tensor)
    return _to(tensor, "cpu").tolist()


METHODS = {
    Tensor.device.__get__: _device,
    Tensor.is_cuda.__get__: lambda tensor: _device(tensor).type == "cuda",
    Tensor.is_cpu.__get__: lambda tensor: _device(tensor).type == "cpu",
    Tensor.get_device: lambda tensor: 0 if block_of(tensor) else -1,
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.cpu: lambda tensor: _to(tensor, "cpu"),
    Tensor.cuda: lambda tensor, device=DEVICE, non_blocking=False: _to(
        tensor, device=device, non_blocking=non_blocking
    ),
    Tensor.pin_memory: _pin_memory,
    Tensor.is_pinned: is_pinned,
    Tensor.numpy: _numpy,
    Tensor.__array__: lambda tensor, dtype=None: _numpy(tensor).astype(dtype) if dtype else _numpy(tensor),
    Tensor.tolist: _tolist,
}
