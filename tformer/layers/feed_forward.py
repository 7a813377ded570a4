"""The position-wise feed-forward network (section 3.3 of the paper)."""

import jax
from jaxtyping import Array, Float

from tformer.config.model import ModelConfig
from tformer.kernels.implementation import Implementation
from tformer.layers.linear import Params, init_linear, linear


def init_feed_forward(key: Array, config: ModelConfig) -> Params:
    """W1 and b1 as `expand`, W2 and b2 as `contract`."""
    expand_key, contract_key = jax.random.split(key)
    return {
        "expand": init_linear(expand_key, config.d_model, config.d_ff),
        "contract": init_linear(contract_key, config.d_ff, config.d_model),
    }


def feed_forward(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "... d_model"],
    *,
    implementation: Implementation = "plain",
) -> Float[Array, "... d_model"]:
    """max(0, x W1 + b1) W2 + b2."""
    hidden = jax.nn.relu(linear(params["expand"], x, implementation))
    return linear(params["contract"], hidden, implementation)
