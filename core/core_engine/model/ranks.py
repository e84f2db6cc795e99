"""One rank's share under tensor parallelism, and how the shares' results come together."""

from torch import Tensor

from core_engine.contracts.worker import Worker


class Ranks:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.rank, self.size = worker.spec.placement.rank, worker.spec.world_size

    def share(self, count: int, unit: int = 1) -> range:
        """This rank's part of `count` items of `unit` elements each. Where items are fewer than ranks, they repeat."""
        items = self._share_of(self.rank, count)
        return range(items.start * unit, items.stop * unit)

    def _share_of(self, rank: int, count: int) -> range:
        start = rank * count // self.size
        return range(start, max(start + 1, (rank + 1) * count // self.size))

    def sum(self, tensor: Tensor) -> None:
        if self.size > 1:
            self._worker.all_reduce(tensor=tensor)

    def gather(self, part: Tensor, out: Tensor) -> None:
        """Fill `out` from every rank's share of its second dimension."""
        count = out.shape[1]
        padded = part.new_zeros(len(part), -(-count // self.size), *part.shape[2:])
        padded[:, : part.shape[1]] = part
        for rank, theirs in enumerate(self._worker.all_gather(tensor=padded)):
            span = self._share_of(rank, count)
            out[:, span.start : span.stop] = theirs[:, : len(span)]
