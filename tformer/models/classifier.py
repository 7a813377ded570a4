"""A classifier's head: from the vector that stands for a text to a logit for each label."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tformer.config.model import ModelConfig
from tformer.kernels.dropout import dropout
from tformer.layers.call import Call
from tformer.layers.linear import Params, init_linear, linear
from tformer.layers.norm import widened

_ACTIVATIONS = {"tanh": jnp.tanh, "relu": jax.nn.relu}


def init_classifier(key: Array, config: ModelConfig) -> Params:
    """The `classifier`, which starts with all labels equally likely, and any `pooler` before it."""
    width, has_pooler = config.d_model, config.pooler_activation != "none"
    params = {"classifier": init_linear(key, width, len(config.labels), has_pooler, zero=True)}
    return params | {"pooler": init_linear(key, width, width, True)} if has_pooler else params


def label_logits(
    params: Params, config: ModelConfig, x: Float[Array, "... d_model"], call: Call
) -> Float[Array, "... labels"]:
    """activation(x W_pooler + b) W + b, in float32. Without a pooler it is x W."""
    x = widened(x)
    if config.pooler_activation != "none":
        x = _ACTIVATIONS[config.pooler_activation](linear(params["pooler"], x))
        x = dropout(x, config.dropout, call.dropout_key, call.implementation)
    return linear(params["classifier"], x)
