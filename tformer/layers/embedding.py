"""Tokens to vectors and vectors to logits (section 3.4 of the paper)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tformer.config.model import ModelConfig
from tformer.errors import ConfigError
from tformer.kernels.implementation import Implementation
from tformer.kernels.matmul import stored_dot
from tformer.kernels.mesh import replicated, shards
from tformer.kernels.vocabulary_loss import soft_capped, vocabulary_loss
from tformer.layers.call import Call
from tformer.layers.feed_forward import ACTIVATIONS
from tformer.layers.linear import Params, init_linear, linear
from tformer.layers.norm import init_norm, norm
from tformer.layers.taps import Tap, no_tap


def init_embedding(key: Array, config: ModelConfig) -> Params:
    """The embedding table `tokens`, and any parameters that the output layer has beside it."""
    if config.vocab_size is None:
        raise ConfigError(
            "model.vocab_size is not set: use ModelConfig(vocab_size=...). A task that has a "
            "tokenizer may leave it unset, if it calls init_model only inside its init"
        )
    keys, width = [jax.random.fold_in(key, index) for index in range(4)], config.d_model
    params: Params = {"tokens": init_table(keys[0], config.vocab_size, config)}
    if not config.tie_embeddings:
        params["output"] = init_table(keys[1], config.vocab_size, config)
    if config.output_transform:
        params["transform"] = init_linear(keys[2], width, width, config.bias)
        params["transform_norm"] = init_norm(keys[3], config)
    if config.logit_bias:
        params["bias"] = jnp.zeros(config.vocab_size, jnp.float32)
    return params


def embed(
    params: Params,
    config: ModelConfig,
    tokens: Int[Array, "... length"] | Float[Array, "... length d_model"],
    position_vectors: Float[Array, "... length d_model"] | None,
    tap: Tap = no_tap,
) -> Float[Array, "... length d_model"]:
    """√d_model times each token's embedding, plus the vector of its position.

    Vectors in place of the tokens stand for rows of the table.
    """
    are_ids = jnp.issubdtype(tokens.dtype, jnp.integer)
    # Where replicas are split too, XLA would otherwise gather the vectors of the whole batch.
    is_hybrid = shards("data") > 1 and shards("fsdp") > 1
    table = replicated(params["tokens"]) if is_hybrid else params["tokens"]
    rows = look_up(table, tokens) if are_ids else tokens
    x = tap("embeddings", rows * config.input_scale)
    if position_vectors is None:
        return x
    return x + tap("positions", jnp.broadcast_to(position_vectors.astype(x.dtype), x.shape))


def to_logits(
    params: Params, config: ModelConfig, x: Float[Array, "... d_model"]
) -> Float[Array, "... vocab"]:
    """The last linear layer: a token's logit is the dot product of `x` with its row."""
    x, table = _output_layer(params, config, x)
    logits = stored_dot(x, table, transpose=True)
    if config.logit_bias:
        logits += jnp.broadcast_to(params["bias"], logits.shape)
    return soft_capped(logits, config.logit_cap)


def summed_cross_entropy(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "... d_model"],
    targets: Int[Array, "..."],
    weights: Float[Array, "..."],
    label_smoothing: float,
    z_loss: float,
    implementation: Implementation,
) -> Float[Array, ""]:
    """The weighted sum of the cross-entropies between `to_logits` and the targets."""
    scored = targets, weights, label_smoothing, implementation
    x, table = _logit_factors(params, config, x)
    return vocabulary_loss(x, table, *scored, z_loss=z_loss, cap=config.logit_cap)


def _logit_factors(
    params: Params, config: ModelConfig, x: Float[Array, "... d_model"]
) -> tuple[Float[Array, "... d"], Float[Array, "vocab d"]]:
    """Two matrices whose product is `to_logits` before any cap, for a loss that goes in chunks."""
    x, table = _output_layer(params, config, x)
    if not config.logit_bias:
        return x, table
    return jnp.append(x, jnp.ones_like(x[..., :1]), -1), jnp.column_stack([table, params["bias"]])


def _output_layer(params: Params, config: ModelConfig, x: Array) -> tuple[Array, Array]:
    if config.output_transform:
        x = ACTIVATIONS[config.activation](linear(params["transform"], x))
        x = norm(params["transform_norm"], config, x, Call(shape=x.shape[:-1]))
    return x * config.output_scale, params["tokens" if config.tie_embeddings else "output"]


def init_table(key: Array, rows: int, config: ModelConfig) -> Float[Array, "rows d_model"]:
    """An embedding table whose rows have a length of about one: under µP, at the base width."""
    draw = jax.nn.initializers.normal(config.base_width**-0.5, jnp.float32)
    return draw(key, (rows, config.d_model))


def look_up(table: Float[Array, "rows d"], ids: Int[Array, "..."]) -> Float[Array, "... d"]:
    """The table's rows for these ids.

    Traced ids cannot be checked, so one that is out of range gives NaN, and not another's vector.
    """
    return jnp.asarray(table).at[ids].get(mode="fill", wrap_negative_indices=False)
