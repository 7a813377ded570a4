"""The cross-entropy of a batch's target tokens, which is the loss of every language model."""

from collections.abc import Callable

import jax
from jax.typing import DTypeLike
from jaxtyping import Array

from tformer.config.model import ModelConfig
from tformer.kernels.implementation import Implementation
from tformer.kernels.vocabulary_loss import vocabulary_loss
from tformer.layers.call import Call
from tformer.layers.embedding import logit_factors
from tformer.layers.linear import Params
from tformer.models.packed import predicting_vectors, with_totals


def token_loss(
    config: ModelConfig,
    label_smoothing: float,
    dtype: DTypeLike,
    implementation: Implementation,
    remat: bool = False,
    z_loss: float = 0.0,
) -> Callable[[Params, dict[str, Array], Array], tuple[Array, Array, dict]]:
    """The loss function for predicting tokens: cross-entropy summed over the targets.

    Only the batch's `weights` say which targets count, never their token ids.
    """

    def loss(params: Params, batch: dict[str, Array], keys: Array) -> tuple[Array, Array, dict]:
        call = Call(dropout_key=keys, implementation=implementation, remat=remat)
        x = predicting_vectors(params, config, batch, call, dtype)
        (x, table), weights = logit_factors(params["embedding"], config, x), batch["weights"]
        scored = batch["targets"], weights, label_smoothing, implementation
        total = vocabulary_loss(x, table, *scored, z_loss=z_loss, cap=config.logit_cap)
        return with_added_losses(total, batch, call)

    return loss


def with_added_losses(
    total: Array, batch: dict[str, Array], call: Call
) -> tuple[Array, Array, dict]:
    """What a `Task.loss` returns: `total` plus the layers' added losses, its weight, and metrics.

    A layer's loss is a mean, and counts as if each target had it.
    """
    weight = with_totals(batch)["total_weight"][0]
    losses, metrics = jax.tree.map(lambda mean: mean * weight, (call.aux.losses, call.aux.metrics))
    return total + sum(losses.values()), batch["weights"].sum(), metrics | losses
