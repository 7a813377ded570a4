"""Layer normalisation."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tformer.config.model import ModelConfig
from tformer.layers.linear import Params


def init_layer_norm(config: ModelConfig) -> Params:
    """A scale of one and a bias of zero."""
    ones = jnp.ones(config.d_model, jnp.float32)
    return {"scale": ones, "bias": jnp.zeros_like(ones)}


def layer_norm(
    params: Params, config: ModelConfig, x: Float[Array, "... d_model"]
) -> Float[Array, "... d_model"]:
    """(x - mean) / √(variance + ε) · scale + bias, computed in at least float32."""
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    centred = wide - wide.mean(-1, keepdims=True)
    variance = jnp.square(centred).mean(-1, keepdims=True)
    scale, bias = (jnp.broadcast_to(params[name], x.shape) for name in ("scale", "bias"))
    return (centred * jax.lax.rsqrt(variance + config.norm_epsilon) * scale + bias).astype(x.dtype)
