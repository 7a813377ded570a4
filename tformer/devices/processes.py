"""How the processes of a cluster agree. Each must make the same calls in the same order.

With one process, none of this touches a device.
"""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from tformer.errors import RunError, TformerError


def is_first() -> bool:
    """Whether this is the process that writes logs and results."""
    return jax.process_index() == 0


def in_any(*conditions: bool) -> list[bool]:
    """For each condition, whether it holds in any process."""
    if jax.process_count() == 1:
        return list(conditions)
    with jax.set_mesh(None):
        return multihost_utils.process_allgather(np.array(conditions)).any(0).tolist()


def summed(numbers: np.ndarray) -> np.ndarray:
    """The sum of this small array over all processes."""
    if jax.process_count() == 1:
        return numbers
    with jax.set_mesh(None):
        return multihost_utils.process_allgather(numbers).sum(0, numbers.dtype)


def by_first(function: Callable[[], Any]) -> Any:
    """Calls `function` in the first process only, and gives all processes its JSON result.

    If it raises a `TformerError` or an `OSError` in a cluster, all raise that as a `RunError`.
    """
    if jax.process_count() == 1:
        return function()
    try:
        message = json.dumps({"value": function()}) if is_first() else ""
    except (TformerError, OSError) as error:
        message = json.dumps({"error": str(error)})
    with jax.set_mesh(None):
        size = int(multihost_utils.broadcast_one_to_all(np.int32(len(message))))
        # Padded to a power of two, because the broadcast is compiled for each size.
        padded = message.ljust(max(1024, 1 << size.bit_length())).encode()
        received = multihost_utils.broadcast_one_to_all(np.frombuffer(padded, np.uint8))
    answer = json.loads(np.asarray(received, np.uint8).tobytes())
    if "error" in answer:
        raise RunError(answer["error"])
    return answer["value"]
