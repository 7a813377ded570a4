"""What every search takes and returns."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from tformer.errors import InputError

# step(state, last tokens [batch, beams], how many tokens were chosen so far)
#     -> (log-probabilities of the next token [batch, beams, vocab], new state)
# Each array in the state has leading [batch, beams] axes; a search is given it with [batch] alone.
StepFunction = Callable[[Any, Array, Array], tuple[Array, Any]]


@struct.dataclass
class Hypotheses:
    """The best sequence for each row: `tokens[i, :lengths[i]]`, which leaves out the end token.

    `ended` is False where the limit cut it. `scores` are log-probabilities, of the end token too,
    divided by the length penalty if the search has one.
    """

    tokens: Int[Array, "batch max_new_tokens"]
    lengths: Int[Array, " batch"]
    scores: Float[Array, " batch"]
    ended: Bool[Array, " batch"]


def no_hypotheses(batch: int, max_new_tokens: int, score: float) -> Hypotheses:
    """Where a search starts."""
    if max_new_tokens < 1:
        raise InputError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
    return Hypotheses(
        tokens=jnp.zeros((batch, max_new_tokens), jnp.int32),
        lengths=jnp.zeros(batch, jnp.int32),
        scores=jnp.full(batch, score, jnp.float32),
        ended=jnp.zeros(batch, bool),
    )


def row_limits(batch: int, max_new_tokens: int, limits: Array | None) -> Int[Array, " batch"]:
    """The most tokens that each row may choose, the end token included."""
    most = jnp.full(batch, max_new_tokens)
    return most if limits is None else jnp.minimum(jnp.asarray(limits), most)
