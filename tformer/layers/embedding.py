"""Tokens to vectors and vectors to logits, through one shared table (section 3.4 of the paper)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tformer.config.model import ModelConfig
from tformer.errors import ConfigError
from tformer.kernels.matmul import wide_dot
from tformer.layers.linear import Params
from tformer.layers.positions import sinusoidal_positions


def init_embedding(key: Array, config: ModelConfig) -> Params:
    """The table of tokens and, where positions are learned, a table of them for each stack."""
    if config.vocab_size is None:
        raise ConfigError("model.vocab_size is not set: use ModelConfig(vocab_size=...)")
    rows = {"tokens": config.vocab_size}
    if config.positions == "learned" and config.encoder_layers:
        rows["encoder_positions"] = config.max_positions
    if config.positions == "learned" and config.decoder_layers:
        rows["decoder_positions"] = config.max_positions
    # `embed` multiplies by √d_model, so vectors start with a variance of one.
    normal = jax.nn.initializers.normal(config.d_model**-0.5, jnp.float32)
    return {
        name: normal(jax.random.fold_in(key, index), (count, config.d_model))
        for index, (name, count) in enumerate(rows.items())
    }


def embed(
    params: Params,
    config: ModelConfig,
    tokens: Int[Array, "... length"],
    positions: Int[Array, "... length"],
    stack_name: str,
) -> Float[Array, "... length d_model"]:
    """√d_model times each token's embedding, plus the vector of its position."""
    x = _look_up(params["tokens"], tokens) * config.d_model**0.5
    if config.positions == "learned":
        place = _look_up(params[f"{stack_name}_positions"], positions) * config.d_model**0.5
    else:
        place = sinusoidal_positions(positions, config.d_model).astype(x.dtype)
    return x + jnp.broadcast_to(place, x.shape)


def to_logits(params: Params, x: Float[Array, "... d_model"]) -> Float[Array, "... vocab"]:
    """The last linear layer: a token's logit is the dot product of `x` with its embedding."""
    return wide_dot(x, params["tokens"].T)


def _look_up(table: Float[Array, "rows d"], ids: Int[Array, "..."]) -> Float[Array, "... d"]:
    # Traced ids cannot be checked. One out of range gives NaN here, not a neighbour's vector.
    return jnp.asarray(table).at[ids].get(mode="fill", wrap_negative_indices=False)
