"""A batch in which a row that finishes gives its place to one that waits."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from tformer.decoding.search import Rows, Search, advance, going


@struct.dataclass
class Jobs:
    """Rows, with the caller's number for each, and arrays of its own that the step reads."""

    rows: Rows
    numbers: Int[Array, " batch"]
    inputs: Any

    def leaving(self) -> "Jobs":
        """Without the inputs, which a finished row needs no more."""
        return Jobs(self.rows, self.numbers, None)


def work_through(
    search: Search,
    step: Callable[[Jobs, Any], tuple[Array, Any]],
    pool: Jobs,
    cache: Any,
    waiting: Jobs,
    count: int | Array,
) -> tuple[Jobs, Any, Jobs]:
    """Steps until the first `count` that wait are in the pool, or with 0 until all rows stop.

    `step(pool, cache)` returns log-probabilities and the cache. A new row finds that as the last
    one left it. Returns the pool, the cache, and the rows that left it: one for each new
    row, or in the end all.
    """

    def has_place(carry: tuple) -> Array:
        pool, _, taken = carry
        return (taken < count) & ~going(search, pool.rows).all()

    def swap(carry: tuple) -> tuple:
        pool, left, taken = carry
        place = going(search, pool.rows).argmin()
        left = _copy_row(pool.leaving(), place, left, taken)
        return _copy_row(waiting, taken, pool, place), left, taken + 1

    def has_work(carry: tuple) -> Array:
        (pool, _, taken), _ = carry
        return (taken < count) | (count == 0) & going(search, pool.rows).any()

    def move(carry: tuple) -> tuple:
        pool, left, taken = jax.lax.while_loop(has_place, swap, carry[0])
        log_probs, cache = step(pool, carry[1])
        pool = dataclasses.replace(pool, rows=advance(search, pool.rows, log_probs))
        return (pool, left, taken), cache

    carry = (pool, waiting.leaving(), 0), cache
    (pool, left, _), cache = jax.lax.while_loop(has_work, move, carry)
    left = jax.tree.map(lambda *both: jnp.where(count == 0, *both), pool.leaving(), left)
    return pool, cache, left


def _copy_row(source: Jobs, row: Array, target: Jobs, place: Array) -> Jobs:
    def copy(source: Array, target: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(target, source[row], place, 0)

    return jax.tree.map(copy, source, target)
