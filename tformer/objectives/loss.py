"""The cross-entropy of a batch's target tokens, which is the loss of all three objectives."""

from collections.abc import Callable

from jax.typing import DTypeLike
from jaxtyping import Array

from tformer.config.model import ModelConfig
from tformer.kernels.implementation import Implementation
from tformer.kernels.vocabulary_loss import vocabulary_loss
from tformer.layers.embedding import logit_factors
from tformer.layers.linear import Params
from tformer.models.packed import predicting_vectors


def token_loss(
    config: ModelConfig,
    label_smoothing: float,
    dtype: DTypeLike,
    implementation: Implementation,
    remat: bool = False,
) -> Callable[[Params, dict[str, Array], Array], tuple[Array, Array, dict]]:
    """Cross-entropy summed over the targets. Their weights say which count, token ids never."""

    def loss(params: Params, batch: dict[str, Array], keys: Array) -> tuple[Array, Array, dict]:
        x = predicting_vectors(params, config, batch, dtype, implementation, keys, remat)
        (x, table), weights = logit_factors(params["embedding"], config, x), batch["weights"]
        total = vocabulary_loss(
            x, table, batch["targets"], weights, label_smoothing, implementation
        )
        return total, weights.sum(), {}

    return loss
