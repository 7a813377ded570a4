"""Dropout, with a mask from JAX's generator or from a much cheaper integer hash.

A key may have leading axes, one key for each row of the input. A row's mask then depends on its
own key alone, however the batch is cut into micro-batches or spread over devices.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from tformer.kernels.implementation import Implementation, is_tuned

# Under `is_off(True)` every key counts as None. A task's own loss is validated so: it draws its own
# noise from the keys, but drops nothing. `jit` knows of this context, and traces anew in it.
is_off = jax.make_user_context(default_value=False)


def dropout(
    x: Float[Array, "*shape"],
    rate: float,
    key: Array | None,
    implementation: Implementation = "plain",
) -> Float[Array, "*shape"]:
    """Zeroes each element with probability `rate` and scales up the rest. No key, no dropout."""
    if key is None or rate == 0 or is_off.value:
        return x
    draw = _hashed_bernoulli if is_tuned(implementation) else jax.random.bernoulli
    shape = x.shape[_key_axes(key) :]
    keep = _for_each_key(lambda key: draw(key, 1 - rate, shape), key)
    return jnp.where(keep, x * (1 / (1 - rate)), 0)


def split_dropout_key(key: Array | None, count: int) -> list[Array | None]:
    """Splits a key, or each key of a batch, into `count`. No key gives `count` times None."""
    if key is None or is_off.value:
        return [None] * count
    return _for_each_key(lambda key: list(jax.random.split(key, count)), key)


def fold_into_dropout_key(key: Array | None, number: Array | int) -> Array | None:
    """Another key, or batch of keys, for each number."""
    if key is None or is_off.value:
        return None
    return _for_each_key(lambda key: jax.random.fold_in(key, number), key)


def _key_axes(key: Array) -> int:
    return jax.random.key_data(key).ndim - 1


def _for_each_key(function: Callable, key: Array) -> Any:
    for _ in range(_key_axes(key)):
        function = jax.vmap(function)
    return function(key)


def _hashed_bernoulli(key: Array, p: float, shape: tuple[int, ...]) -> Bool[Array, "..."]:
    words = jax.random.key_data(key)
    index = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    # With the first word alone, the masks of two keys would be shifted copies of one sequence.
    # With two rounds alone, elements at certain distances would be correlated.
    bits = _mix(index + words[0], 0x85EBCA6B) ^ words[1]
    bits = _mix(_mix(bits, 0xC2B2AE35), 0x85EBCA6B)
    return bits <= jnp.uint32(min(int(p * 2**32), 2**32 - 1))


def _mix(bits: UInt32[Array, "*shape"], multiplier: int) -> UInt32[Array, "*shape"]:
    """A round of xorshift and multiply; the multipliers are those of MurmurHash3's finaliser."""
    return (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
