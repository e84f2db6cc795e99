"""Ranks as threads. The executors' tests run them as processes."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from core_engine.plugin import DeviceSpec, Placement

from tests.model.harness import TOKENS, Driver, PlainWorker


class ThreadWorker(PlainWorker):
    def __init__(self, rank, barrier, board):
        super().__init__(spec=DeviceSpec(dtype="float32", world_size=len(board), placement=Placement(rank=rank)))
        self._barrier, self._board = barrier, board

    def all_gather(self, *, tensor):
        self._board[self.spec.placement.rank] = tensor.clone()
        self._barrier.wait()
        tensors = list(self._board)
        self._barrier.wait()
        assert len({tensor.shape for tensor in tensors}) == 1
        return tensors

    def all_reduce(self, *, tensor):
        tensor.copy_(sum(self.all_gather(tensor=tensor)))


def parallel_logprobs(folder, size, tokens=TOKENS, **options):
    barrier, board = Barrier(size, timeout=60), [None] * size
    with ThreadPoolExecutor(size) as pool:
        workers = [ThreadWorker(rank, barrier, board) for rank in range(size)]
        first, *others = pool.map(lambda worker: Driver(folder, worker=worker, **options).logprobs(tokens), workers)
    assert all(first.equal(other) for other in others)
    return first
