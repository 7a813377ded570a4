"""Token dropout: hides some of a model's input tokens, so that it relies on no single one."""

import jax.numpy as jnp
from jaxtyping import Array

from tformer.data.tokenizer import Tokenizer
from tformer.kernels.dropout import dropout, split_dropout_key
from tformer.kernels.implementation import Implementation
from tformer.layers.linear import Params
from tformer.tasks.task import Loss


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
