"""A thread pool that runs parallel loops inside kernels, with about 1 us of start-up latency.

Growing one depth of a small tree is faster than waking a sleeping thread, so workers spin on a
shared control block. They exist only inside a `with` block: unlike Numba's threading layers, there
is no global pool that breaks in a forked child or is shared between callers.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from briskboost.jit.decorators import jitable, kernel
from briskboost.jit.intrinsics import (
    atomic_add,
    atomic_exchange,
    atomic_load,
    pause_cpu,
    yield_thread,
)
from briskboost.jit.spans import INT64
from briskboost.jit.structs import Struct
from briskboost.utils.dtypes import Integers, allocate_aligned_int64

# Indices into the control block. Counters written by different threads are on separate cache lines.
_CACHE_LINE = 8
_N_SUBMITTED_JOBS, _FUNCTION, _ARGUMENTS, _N_TASKS, _SHUTDOWN = range(5)
_N_FINISHED, _FAILED = _CACHE_LINE, _CACHE_LINE + 1
_N_UNCLAIMED = 2 * _CACHE_LINE  # One counter per thread.

_SPINS_BEFORE_YIELD = 512
_SPINS_BEFORE_SLEEP = 100_000
_SLEEP_SECONDS = 0.001
_TASK_SIGNATURE = types.none(types.intp, types.intp, types.intp)


@dataclass(frozen=True)
class ThreadPool(Struct):
    """The state that kernels need to run tasks. `n_threads` includes the calling thread."""

    n_threads: int
    control_block: Integers


@contextmanager
def start_thread_pool(n_threads: int) -> Iterator[ThreadPool]:
    """Start `n_threads - 1` worker threads, and join them on exit."""
    pool = ThreadPool(n_threads, allocate_aligned_int64(_N_UNCLAIMED + n_threads * _CACHE_LINE))
    shutdown = threading.Event()

    def run_worker(thread: int) -> None:
        n_seen_jobs = -1
        while not shutdown.is_set():
            n_seen_jobs = _poll_jobs(pool, thread, n_seen_jobs)
            shutdown.wait(_SLEEP_SECONDS)

    threads = [
        threading.Thread(target=run_worker, args=(i,), daemon=True) for i in range(1, n_threads)
    ]
    if threads:
        _poll_jobs(pool, 0, 0)  # Compile in the calling thread, which receives KeyboardInterrupt.
    try:
        for thread in threads:
            thread.start()
        yield pool
    finally:
        shutdown.set()
        pool.control_block[_SHUTDOWN] = 1
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()


@jitable
def run_tasks(pool: ThreadPool, n_tasks: int, job: tuple[int, int]) -> None:
    """Run tasks 0 to `n_tasks - 1` of a job from `bind_task`, and wait for all of them."""
    control_block = pool.control_block
    control_block[_FUNCTION], control_block[_ARGUMENTS] = job
    control_block[_N_TASKS] = n_tasks
    control_block[_N_FINISHED] = 0
    for owner in range(pool.n_threads):
        n_owned = _get_task_start(pool, n_tasks, owner + 1) - _get_task_start(pool, n_tasks, owner)
        atomic_exchange(control_block, _N_UNCLAIMED + owner * _CACHE_LINE, n_owned)
    if n_tasks > 1:
        atomic_add(control_block, _N_SUBMITTED_JOBS, 1)
    _claim_tasks(pool, 0)
    spin_count = 0
    while atomic_load(control_block, _N_FINISHED) < n_tasks:
        spin_count = _spin_once(spin_count)
    if control_block[_FAILED]:
        _raise_task_failure()


@jitable
def _spin_once(spin_count: int) -> int:
    pause_cpu()
    if spin_count % _SPINS_BEFORE_YIELD == _SPINS_BEFORE_YIELD - 1:
        yield_thread()
    return spin_count + 1


@jitable
def _get_task_start(pool: ThreadPool, n_tasks: int, owner: int) -> int:
    return (n_tasks * owner + pool.n_threads - 1) // pool.n_threads


@jitable
def _claim_tasks(pool: ThreadPool, thread: int) -> None:
    """Run this thread's tasks, whose data is likely cached, then steal other threads' tasks.

    A sleeping or descheduled thread therefore delays no other thread.
    """
    control_block = pool.control_block
    for offset in range(pool.n_threads):
        owner = (thread + offset) % pool.n_threads
        counter = _N_UNCLAIMED + owner * _CACHE_LINE
        while atomic_load(control_block, counter) > 0:
            n_unclaimed = atomic_add(control_block, counter, -1)
            # The job cannot finish without this task, so the control block is current.
            if n_unclaimed > 0:
                task = _get_task_start(pool, control_block[_N_TASKS], owner + 1) - n_unclaimed
                if _call_task(control_block[_FUNCTION], control_block[_ARGUMENTS], task, thread):
                    control_block[_FAILED] = 1
                atomic_add(control_block, _N_FINISHED, 1)


@kernel
def _poll_jobs(pool: ThreadPool, thread: int, n_seen_jobs: int) -> int:
    """Run submitted jobs until the spin limit or shutdown. Return the number of jobs seen."""
    spin_count = _SPINS_BEFORE_SLEEP - 1  # Sleep again unless a job was submitted.
    while spin_count < _SPINS_BEFORE_SLEEP and not atomic_load(pool.control_block, _SHUTDOWN):
        n_submitted = atomic_load(pool.control_block, _N_SUBMITTED_JOBS)
        if n_submitted == n_seen_jobs:
            spin_count = _spin_once(spin_count)
        else:
            n_seen_jobs, spin_count = n_submitted, 0
            _claim_tasks(pool, thread)
    return n_seen_jobs


@intrinsic
def bind_task(typing_context: Any, function: Any, arguments: Any) -> Any:
    """Return a job whose tasks are `function(task, thread, *arguments)`, as two addresses.

    The arguments are on the caller's stack, so the job is valid until the caller returns.
    """
    task_signature = typing_context.resolve_function_type(
        function, (types.intp, types.intp, *arguments), {}
    )

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function_type = context.call_conv.get_function_type(
            _TASK_SIGNATURE.return_type, _TASK_SIGNATURE.args
        )
        task_function = ir.Function(
            builder.module, function_type, builder.module.get_unique_name("task")
        )
        task_function.linkage = "internal"
        task_builder = ir.IRBuilder(task_function.append_basic_block())
        address, task, thread = context.call_conv.get_arguments(task_function)
        stored = task_builder.load(task_builder.inttoptr(address, values[1].type.as_pointer()))
        unpacked = cgutils.unpack_tuple(task_builder, stored, len(arguments))
        cast_arguments = map(
            partial(context.cast, task_builder), unpacked, arguments, task_signature.args[2:]
        )
        context.get_function(function, task_signature)(
            task_builder, [task, thread, *cast_arguments]
        )
        context.call_conv.return_native_none(task_builder)
        pointers = task_function, cgutils.alloca_once_value(builder, values[1])
        return cgutils.pack_array(
            builder, [builder.ptrtoint(pointer, INT64) for pointer in pointers]
        )

    return types.UniTuple(types.intp, 2)(function, arguments), codegen


@intrinsic
def _call_task(typing_context: Any, function: Any, arguments: Any, task: Any, thread: Any) -> Any:
    """Run one task of a job, and return whether it raised."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function_type = context.call_conv.get_function_type(
            _TASK_SIGNATURE.return_type, _TASK_SIGNATURE.args
        )
        task_function = builder.inttoptr(values[0], function_type.as_pointer())
        # call_function reads `args`, which a function pointer does not have.
        task_function.args = [ir.Constant(argument, None) for argument in function_type.args]
        status, _ = context.call_conv.call_function(
            builder, task_function, _TASK_SIGNATURE.return_type, _TASK_SIGNATURE.args, values[1:]
        )
        return status.is_error

    return types.boolean(*[types.intp] * 4), codegen


@intrinsic
def _raise_task_failure(typing_context: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        context.call_conv.return_user_exc(builder, RuntimeError, ("a parallel task failed",))
        builder.position_at_end(builder.append_basic_block())

    return types.none(), codegen
