"""Layer normalisation, and RMSNorm (Zhang and Sennrich, 2019). Both compute in at least float32."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tformer.config.model import Layer, ModelConfig
from tformer.kernels.broadcast import for_each_token
from tformer.layers.call import Call
from tformer.layers.linear import Params
from tformer.layers.slots import by_name, choose_layer, no_cost


def init_norm(key: Array, config: ModelConfig) -> Params:
    """The parameters of the layer that `config.norm` names."""
    return choose_layer(config, "norm", NORMS).init(key, config)


def norm(
    params: Params, config: ModelConfig, x: Float[Array, "... d_model"], call: Call
) -> Float[Array, "... d_model"]:
    """Applies the layer that `config.norm` names."""
    return choose_layer(config, "norm", NORMS).apply(params, config, x, call)


def init_layer_norm(key: Array, config: ModelConfig) -> Params:
    """LayerNorm's parameters: a scale of one and, if the model has biases, a bias of zero."""
    params = init_rms_norm(key, config)
    return params | {"bias": jnp.zeros_like(params["scale"])} if config.bias else params


def layer_norm(
    params: Params, config: ModelConfig, x: Float[Array, "... d"], call: Call
) -> Float[Array, "... d"]:
    """(x - mean) / √(variance + ε) · scale + bias."""
    wide = widened(x)
    y = rms_norm(params, config, wide - wide.mean(-1, keepdims=True), call)
    if config.bias:
        y += for_each_token(params["bias"], y.shape, call.implementation)
    return y.astype(x.dtype)


def init_rms_norm(key: Array, config: ModelConfig) -> Params:
    """RMSNorm's parameters: a scale of one."""
    return {"scale": jnp.ones(config.d_model, jnp.float32)}


def rms_norm(
    params: Params, config: ModelConfig, x: Float[Array, "... d"], call: Call
) -> Float[Array, "... d"]:
    """x / √(mean(x²) + ε) · scale."""
    wide = widened(x)
    inverse = jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + config.norm_epsilon)
    scale = for_each_token(params["scale"], x.shape, call.implementation)
    return (wide * inverse * scale).astype(x.dtype)


def widened(x: Array) -> Array:
    """`x` as float32, unless it is wider already."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


NORMS = by_name(
    Layer("layer", init_layer_norm, layer_norm, no_cost),
    Layer("rms", init_rms_norm, rms_norm, no_cost),
)
