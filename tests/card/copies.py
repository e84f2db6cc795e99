"""Copies between the host and the card. Only one with pinned memory that says `non_blocking` does not wait."""

from tests.card.fault import Fault
from tests.card.memory import block_of, is_pinned
from tests.card.state import CARD
from tests.card.streams import Download, Upload


def across(target, source, non_blocking):
    upward = block_of(target) is not None
    pinned = is_pinned(source if upward else target)
    if pinned and non_blocking:
        CARD.launch(_upload if upward else _download, target, source)
    else:
        CARD.stream.synchronize(f"a {'blocking copy' if pinned else 'copy with pageable memory'}")
        CARD.launch(target.copy_, source)
    return target


def require_arrived(tensor):
    if any(isinstance(copy, Download) and copy.overlaps(tensor) for copy in CARD.in_flight):
        raise Fault("a pinned buffer was used before the card had written it")


def _upload(target, source):
    target.copy_(source)
    CARD.in_flight.append(Upload(CARD.stream, source))


def _download(target, source):
    require_arrived(target)
    CARD.in_flight.append(Download(CARD.stream, target, source))
