"""Tokens to vectors and vectors to logits (section 3.4 of the paper)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tformer.config.model import ModelConfig
from tformer.errors import ConfigError
from tformer.kernels.matmul import wide_dot
from tformer.layers.linear import Params


def init_embedding(key: Array, config: ModelConfig) -> Params:
    """The table of `tokens` and, unless the two are tied, that of the `output`."""
    if config.vocab_size is None:
        raise ConfigError("model.vocab_size is not set: use ModelConfig(vocab_size=...)")
    names = ["tokens"] if config.tie_embeddings else ["tokens", "output"]
    return {
        name: init_table(jax.random.fold_in(key, index), config.vocab_size, config)
        for index, name in enumerate(names)
    }


def embed(
    params: Params,
    config: ModelConfig,
    tokens: Int[Array, "... length"],
    position_vectors: Float[Array, "... length d_model"] | None,
) -> Float[Array, "... length d_model"]:
    """√d_model times each token's embedding, plus the vector of its position."""
    x = look_up(params["tokens"], tokens) * table_scale(config)
    if position_vectors is None:
        return x
    return x + jnp.broadcast_to(position_vectors.astype(x.dtype), x.shape)


def output_table(params: Params, config: ModelConfig) -> Float[Array, "vocab d_model"]:
    """The weights of the last linear layer. Under µP, logits do not grow with the width."""
    table = params["tokens" if config.tie_embeddings else "output"]
    return table / config.widening if config.base_width else table


def to_logits(
    params: Params, config: ModelConfig, x: Float[Array, "... d_model"]
) -> Float[Array, "... vocab"]:
    """The last linear layer: a token's logit is the dot product of `x` with its row."""
    return wide_dot(x, output_table(params, config).T)


def init_table(key: Array, rows: int, config: ModelConfig) -> Float[Array, "rows d_model"]:
    """Vectors that have a variance of one once they are multiplied by `table_scale`."""
    normal = jax.nn.initializers.normal(1 / table_scale(config), jnp.float32)
    return normal(key, (rows, config.d_model))


def table_scale(config: ModelConfig) -> float:
    """√d_model. Under µP it stays that of the base width."""
    return (config.base_width or config.d_model) ** 0.5


def look_up(table: Float[Array, "rows d"], ids: Int[Array, "..."]) -> Float[Array, "... d"]:
    """Traced ids cannot be checked. One out of range gives NaN here, not a neighbour's vector."""
    return jnp.asarray(table).at[ids].get(mode="fill", wrap_negative_indices=False)
