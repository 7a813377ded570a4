"""Keeps XLA on a CPU from fusing a costly computation into each place that reads its result."""

from collections.abc import Callable

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array


def unfused(compute: Callable[..., Array], *arguments: Array) -> Array:
    """Calls `compute` so that its result is stored whole.

    An `optimization_barrier` would not do, for it is gone by the time that XLA fuses.
    """
    if jax.default_backend() != "cpu":
        return compute(*arguments)
    return set_xla_metadata(jax.jit(compute)(*arguments), inlineable="false")
