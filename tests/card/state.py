"""The one card of this process: its memory, its streams, and a count of what it was asked to do."""

import threading
from collections import Counter
from contextlib import contextmanager

import torch

from tests.card.fault import Fault
from tests.card.memory import Memory, fresh
from tests.card.streams import Stream


class Card:
    def __init__(self):
        self.memory = Memory(16 * 2**30)
        self.default_stream = Stream(self)
        self.in_flight = []
        """Copies that the host has not waited for."""
        self.counts = Counter()
        """launches: what the host queued, a replay being one. kernels: what ran. waits: synchronisations."""
        self.measuring = self._only_counting = False
        self.thread = threading.local()

    @property
    def computing(self):
        return not (self.measuring or self._only_counting)

    @property
    def stream(self):
        return getattr(self.thread, "stream", self.default_stream)

    @property
    def capture(self):
        """The graph that this thread is recording."""
        return getattr(self.thread, "capture", None)

    @property
    def recording(self):
        """Work on any other stream than the captured one runs at once, and is missing from the graph."""
        return self.capture is not None and self.capture.stream is self.stream

    def launch(self, function, *args, **kwargs):
        if self.recording:
            self.capture.add(function, args, kwargs)
        else:
            self.counts.update(launches=1, kernels=1)
            function(*args, **kwargs)

    def claim(self, tensor):
        block = self.memory.claim(tensor, self.capture.pool() if self.recording else None)
        if self.recording:
            self.capture.temporaries.append(block)

    def fresh(self, storage):
        return fresh(storage, spoiled=self.computing)

    def refuse_in_capture(self, what):
        if self.capture is not None:
            raise Fault(f"{what} inside a capture")

    def wait(self, reason, copies):
        self.refuse_in_capture(f"a synchronisation ({reason})")
        self.counts["waits"] += 1
        due = [copy for copy in self.in_flight if copy in copies]
        self.in_flight = [copy for copy in self.in_flight if copy not in due]
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for copy in due:
                copy.finish()

    @contextmanager
    def only_counting(self):
        """Programs and products are checked and counted, but not run. New memory holds harmless values."""
        before, self._only_counting = self._only_counting, True
        try:
            yield
        finally:
            self._only_counting = before


CARD = Card()
