"""The product of activations and a weight matrix, in the activations' dtype."""

import math

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from tformer.kernels.hardware import on_cpu
from tformer.kernels.implementation import Implementation, full_precision, is_tuned, unfused
from tformer.kernels.mesh import AXES, shards

PRODUCT = "product"  # A tuned product's name for `jax.checkpoint`, which cannot look inside it.
_FEW_ROWS = 64


@full_precision()
def matmul(
    x: Float[Array, "... inputs"],
    weights: Float[Array, "inputs outputs"],
    implementation: Implementation = "plain",
) -> Float[Array, "... outputs"]:
    """x W. The tuned path has a backward pass of its own, so it has no forward-mode derivative."""
    if not is_tuned(implementation):
        is_narrow = x.dtype == weights.dtype == jnp.bfloat16
        return stored_dot(x, weights).astype(x.dtype) if is_narrow else x @ weights.astype(x.dtype)
    if shards(*AXES) > 1:  # Joining axes would shuffle rows that the devices do not divide.
        return checkpoint_name(_tuned_matmul(x, weights), PRODUCT)
    rows = x.reshape(-1, x.shape[-1])
    product = checkpoint_name(_tuned_matmul(rows, weights), PRODUCT)
    return product.reshape(*x.shape[:-1], weights.shape[-1])


def sum_of_matmuls(
    x: Array, weights: Array, y: Array, others: Array, implementation: Implementation = "plain"
) -> Array:
    """x W + y V. The tuned path makes it one product, [x y] [W; V], with one result to store."""
    if not is_tuned(implementation) or shards(*AXES) > 1:
        return matmul(x, weights, implementation) + matmul(y, others, implementation)
    rows, more = (each.reshape(-1, each.shape[-1]) for each in (x, y))
    total = checkpoint_name(_joined_matmul(rows, weights, more, others), PRODUCT)
    return total.reshape(*x.shape[:-1], weights.shape[-1])


@full_precision()
def wide_dot(a: Float[Array, "m k"], b: Float[Array, "k n"]) -> Float[Array, "m n"]:
    """a b in a's dtype, summed and returned in float32: the one fast form of bfloat16 on a CPU."""
    wide = jnp.promote_types(a.dtype, jnp.float32)
    return jnp.matmul(a, b.astype(a.dtype), preferred_element_type=wide)


def stored_dot(x: Float[Array, "... k"], weights: Array, transpose: bool = False) -> Array:
    """`wide_dot` with weights that may be stored in bfloat16, or with their transpose.

    A CPU widens those for many products. Kept in a call of its own, that happens to one matrix at
    a time: XLA would otherwise widen them all before a decoding loop, and hold them.
    """

    def dot(x: Array, weights: Array) -> Array:
        if transpose and _has_few_rows(x, weights):
            product = wide_dot(weights, transposed(x.reshape(-1, x.shape[-1])))
            return _stored(product).T.reshape(*x.shape[:-1], -1)
        return wide_dot(x, weights.T if transpose else weights)

    return unfused(dot, x, weights) if weights.dtype == jnp.bfloat16 else dot(x, weights)


@full_precision()
def transposed_dot(a: Float[Array, "... m"], b: Float[Array, "... n"]) -> Float[Array, "m n"]:
    """aᵀ b, the form of a weight's gradient."""
    if not on_cpu() or shards(*AXES) > 1:
        wide, summed = jnp.promote_types(a.dtype, jnp.float32), [list(range(a.ndim - 1))] * 2
        return jnp.tensordot(a, b.astype(a.dtype), summed, preferred_element_type=wide)
    a, b = a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])
    if a.size > b.size:  # Transposing the smaller one is less work.
        return _stored(wide_dot(transposed(b.astype(a.dtype)), a)).T
    return wide_dot(transposed(a), b)


def transposed(a: Float[Array, "... m n"]) -> Float[Array, "... n m"]:
    """aᵀ. XLA would fold it into a product, which on a CPU then runs at half the speed."""
    if not on_cpu() or shards(*AXES) > 1:
        return a.mT
    return _stored(a.mT)


def as_right_factor(a: Float[Array, "m n"]) -> Float[Array, "n m"]:
    """aᵀ for the right side of a product. There, in float32, folding it in costs nothing."""
    return a.T if a.dtype == jnp.float32 else transposed(a)


def _has_few_rows(x: Array, table: Array) -> bool:
    """Whether x Wᵀ is faster as (W xᵀ)ᵀ.

    A CPU repacks the right factor every time, or for one row with a bias even transposes it.
    """
    is_few = isinstance(rows := math.prod(x.shape[:-1]), int) and 0 < rows <= _FEW_ROWS
    return is_few and x.dtype == table.dtype == jnp.float32 and on_cpu() and shards(*AXES) == 1


def _stored(a: Array) -> Array:
    return jax.lax.optimization_barrier(a.reshape(-1)).reshape(a.shape)


@jax.custom_vjp
def _tuned_matmul(x: Array, weights: Array) -> Array:
    return wide_dot(x, weights).astype(x.dtype)


def _forward(x: Array, weights: Array) -> tuple[Array, tuple[Array, Array]]:
    return _tuned_matmul(x, weights), (x, weights)


def _backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, weights = saved
    x_gradient = wide_dot(gradient, as_right_factor(weights.astype(x.dtype))).astype(x.dtype)
    return x_gradient, transposed_dot(x, gradient).astype(weights.dtype)


_tuned_matmul.defvjp(_forward, _backward)


@jax.custom_vjp
def _joined_matmul(x: Array, weights: Array, y: Array, others: Array) -> Array:
    both = jnp.concatenate([weights.astype(x.dtype), others.astype(x.dtype)])
    return wide_dot(jnp.concatenate([x, y], -1), both).astype(x.dtype)


# Each product has its own backward pass, so that the gradient of frozen weights is compiled away.
_joined_matmul.defvjp(
    lambda *factors: (_joined_matmul(*factors), factors),
    lambda saved, gradient: (*_backward(saved[:2], gradient), *_backward(saved[2:], gradient)),
)
