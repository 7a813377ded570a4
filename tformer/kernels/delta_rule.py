"""The gated delta rule, a chunk of tokens at a time (Yang et al., 2025).

Token by token, with a state S of shape [d_k, d_v], it is

    S ← α S,    u = β (v − Sᵀk),    S ← S + k uᵀ,    output = Sᵀq.

Within a chunk the updates u depend on each other through one triangular system. That is solved for
all chunks at once, so the loop over the chunks has only a few matmuls left.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from tformer.kernels.implementation import full_precision
from tformer.kernels.mesh import padded

CHUNK = 32


@full_precision()
def gated_delta_rule(
    query: Float[Array, "... length d_k"],
    key: Float[Array, "... length d_k"],
    value: Float[Array, "... length d_v"],
    log_alpha: Float[Array, "... length"],
    beta: Float[Array, "... length"],
    resets: Bool[Array, "... length"],
    state: Float[Array, "... d_k d_v"],
) -> tuple[Float[Array, "... length d_v"], Float[Array, "... d_k d_v"]]:
    """The outputs and the last state. Before a token that `resets`, the state becomes zero.

    A token with α = 1 and β = 0 leaves the state as it was.
    """
    length, axis = beta.shape[-1], beta.ndim - 1
    size = min(CHUNK, length)

    def chunks(x: Array) -> Array:
        x = padded(x, size, axis)
        return jnp.moveaxis(x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :]), axis, 0)

    query, key, value, beta = map(chunks, (query, key, value, beta[..., None]))
    between, since_start = _decays(chunks(log_alpha), chunks(resets))
    # u = fresh − recalled · S, where S is the state before the chunk.
    inverse = _inverse(jnp.tril(beta * (key @ key.mT) * between, -1))
    fresh, recalled = inverse @ (beta * value), inverse @ (beta * since_start * key)

    def next_state(state: Array, chunk: tuple) -> tuple[Array, Any]:
        fresh, recalled, keys_at_end, decay = chunk
        updates = fresh - recalled @ state
        return decay * state + keys_at_end @ updates, (state, updates)

    per_chunk = fresh, recalled, key.mT * between[..., -1:, :], since_start[..., -1:, :]
    state, (states, updates) = jax.lax.scan(next_state, state, per_chunk)
    outputs = (since_start * query) @ states + ((query @ key.mT) * between) @ updates
    return jax.lax.collapse(jnp.moveaxis(outputs, 0, -3), axis, axis + 2)[..., :length, :], state


def _decays(
    log_alpha: Float[Array, "... n"], resets: Bool[Array, "... n"]
) -> tuple[Float[Array, "... n n"], Float[Array, "... n 1"]]:
    """What is left at token i of what token j wrote, and of the state before the chunk."""
    total, document = log_alpha.cumsum(-1)[..., None], resets.cumsum(-1)[..., None]
    is_seen = jnp.tril(document == document.mT)
    between = jnp.exp(jnp.where(is_seen, total - total.mT, -jnp.inf))
    return between, jnp.where(document == 0, jnp.exp(total), 0)


@jax.custom_jvp
def _inverse(lower: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    """(I + lower)⁻¹ for a strictly lower triangle, from blocks on the diagonal that keep doubling.

    `triangular_solve` is no choice: on two cores, two of them at once wait for each other for ever.
    """
    index = np.arange(lower.shape[-1])
    # Entry (i, j) joins two blocks of size 2^(level - 1) into one.
    _, levels = np.frexp(index[:, None] ^ index)

    def at(level: int, x: Array | float) -> Array:
        return jnp.where(jnp.broadcast_to(levels == level, lower.shape), x, 0)

    inverse = at(0, 1.0) - at(1, lower)
    for level in range(2, levels.max() + 1):
        inverse -= inverse @ at(level, lower) @ inverse
    return inverse


@_inverse.defjvp
@full_precision()
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -inverse @ tangents[0] @ inverse
