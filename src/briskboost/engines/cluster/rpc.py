"""Remote calls to all worker actors, with a tree reduction over Dask's connections.

A request fans out along a tree of workers, and each combines its subtree's results with its own. So
a machine receives at most FAN_OUT histograms, and the scheduler receives none.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from briskboost.utils.dask_client import WorkerLostError
from briskboost.utils.dtypes import Array

FAN_OUT = 4

MethodCall = tuple[str, tuple[Any, ...]]
"""The name of a worker's method, and its arguments."""


class ActorAddress(NamedTuple):
    worker: str
    actor: str


@dataclass(frozen=True)
class RpcRequest:
    calls: bytes
    """A serialized list of `MethodCall`, batched to save round trips. The last gives the result."""
    combine: Callable[[Array, Array], Array]
    """Combines the result for earlier rows with the result for later rows."""
    recipients: Sequence[ActorAddress] = ()
    """The actors to forward this request to."""


def concatenate_columns(first: Array, second: Array) -> Array:
    return np.concatenate([first, second], axis=-1)


def pack_blocks(training: Array, validation: Array) -> Array:
    """Concatenate the losses of the training and validation blocks, after `len(training)`."""
    return np.concatenate([[len(training)], training, validation])


def unpack_blocks(packed: Array) -> list[Array]:
    return np.split(packed[1:], [int(packed[0])])


def join_blocks(first: Array, second: Array) -> Array:
    return pack_blocks(*map(concatenate_columns, unpack_blocks(first), unpack_blocks(second)))


async def send_request(
    rpc: Any, request: RpcRequest, local_results: Sequence[Awaitable[Array]] = ()
) -> Array:
    """Return the combined `local_results` and results of `request.recipients`."""
    subtree_size = max(1, -(-len(request.recipients) // FAN_OUT))
    subtrees = (
        request.recipients[start : start + subtree_size]
        for start in range(0, len(request.recipients), subtree_size)
    )
    remote_results = [
        _send_to_actor(rpc, head, RpcRequest(request.calls, request.combine, descendants))
        for head, *descendants in subtrees
    ]
    return reduce(request.combine, await asyncio.gather(*local_results, *remote_results))


async def _send_to_actor(rpc: Any, address: ActorAddress, request: RpcRequest) -> Array:
    from distributed.protocol import to_serialize

    # Equivalent to an `Actor` call, which from a client would be routed through the scheduler.
    try:
        reply = await rpc(address.worker).actor_execute(
            actor=address.actor, function="handle_request", args=[to_serialize(request)]
        )
    except (OSError, KeyError) as error:  # The worker or the actor no longer exists.
        raise WorkerLostError(f"The worker {address.worker} cannot be reached.") from error
    if reply["status"] != "OK":
        raise reply["exception"]
    return reply["result"]
