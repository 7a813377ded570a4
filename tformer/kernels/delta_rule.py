"""The gated delta rule, a chunk of tokens at a time (Yang et al., 2025).

Token by token, with a state S of shape [d_k, d_v], it is

    S ← α S,    u = β (v − Sᵀk),    S ← S + k uᵀ,    output = Sᵀq.

Within a chunk the updates u depend on each other through one triangular system. That is solved for
all chunks at once, so the loop over the chunks has only a few matmuls left.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tformer.kernels.hardware import on_cpu
from tformer.kernels.implementation import full_precision
from tformer.kernels.mesh import padded


def chunk_size() -> int:
    """The tokens in a chunk: as many as stay in a CPU's cache, or fill an accelerator's tiles."""
    return 32 if on_cpu() else 64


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

    A token with α = 1 and β = 0 leaves the state as it was. Products read the dtype of `value`, and
    the state and the decays have that of `beta`.
    """
    length, axis, narrow, wide = beta.shape[-1], beta.ndim - 1, value.dtype, beta.dtype
    size = min(chunk_size(), 1 << (length - 1).bit_length())

    def chunks(x: Array) -> Array:
        x = padded(x, size, axis)
        return jnp.moveaxis(x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :]), axis, 0)

    def dot(a: Array, b: Array, dtype: Any = narrow) -> Array:
        return jnp.matmul(a.astype(narrow), b.astype(narrow), preferred_element_type=dtype)

    query, key, value, beta = map(chunks, (query, key, value, beta[..., None]))
    between, since_start = _decays(chunks(log_alpha), chunks(resets))
    # u = fresh − recalled · S, where S is the state before the chunk.
    inverse = _inverse(jnp.tril(beta * dot(key, key.mT) * between, -1).astype(narrow))
    fresh, recalled = dot(inverse, beta * value), dot(inverse, beta * since_start * key)

    def next_state(state: Array, chunk: tuple) -> tuple[Array, Any]:
        fresh, recalled, keys_at_end, decay = chunk
        updates = fresh - dot(recalled, before := state.astype(narrow))
        return decay * state + dot(keys_at_end.mT, updates, wide), (before, updates)

    keys_at_end = (key * between[..., -1:, :].mT).astype(narrow)
    per_chunk = fresh, recalled, keys_at_end, since_start[..., -1:, :]
    state, (states, updates) = jax.lax.scan(
        next_state, state, per_chunk, unroll=1 if on_cpu() else 16
    )
    outputs = dot(since_start * query, states) + dot(dot(query, key.mT) * between, updates)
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
    """(I + lower)⁻¹ for a strictly lower triangle whose size is a power of two.

    `triangular_solve` is no choice: on two cores, two of them at once wait for each other for ever.
    """
    wide = jnp.promote_types(lower.dtype, jnp.float32)
    return _inverse_by_halves(lower.astype(wide)).astype(lower.dtype)


def _inverse_by_halves(lower: Array) -> Array:
    if not (half := lower.shape[-1] // 2):
        return jnp.ones_like(lower)
    diagonal = jnp.stack([lower[..., :half, :half], lower[..., half:, half:]])
    first, second = _inverse_by_halves(diagonal)
    corner = -second @ lower[..., half:, :half] @ first
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])


@_inverse.defjvp
@full_precision()
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -inverse @ tangents[0] @ inverse
