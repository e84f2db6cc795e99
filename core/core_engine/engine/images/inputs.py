"""Has the tower's inputs at hand for a step. Those that have left the cache are made again beside the step loop."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from core_engine.contracts.errors import EngineError, RequestError
from core_engine.engine.cache.sequence import Sequence
from core_engine.engine.images.placed import PlacedImage
from core_engine.loaders.files import first_line

ByKey = dict[bytes, Mapping[str, Any]]


class TowerInputs:
    """It makes them for one sequence at a time, since nothing else bounds their memory."""

    def __init__(self) -> None:
        self.wake: Callable[[], None] = lambda: None
        self._thread = ThreadPoolExecutor(1, "core-engine-images")
        self._at_hand: ByKey = {}
        self._making: tuple[Sequence, Future[ByKey]] | None = None

    def gather(self, sequence: Sequence, images: list[PlacedImage]) -> bool:
        """Whether `take` will have them all. If not, the sequence sits out the step."""
        if self._making and not self._making[0].is_cached:  # it has ended, or was preempted
            self._making[1].cancel()
            self._making = None
        made = self._made_for(sequence)
        if made and (not made.done() or made.exception()):
            return False
        found = {image.key: inputs for image in images if (inputs := image.cached_inputs()) is not None}
        found |= made.result() if made else {}
        if not (missing := [image for image in images if image.key not in found]):
            self._at_hand |= found
        elif made or not self._making:
            self._making = sequence, self._thread.submit(lambda: found | {one.key: one.inputs() for one in missing})
            self._making[1].add_done_callback(lambda _: self.wake())
        return not missing

    def take(self, sequences: list[Sequence]) -> ByKey:
        """For the step that runs these."""
        if self._making and self._making[0] in sequences:
            self._making = None
        at_hand, self._at_hand = self._at_hand, {}
        return at_hand

    def error(self, sequence: Sequence) -> EngineError | None:
        made = self._made_for(sequence)
        if error := made and made.done() and made.exception():
            cause = f"{type(error).__name__}: {first_line(error)}"
            return RequestError(f"an image had left the cache, and could not be read again ({cause}); send it again")
        return None

    def clear(self) -> None:
        self._at_hand, self._making = {}, None

    def _made_for(self, sequence: Sequence) -> Future[ByKey] | None:
        return self._making[1] if self._making and self._making[0] is sequence else None
