"""Resolve `n_jobs`, and map NumPy work over threads."""

import contextlib
import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import joblib


def get_thread_count(n_jobs: int | None) -> int:
    """Return the thread count for `n_jobs`, at most the number of available cores."""
    if n_jobs == 1:
        return 1
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    n_cores = _get_cached_cpu_count(joblib.cpu_count, affinity, int(time.monotonic() / 60))
    if n_jobs is not None and n_jobs > 0:
        return min(n_jobs, n_cores)
    # joblib and Dask set these in their workers, to prevent oversubscription.
    limit = os.environ.get("NUMBA_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdecimal():
        n_cores = min(n_cores, int(limit))
    return max(1, n_cores + 1 + (n_jobs or -1))


@functools.lru_cache(1)
def _get_cached_cpu_count(count_cpus: Callable[[], int], affinity: int | None, minute: int) -> int:
    """Cache `count_cpus()` by `affinity` and `minute`.

    joblib reads container quotas from files, and they rarely change.
    """
    return count_cpus()


def make_even_slices(length: int, max_length: int, n_threads: int) -> list[slice]:
    """Split `range(length)` into near-equal slices of at most `max_length`.

    The number of slices is a multiple of `n_threads`, if possible.
    """
    n_slices = min(length, -(-length // (max_length * n_threads)) * n_threads)
    return [slice(length * i // n_slices, length * (i + 1) // n_slices) for i in range(n_slices)]


def thread_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], n_threads: int
) -> list[Result]:
    """Apply `function` to `items` in parallel, and return the results in order.

    If any calls raise, raise the error of the item with the lowest index.

    The calling thread also runs items. Waiting for a ThreadPoolExecutor has three times the
    start-up cost, about as much as predicting 2,000 rows.
    """
    if n_threads == 1 or len(items) < 2:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    pending = deque(range(len(items)))

    def run_worker() -> None:
        with contextlib.suppress(IndexError):  # `pending` is empty.
            while not errors:
                index = pending.popleft()
                try:
                    results[index] = function(items[index])
                except BaseException as error:
                    # KeyboardInterrupt takes precedence.
                    errors[index if isinstance(error, Exception) else -1] = error

    workers = [threading.Thread(target=run_worker) for _ in range(min(n_threads, len(items)) - 1)]
    try:
        for thread in workers:
            thread.start()
        run_worker()
    finally:
        pending.clear()
        for thread in filter(threading.Thread.is_alive, workers):
            thread.join()
    if errors:
        raise errors.pop(min(errors))
    return results
