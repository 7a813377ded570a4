"""Canon layers (Allen-Zhu, 2025): a block whose sub-layers read each token with its neighbours.

Attention then need not spend heads, or early steps, on finding the token before.
"""

import functools
from typing import TYPE_CHECKING

import jax
from jaxtyping import Array

from tformer.config.model import Layer, ModelConfig
from tformer.layers.call import Call
from tformer.layers.convolution import convolution, init_convolution
from tformer.layers.linear import Params
from tformer.layers.norm import widened
from tformer.layers.slots import no_cost

if TYPE_CHECKING:
    from tformer.layers.block import SubLayer

_TOKENS = 3
_CONVOLVED = ("self_attention", "feed_forward")


def init_canon(key: Array, config: ModelConfig) -> Params:
    """A convolution for self-attention, and one for the feed-forward network.

    Each multiplies every feature on its own, by a factor for each neighbour. So its weights are a
    `scale`, as a norm's are, and like every `scale` they have no weight decay.
    """
    keys = zip(_CONVOLVED, jax.random.split(key), strict=True)
    return {name: {"scale": init_convolution(own, _TOKENS, config.d_model)} for name, own in keys}


def canon(
    params: Params, config: ModelConfig, x: Array, sublayers: dict[str, "SubLayer"], call: Call
) -> Array:
    """The paper's wiring, but self-attention and the feed-forward read x + convolution(x).

    The convolution sees a token and the two before it, or in an encoder one on either side.
    """

    def with_neighbours(name: str, x: Array) -> Array:
        if name not in params:
            return x
        ahead = 0 if call.causal else _TOKENS // 2
        nearby = convolution(params[name]["scale"], widened(x), call.within(f"canon/{name}"), ahead)
        return x + nearby.astype(x.dtype)

    for name, sublayer in sublayers.items():
        x = sublayer.residual(x, functools.partial(with_neighbours, name))
    return x


CANON = Layer("canon", init_canon, canon, no_cost)
