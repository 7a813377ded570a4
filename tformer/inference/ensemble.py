"""Several models with one vocabulary that predict each token together."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from tformer.config.model import ModelConfig
from tformer.layers.linear import Params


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
