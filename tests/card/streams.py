"""Streams and events. Kernels run at once, and a copy to or from pinned memory ends as late as it legally can."""

import torch

from tests.card.fault import Fault


class Stream:
    def __init__(self, card):
        self._card = card

    def in_flight(self):
        return [copy for copy in self._card.in_flight if copy.stream is self]

    def synchronize(self, reason="Stream.synchronize"):
        self._card.wait(reason, self.in_flight())


class Event:
    def __init__(self, card):
        self._card, self._copies = card, []

    def record(self, stream=None):
        self._copies = (stream or self._card.stream).in_flight()

    def synchronize(self):
        self._card.wait("Event.synchronize", self._copies)


class Upload:
    """It holds its source, as torch's allocator of pinned memory does: dropping a buffer is safe, writing it is not."""

    def __init__(self, stream, source):
        self.stream, self._source, self._sent = stream, source, _bytes(source).clone()

    def finish(self):
        if not _bytes(self._source).equal(self._sent):
            raise Fault("a pinned buffer was written again before the card had read it")


class Download:
    """Until it ends the target holds NaN or -1, for readers that go around torch."""

    def __init__(self, stream, target, source):
        self.stream, self.target, self._values = stream, target, torch.empty_like(target).copy_(source)
        target.copy_(torch.full((target.element_size(),), 255, dtype=torch.uint8).view(target.dtype)[0])

    def finish(self):
        self.target.copy_(self._values)

    def overlaps(self, tensor):
        (start, stop), (other_start, other_stop) = _extent(self.target), _extent(tensor)
        return start < other_stop and other_start < stop


def _bytes(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1 if tensor.numel() else 0) * tensor.element_size()
