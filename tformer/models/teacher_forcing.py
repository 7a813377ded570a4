"""The model on a packed batch of pairs, with the decoder reading the true target so far."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from tformer.config.model import ModelConfig
from tformer.kernels.implementation import Implementation
from tformer.layers.linear import Params
from tformer.layers.positions import positions_in_segments
from tformer.models.tokens import Tokens
from tformer.models.transformer import final_vectors


def teacher_forced(
    params: Params,
    config: ModelConfig,
    batch: Mapping[str, Array],
    start_id: int,
    dtype: DTypeLike,
    implementation: Implementation,
    dropout_key: Array | None = None,
) -> Float[Array, "rows length d_model"]:
    """The vector that predicts each token of `batch["target"]`, from the tokens before it."""
    segment_ids = batch["target_segment_ids"]
    positions = positions_in_segments(segment_ids)
    shifted = jnp.where(positions == 0, start_id, jnp.roll(batch["target"], 1, axis=-1))
    source = Tokens(batch["source"], batch["source_segment_ids"])
    tokens = Tokens(shifted, segment_ids, positions)
    return final_vectors(params, config, tokens, source, dtype, implementation, dropout_key)
