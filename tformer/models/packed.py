"""The model on a packed batch, as all three objectives use it."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from tformer.config.model import ModelConfig
from tformer.kernels.implementation import Implementation
from tformer.layers.linear import Params
from tformer.models.tokens import Tokens
from tformer.models.transformer import final_vectors


def predicting_vectors(
    params: Params,
    config: ModelConfig,
    batch: Mapping[str, Array],
    dtype: DTypeLike,
    implementation: Implementation,
    dropout_key: Array | None = None,
    remat: bool = False,
) -> Float[Array, "rows targets d_model"]:
    """The vector that predicts each of `batch["targets"]`: at every token, or at `places` only."""
    tokens = Tokens(batch["tokens"], batch["segment_ids"])
    source = (
        Tokens(batch["source"], batch["source_segment_ids"]) if config.is_encoder_decoder else None
    )
    x = final_vectors(params, config, tokens, source, dtype, implementation, dropout_key, remat)
    return jnp.take_along_axis(x, batch["places"][..., None], axis=-2) if "places" in batch else x
