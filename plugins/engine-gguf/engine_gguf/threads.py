"""Reading and unpacking a large matrix on all of a worker's cores."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import torch

_LEAST_BYTES_FOR_A_THREAD = 1 << 20


def by_rows(work: Callable[[int, int], None], rows: int, nbytes: int) -> None:
    """Calls `work` with the start and the stop of each thread's rows."""
    threads = min(torch.get_num_threads(), rows, nbytes // _LEAST_BYTES_FOR_A_THREAD)
    if threads < 2:
        return work(0, rows)
    first, *others = pairwise(rows * thread // threads for thread in range(threads + 1))
    with ThreadPoolExecutor(len(others)) as pool:
        results = [pool.submit(work, *span) for span in others]
        work(*first)
        for result in results:
            result.result()
