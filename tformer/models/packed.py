"""The model on a packed batch, as every objective uses it."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from tformer.config.model import ModelConfig
from tformer.layers.call import Call
from tformer.layers.linear import Params
from tformer.models.tokens import Tokens
from tformer.models.transformer import hidden_states

Batch = Mapping[str, Array]
MODEL_INPUTS = {"tokens", "segment_ids", "weights"}  # The least that a batch needs.
UNMASKED_ROWS = "across_documents"  # In a batch that has this key, each row is one whole text.


def predicting_vectors(
    params: Params, config: ModelConfig, batch: Batch, call: Call, dtype: DTypeLike
) -> Float[Array, "rows targets d_model"]:
    """The vector that predicts each of `batch["targets"]`: at every token, or at `places` only."""
    batch, source = with_totals(batch), None
    count, types = batch["total_tokens"][0], batch.get("token_types")
    segment_ids = None if UNMASKED_ROWS in batch else batch["segment_ids"]
    tokens = Tokens(batch["tokens"], segment_ids, count=count, types=types)
    if "source" in batch:
        source = Tokens(
            batch["source"], batch["source_segment_ids"], count=batch["total_source"][0]
        )
    x = hidden_states(params, config, tokens, source, call, dtype)
    return jnp.take_along_axis(x, batch["places"][..., None], axis=-2) if "places" in batch else x


def with_totals(batch: Batch) -> dict[str, Array]:
    """Adds the whole batch's counts of tokens to each row, so that each micro-batch has them.

    A loss that a layer adds is a mean over all real tokens, and the cross-entropy over the scored
    ones. With both totals, neither depends on how the batch is cut.
    """
    if not batch.keys() >= MODEL_INPUTS:  # A task has replaced the batch.
        return {**batch}
    totals = {"total_tokens": (batch["segment_ids"] != 0).sum()}
    totals["total_weight"] = batch["weights"].sum()
    if "source" in batch:
        totals["total_source"] = (batch["source_segment_ids"] != 0).sum()
    return {name: jnp.full(len(batch["tokens"]), total) for name, total in totals.items()} | {
        **batch
    }
