"""The product of activations and a weight matrix, in the activations' dtype."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tformer.kernels.implementation import Implementation, is_tuned
from tformer.kernels.mesh import AXES, shards


def matmul(
    x: Float[Array, "... inputs"],
    weights: Float[Array, "inputs outputs"],
    implementation: Implementation = "plain",
) -> Float[Array, "... outputs"]:
    """x W. The tuned path has a backward pass of its own, so it has no forward-mode derivative."""
    if not is_tuned(implementation):
        return x @ weights.astype(x.dtype)
    if shards(*AXES) > 1:  # Joining axes would shuffle rows that the devices do not divide.
        return _tuned_matmul(x, weights)
    rows = x.reshape(-1, x.shape[-1])
    return _tuned_matmul(rows, weights).reshape(*x.shape[:-1], weights.shape[-1])


def wide_dot(a: Float[Array, "m k"], b: Float[Array, "k n"]) -> Float[Array, "m n"]:
    """a b in a's dtype, summed and returned in float32: the one fast form of bfloat16 on a CPU."""
    wide = jnp.promote_types(a.dtype, jnp.float32)
    return jnp.matmul(a, b.astype(a.dtype), preferred_element_type=wide)


def transposed_dot(a: Float[Array, "... m"], b: Float[Array, "... n"]) -> Float[Array, "m n"]:
    """aᵀ b, the form of a weight's gradient."""
    if jax.default_backend() != "cpu" or shards(*AXES) > 1:
        wide, summed = jnp.promote_types(a.dtype, jnp.float32), [list(range(a.ndim - 1))] * 2
        return jnp.tensordot(a, b.astype(a.dtype), summed, preferred_element_type=wide)
    a, b = a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])
    if a.size > b.size:  # Transposing the smaller one is less work.
        return _stored(wide_dot(transposed(b.astype(a.dtype)), a)).T
    return wide_dot(transposed(a), b)


def transposed(a: Float[Array, "... m n"]) -> Float[Array, "... n m"]:
    """aᵀ. XLA would fold it into a product, which on a CPU then runs at half the speed."""
    if jax.default_backend() != "cpu" or shards(*AXES) > 1:
        return a.mT
    return _stored(a.mT)


def _stored(a: Array) -> Array:
    return jax.lax.optimization_barrier(a.reshape(-1)).reshape(a.shape)


@jax.custom_vjp
def _tuned_matmul(x: Array, weights: Array) -> Array:
    return wide_dot(x, weights).astype(x.dtype)


def _forward(x: Array, weights: Array) -> tuple[Array, tuple[Array, Array]]:
    return _tuned_matmul(x, weights), (x, weights)


def _backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, weights = saved
    x_gradient = wide_dot(gradient, transposed(weights.astype(x.dtype))).astype(x.dtype)
    return x_gradient, transposed_dot(x, gradient).astype(weights.dtype)


_tuned_matmul.defvjp(_forward, _backward)
