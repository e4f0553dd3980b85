"""Run tasks on a Dask cluster, with timeouts, and release their futures afterward."""

import contextlib
import itertools
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import cloudpickle

from briskboost.utils.optional_imports import import_extra

POLL_SECONDS = 0.25
NO_WORKER_TIMEOUT_SECONDS = 120.0
PAUSE_TIMEOUT_SECONDS = 10.0


class WorkerLostError(ConnectionError):
    """A worker disconnected and its rows are lost, or it is paused and cannot receive them."""


def serialize_value(value: Any) -> bytes:
    """Serialize `value` for `pickle.loads` on a worker. Dask's serializer may misalign arrays."""
    return cloudpickle.dumps(value)


def _steal_from_paused_workers(dask_scheduler: Any) -> None:
    """Move unrestricted tasks to running workers. Dask leaves a worker one task for each thread."""
    stealing = dask_scheduler.extensions.get("stealing")
    if stealing is None or not dask_scheduler.running:
        return
    target_workers = itertools.cycle(dask_scheduler.running)
    for victim in set(dask_scheduler.workers.values()) - dask_scheduler.running:
        for task in list(victim.processing):
            if dask_scheduler.valid_workers(task) is None:
                stealing.move_task_request(task, victim, next(target_workers))


class DaskContext:
    """The current Dask client, and every future that a fit has created with it."""

    def __init__(self) -> None:
        self._distributed = import_extra("distributed", "dask")
        try:
            self.client = self._distributed.get_client()
        except ValueError as error:
            raise ValueError(
                "X is a Dask collection, but there is no dask.distributed.Client to train on."
            ) from error
        if self.client.asynchronous:
            raise ValueError("A fit needs a synchronous Client, but the current one is not.")
        self._futures: set[Any] = set()
        self._exit_stack = contextlib.ExitStack()
        if self._is_inside_task():
            # Secede from the worker's thread pool, or the fit's own tasks could never start.
            self._exit_stack.enter_context(self._distributed.worker_client())

    def _is_inside_task(self) -> bool:
        try:
            self._distributed.get_worker()
        except ValueError:
            return False
        return True

    def submit(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return self.track([self.client.submit(function, *arguments, pure=False, **options)])[0]

    def track(self, futures: Sequence[Any]) -> Sequence[Any]:
        """Register `futures` to be released by `close`, and return them."""
        self._futures.update(futures)
        return futures

    def release(self, futures: Collection[Any]) -> None:
        for future in list(futures):
            self._futures.discard(future)
            future.release()

    def close(self) -> None:
        with self._exit_stack:
            self.release(self._futures)

    def get_running_workers(self) -> dict[str, int]:
        """Return the thread count of each running worker, by address. Wait if there is none.

        A paused or retiring worker is excluded, because it starts no tasks.
        """
        deadline = time.monotonic() + NO_WORKER_TIMEOUT_SECONDS
        while True:
            all_workers = sorted(self.client.scheduler_info(n_workers=-1)["workers"].items())
            running = {
                key: info["nthreads"] for key, info in all_workers if info["status"] == "running"
            }
            if running:
                return running
            if time.monotonic() > deadline:
                raise ConnectionError(
                    f"The cluster has had no running worker for {NO_WORKER_TIMEOUT_SECONDS:g} "
                    f"seconds. {len(all_workers)} worker(s) are paused or closing."
                )
            time.sleep(POLL_SECONDS)

    def check_connected(self, addresses: Collection[str]) -> None:
        """Raise `WorkerLostError` if a worker has disconnected. Paused workers still respond."""
        if disconnected := set(addresses) - set(self.client.nthreads()):
            raise WorkerLostError(f"The worker {min(disconnected)} was lost.")

    def wait(self, futures: Sequence[Any], workers: Sequence[str] = ()) -> None:
        """Block until all `futures` finish or one fails. `workers[i]` must run `futures[i]`."""
        last_running = dict.fromkeys(workers, time.monotonic())
        while True:
            try:
                self._distributed.wait(futures, POLL_SECONDS)
            except TimeoutError:
                self.check_connected(workers)
                running = self.get_running_workers()
                if len(running) < len(self.client.nthreads()):
                    self.client.run_on_scheduler(_steal_from_paused_workers)
                last_running |= dict.fromkeys(running, time.monotonic())
                for future, address in zip(futures, workers, strict=False):
                    paused_seconds = time.monotonic() - last_running[address]
                    if not future.done() and paused_seconds > PAUSE_TIMEOUT_SECONDS:
                        raise WorkerLostError(f"The worker {address} is paused.") from None
            for future in futures:
                if future.status in ("error", "cancelled"):
                    self.check_connected(workers)
                    future.result()
            if all(future.status == "finished" for future in futures):
                return

    def gather(self, futures: Sequence[Any]) -> list[Any]:
        """Return the results of `futures`, and release them from the cluster."""
        self.wait(futures)
        results = self.client.gather(list(futures), direct=True)
        self.release(futures)
        return results
