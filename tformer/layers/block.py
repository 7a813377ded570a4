"""One layer of the encoder or the decoder (section 3.1 of the paper)."""

import dataclasses
from collections.abc import Callable

import jax
from jaxtyping import Array, Float

from tformer.config.model import Layer, ModelConfig
from tformer.kernels.dropout import dropout, split_dropout_key
from tformer.kernels.mesh import spread
from tformer.layers.call import Call
from tformer.layers.canon import CANON
from tformer.layers.experts import EXPERTS
from tformer.layers.feed_forward import DENSE, GATED
from tformer.layers.gated_delta import GATED_DELTA
from tformer.layers.linear import Params
from tformer.layers.multi_head import ATTENTION, init_multi_head_attention, multi_head_attention
from tformer.layers.norm import init_norm, norm
from tformer.layers.slots import by_name, choose_layer, no_cost, no_parameters
from tformer.layers.taps import tap_each

Vectors = Float[Array, "... length d_model"]


def init_block(key: Array, config: ModelConfig, *, cross_attention: bool = False) -> Params:
    """Random parameters for `block`. With `cross_attention`, the block needs a memory.

    >>> config = tformer.ModelConfig(d_model=16, d_ff=32, num_heads=2)
    >>> sorted(tformer.init_block(jax.random.key(0), config))
    ['feed_forward', 'feed_forward_norm', 'self_attention', 'self_attention_norm']
    """
    keys = jax.random.split(key, 7)
    params = {
        "self_attention": choose_layer(config, "mixer", MIXERS).init(keys[0], config),
        "feed_forward": choose_layer(config, "feed_forward", FEED_FORWARDS).init(keys[1], config),
    }
    if cross_attention:
        params["cross_attention"] = init_multi_head_attention(keys[2], config)
    for name, norm_key in zip([*params], keys[3:], strict=False):
        params[f"{name}_norm"] = init_norm(norm_key, config)
        if config.norm_placement == "sandwich":
            params[f"{name}_output_norm"] = init_norm(jax.random.fold_in(norm_key, 1), config)
    if variant := choose_layer(config, "block", BLOCKS).init(keys[6], config):
        params["variant"] = variant
    return params


def block(params: Params, config: ModelConfig, x: Vectors, call: Call) -> Vectors:
    """Self-attention, cross-attention in a decoder that has an encoder, and the feed-forward."""
    keys = split_dropout_key(call.dropout_key, 7)  # Two for each sub-layer, and one for the wiring.
    mixer = choose_layer(config, "mixer", MIXERS).apply
    feed_forward = choose_layer(config, "feed_forward", FEED_FORWARDS).apply
    sublayers = [SubLayer("self_attention", mixer, params, config, call, keys[0], keys[1])]
    if "cross_attention" in params:
        cross = "cross_attention", multi_head_attention, params, config, call.across()
        sublayers.append(SubLayer(*cross, keys[2], keys[3]))
    sublayers.append(SubLayer("feed_forward", feed_forward, params, config, call, keys[5], keys[4]))

    wiring, named = choose_layer(config, "block", BLOCKS).apply, {s.name: s for s in sublayers}
    own_call = dataclasses.replace(call, dropout_key=keys[6])
    x = wiring(params.get("variant", {}), config, spread(x), named, own_call)
    return tap_each(call.tap, "output", x)  # A user's block may have several residual streams.


def sequential(
    params: Params, config: ModelConfig, x: Vectors, sublayers: dict[str, "SubLayer"], call: Call
) -> Vectors:
    """The paper's wiring: one sub-layer after the other, each with a residual connection."""
    for sublayer in sublayers.values():
        x = sublayer.residual(x)
    return x


def parallel(
    params: Params, config: ModelConfig, x: Vectors, sublayers: dict[str, "SubLayer"], call: Call
) -> Vectors:
    """All sub-layers read the block's input, and their outputs are summed, as in GPT-NeoX.

    With post-norm there is one sum to normalise, so only the feed-forward network's norm is used.
    """
    if config.norm_placement == "post":
        total = sum((each.apply(x) for each in sublayers.values()), x)
        return sublayers["feed_forward"].norm(spread(total))
    return spread(sum((each.apply(each.norm(x)) for each in sublayers.values()), x))


BLOCKS = by_name(
    Layer("sequential", no_parameters, sequential, no_cost),
    Layer("parallel", no_parameters, parallel, no_cost),
    CANON,
)
MIXERS = by_name(ATTENTION, GATED_DELTA)
FEED_FORWARDS = by_name(DENSE, GATED, EXPERTS)


@dataclasses.dataclass(frozen=True)
class SubLayer:
    """A sub-layer with its norm, as the block slot gets it. `params` are the whole block's."""

    name: str
    layer: Callable[[Params, ModelConfig, Vectors, Call], Vectors]
    params: Params
    config: ModelConfig
    call: Call
    layer_key: Array | None
    output_key: Array | None

    def residual(self, x: Vectors, before: Callable[[Vectors], Vectors] = lambda x: x) -> Vectors:
        """LayerNorm(x + Sublayer(x)), or with pre-norm x + Sublayer(LayerNorm(x)).

        `before` changes what the sub-layer reads, and leaves the residual connection as it is.
        """
        if self.config.norm_placement == "post":
            return self.norm(spread(x + self.apply(before(x))))
        return spread(x + self.apply(before(self.norm(x))))

    def apply(self, x: Vectors) -> Vectors:
        """The sub-layer, a sandwich's second norm, and dropout on the output (section 5.4)."""
        call = self.call.within(self.name, dropout_key=self.layer_key)
        x = self.layer(self.params.get(self.name, {}), self.config, call.tap("input", x), call)
        if self.config.norm_placement == "sandwich":
            x = self._normalized(f"{self.name}_output_norm", x)
        x = call.tap("output", x)
        return dropout(x, self.config.dropout, self.output_key, call.implementation)

    def norm(self, x: Vectors) -> Vectors:
        """The sub-layer's own norm."""
        return self._normalized(f"{self.name}_norm", x)

    def _normalized(self, name: str, x: Vectors) -> Vectors:
        call = self.call.within(name, dropout_key=None)
        return norm(self.params.get(name, {}), self.config, x, call)
