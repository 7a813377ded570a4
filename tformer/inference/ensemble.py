"""Several models with one vocabulary that predict each token together."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from tformer.config.model import ModelConfig
from tformer.errors import InputError
from tformer.layers.linear import Params

if TYPE_CHECKING:
    from tformer.inference.model import Model


@struct.dataclass
class Member:
    """One model of an ensemble, as a pytree for compiled code. A lone model is a single member."""

    params: Params
    config: ModelConfig = struct.field(pytree_node=False)


def combined(logits: Sequence[Float[Array, "... vocab"]]) -> Float[Array, "... vocab"]:
    """Logits whose softmax is the mean of the members' probabilities.

    They keep the members' mean offset, because a repetition penalty depends on a logit's sign.
    """
    if len(logits) == 1:
        return logits[0]
    totals = jax.nn.logsumexp(stacked := jnp.stack(logits), -1, keepdims=True)
    return jax.nn.logsumexp(stacked - totals, 0) - math.log(len(logits)) + totals.mean(0)


def with_others(model: "Model", others: Iterable[tuple[str, "Model"]]) -> "Model":
    """`model`, predicting together with these named ones. Its settings and its tokenizer hold."""
    for name, other in others:
        other.require_head(f"put {name} in an ensemble")
        if other.objective is not model.objective:
            raise InputError(
                f"{name} cannot join the ensemble: its objective is {other.objective.name}, "
                f"and the first model's is {model.objective.name}"
            )
        if _vocabulary(other) != _vocabulary(model):
            raise InputError(
                f"{name} cannot join the ensemble: it has another vocabulary. Train all its models "
                "on the same text, or with one --tokenizer.file"
            )
        if other.config.labels != model.config.labels:
            raise InputError(f"{name} cannot join the ensemble: it has other labels")
        if model.config.labels and (other.config.token_types > 1) != (model.config.token_types > 1):
            raise InputError(f"{name} cannot join the ensemble: only one of them has token types")
        model = dataclasses.replace(
            model,
            others=(*model.others, *other.members),
            context=min(model.context, other.context),
            results={},
        )
    return model


def _vocabulary(model: "Model") -> tuple:
    """What must be equal for the token ids of two models to mean the same."""
    tokenizer = model.tokenizer
    if tokenizer is None:
        return (model.config.vocab_size,)
    return tokenizer.vocabulary(), tokenizer.start_id, tokenizer.end_id
