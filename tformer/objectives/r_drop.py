"""R-Drop (Liang et al., 2021): each row passes through the model twice, with different dropout.

The loss then has a term that draws the two predictions together, in `kernels/vocabulary_loss.py`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Shaped

from tformer.kernels.dropout import split_dropout_key
from tformer.layers.linear import Params


def in_two_passes(loss: Callable) -> Callable:
    """Wraps a task's `loss` to average two passes over each row, given as rows 2i and 2i + 1."""

    def mean_loss(params: Params, batch: dict[str, Array], keys: Array | None) -> tuple:
        twice = jax.tree.map(lambda rows: jnp.repeat(rows, 2, axis=0), batch)
        if keys is not None:
            keys = jax.lax.collapse(jnp.stack(split_dropout_key(keys, 2), axis=1), 0, 2)  # type: ignore[arg-type]
        return jax.tree.map(lambda total: total / 2, loss(params, twice, keys))

    return mean_loss


def side_by_side(rows: Shaped[Array, "rows length ..."]) -> Shaped[Array, "half length 2 ..."]:
    """Puts the two passes over each token next to each other, as the loss needs them."""
    return rows.reshape(-1, 2, *rows.shape[1:]).swapaxes(1, 2)
