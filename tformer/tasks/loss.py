"""The loss of every language model: the cross-entropy of a batch's targets, with token dropout."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from tformer.config.model import ModelConfig
from tformer.data.tokenizer import Tokenizer
from tformer.kernels.dropout import dropout, split_dropout_key
from tformer.kernels.implementation import Implementation
from tformer.layers.call import Call
from tformer.layers.embedding import summed_cross_entropy
from tformer.layers.linear import Params
from tformer.models.packed import predicting_vectors, with_totals
from tformer.tasks.task import Loss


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
        scored = batch["targets"], batch["weights"], label_smoothing, z_loss, implementation
        total = summed_cross_entropy(params["embedding"], config, x, *scored)
        return with_added_losses(total, batch, call)

    return loss


def batch_hidden_states(
    config: ModelConfig, dtype: DTypeLike, implementation: Implementation, remat: bool
) -> Callable[..., tuple]:
    """The function for `Task.hidden_states`: a vector for each token, and the added losses."""

    def hidden_states(
        params: Params, batch: dict[str, Array], keys: Array, *, return_shared: bool = False
    ) -> tuple:
        call = Call(dropout_key=keys, implementation=implementation, remat=remat)
        everywhere = {name: x for name, x in batch.items() if name != "places"}
        x = predicting_vectors(params, config, everywhere, call, dtype)
        added = with_added_losses(jnp.zeros(()), batch, call)[0]
        return (x, added, call.shared) if return_shared else (x, added)

    return hidden_states


def with_added_losses(
    total: Array, batch: dict[str, Array], call: Call
) -> tuple[Array, Array, dict]:
    """What a `Task.loss` returns: `total` plus the layers' added losses, its weight, and metrics.

    A layer's loss is a mean, and counts as if each target had it.
    """
    weight = with_totals(batch)["total_weight"][0]
    losses, metrics = jax.tree.map(lambda mean: mean * weight, (call.aux.losses, call.aux.metrics))
    return total + sum(losses.values()), batch["weights"].sum(), metrics | losses


def with_token_dropout(
    loss: Loss, rate: float, tokenizer: Tokenizer, implementation: Implementation
) -> Loss:
    """`loss`, with a share `rate` of the ordinary input tokens replaced by padding's id.

    Special tokens and the targets are left as they are.
    """
    if not rate:
        return loss
    special = sorted(tokenizer.special_ids)

    def with_gaps(ids: Array, key: Array | None) -> Array:
        kept = dropout(jnp.ones(ids.shape), rate, key, implementation) > 0
        return jnp.where(kept | jnp.isin(ids, jnp.array(special)), ids, tokenizer.pad_id)

    def noisy_loss(params: Params, batch: dict[str, Array], keys: Array) -> tuple:
        *own, rest = split_dropout_key(keys, 3)
        sides = zip(("source", "tokens"), own, strict=True)
        read = {name: with_gaps(batch[name], key) for name, key in sides if name in batch}
        return loss(params, batch | read, rest)  # type: ignore[arg-type]

    return noisy_loss
