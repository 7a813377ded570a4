"""A bias or a scale for every token, whose gradient is a sum over the tokens."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tformer.kernels.hardware import on_cpu
from tformer.kernels.implementation import Implementation, full_precision, is_tuned
from tformer.kernels.mesh import AXES, shards


def for_each_token(
    vector: Float[Array, " d"], shape: tuple[int, ...], implementation: Implementation
) -> Float[Array, "... d"]:
    """`jnp.broadcast_to`. On a CPU, the tuned path sums its gradient by a product with ones.

    There, XLA's own sum over two leading axes takes ten times as long.
    """
    if is_tuned(implementation) and on_cpu() and shards(*AXES) == 1:
        return _repeated(vector, shape)
    return jnp.broadcast_to(vector, shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _repeated(vector: Array, shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(vector, shape)


@full_precision()
def _backward(shape: tuple[int, ...], _: None, gradient: Array) -> tuple[Array]:
    rows = gradient.reshape(-1, shape[-1])
    return (jnp.ones(len(rows), rows.dtype) @ rows,)


_repeated.defvjp(lambda vector, shape: (_repeated(vector, shape), None), _backward)
