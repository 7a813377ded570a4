"""The affine map that every other layer is made of."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tformer.kernels.implementation import Implementation
from tformer.kernels.matmul import matmul

Params = dict[str, Any]


def init_linear(key: Array, inputs: int, outputs: int, bias: bool, zero: bool = False) -> Params:
    """Glorot-uniform or `zero` weights and, if there is to be one, a zero bias."""
    draw = jax.nn.initializers.zeros if zero else jax.nn.initializers.glorot_uniform()
    params = {"kernel": draw(key, (inputs, outputs), jnp.float32)}
    return params | {"bias": jnp.zeros(outputs, jnp.float32)} if bias else params


def linear(
    params: Params, x: Float[Array, "... inputs"], implementation: Implementation = "plain"
) -> Float[Array, "... outputs"]:
    """x W + b."""
    y = matmul(x, params["kernel"], implementation)
    return y + jnp.broadcast_to(params["bias"], y.shape).astype(y.dtype) if "bias" in params else y
