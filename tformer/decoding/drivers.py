"""The one decoding step, and the two loops that run it: a compiled one, and one on the host."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int

from tformer.decoding.search import Hypotheses, Rows, Search, advance, going, start, where

# step(state, last tokens [batch, beams], how many tokens were chosen so far)
#     -> (log-probabilities of the next token [batch, beams, vocab], new state)
# Each array in the state has leading [batch, beams] axes; a search is given it with [batch] alone.
StepFunction = Callable[[Any, Array, Array], tuple[Array, Any]]


@struct.dataclass
class Batch:
    """The rows of a search, with the caller's number for each, and what else the model reads."""

    rows: Rows
    numbers: Int[Array, " batch"] | None = None
    inputs: Any = None

    def without_inputs(self) -> "Batch":
        """The batch without the model's inputs, which a finished row no longer needs."""
        return Batch(self.rows, self.numbers)


# Gives each beam the state of its parent, and returns the next log-probabilities and the new state.
NextLogProbs = Callable[[Batch, Any], tuple[Array, Any]]


def step(search: Search, model: NextLogProbs, batch: Batch, state: Any) -> tuple[Batch, Any]:
    """Chooses one more token for every row that is going: `model` scores, and `search` decides."""
    log_probs, state = model(batch, state)
    return dataclasses.replace(batch, rows=advance(search, batch.rows, log_probs)), state


@struct.dataclass
class Queue:
    """Continuous batching: the first `count` rows that are `waiting` replace rows that finish.

    Waiting row i, once it is `taken`, has the row that it replaced as row i of `finished`. It finds
    the state as that row left it.
    """

    waiting: Batch
    count: int | Array
    finished: Batch
    taken: int | Array = 0

    def refill(self, search: Search, batch: Batch) -> tuple[Batch, "Queue"]:
        """Gives the place of each row that has stopped to one that waits."""

        def has_place(carry: tuple) -> Array:
            batch, _, taken = carry
            return (taken < self.count) & ~going(search, batch.rows).all()

        def swap(carry: tuple) -> tuple:
            batch, finished, taken = carry
            place = going(search, batch.rows).argmin()
            finished = _copy_row(batch.without_inputs(), place, finished, taken)
            return _copy_row(self.waiting, taken, batch, place), finished, taken + 1

        carry = batch, self.finished, self.taken
        batch, finished, taken = jax.lax.while_loop(has_place, swap, carry)
        return batch, dataclasses.replace(self, finished=finished, taken=taken)


def run_compiled(
    search: Search, model: NextLogProbs, batch: Batch, state: Any, queue: Queue | None = None
) -> tuple[Batch, Any, Queue | None]:
    """Steps until every row has stopped, or, if any wait in a `queue`, until the last is taken."""

    def has_work(carry: tuple) -> Array:
        batch, _, queue = carry
        is_going = going(search, batch.rows).any()
        return (
            is_going
            if queue is None
            else jnp.where(queue.count, queue.taken < queue.count, is_going)
        )

    def move(carry: tuple) -> tuple:
        batch, state, queue = carry
        batch, queue = (batch, None) if queue is None else queue.refill(search, batch)
        return *step(search, model, batch, state), queue

    return jax.lax.while_loop(has_work, move, (batch, state, queue))


def step_on_host(
    search: Search, model: NextLogProbs, batch: Batch, state: Any, stopped: Array
) -> tuple[Batch, Any]:
    """`step`, after it has ended the beams that the host has `stopped`."""
    rows = where(going(search, batch.rows), search.stop(batch.rows, stopped), batch.rows)
    return step(search, model, dataclasses.replace(batch, rows=rows), state)


def run_on_host(
    compiled_step: Callable[[Batch, Any, np.ndarray], tuple[Batch, Any, tuple[Rows, Array]]],
    batch: Batch,
    state: Any,
    should_stop: Callable[[int, list[int]], bool],
) -> Iterator[Rows]:
    """Yields the rows after each step, for as long as the caller asks and any row goes.

    `compiled_step` is `step_on_host`, which also returns the rows, and which of them are going.
    `should_stop(row, tokens)` ends a beam for a reason that only the host can see.
    """
    stopped, is_going = np.zeros(batch.rows.last.shape, bool), np.ones(1, bool)
    while is_going.any():
        batch, state, progress = compiled_step(batch, state, stopped)
        rows, is_going = jax.device_get(progress)
        yield rows
        stopped = np.zeros_like(stopped)
        for row, beam in np.argwhere(is_going[:, None] & np.isfinite(rows.log_probs)).tolist():
            tokens = rows.tokens[row, beam, : rows.position[row]]
            stopped[row, beam] = should_stop(row, tokens.tolist())


def run_search(
    search: Search,
    step_function: StepFunction,
    state: Any,
    first_tokens: Int[Array, " batch"],
    max_new_tokens: int,
    limits: Int[Array, " batch"] | None,
    keys: Array | None = None,
    as_lists: bool = False,
) -> Hypotheses:
    """The compiled loop over a user's step function. It gives each row's best, or n-best list."""

    def model(batch: Batch, state: Any) -> tuple[Array, Any]:
        if search.beams > 1:
            parents = jnp.arange(len(first_tokens))[:, None], batch.rows.parents
            state = jax.tree.map(lambda leaf: leaf[parents], state)
        return step_function(state, batch.rows.last, batch.rows.position.max())

    most = jnp.full(len(first_tokens), max_new_tokens)
    most = most if limits is None else jnp.minimum(jnp.asarray(limits), most)
    rows = start(search, first_tokens, most, max_new_tokens, keys)
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf)[:, None].repeat(search.beams, 1), state)
    best = run_compiled(search, model, Batch(rows), state)[0].rows.best
    return best if as_lists else jax.tree.map(lambda x: x[:, 0], best)


def _copy_row(source: Batch, row: Array, target: Batch, place: Array) -> Batch:
    def copy(source: Array, target: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(target, source[row], place, 0)

    return jax.tree.map(copy, source, target)
