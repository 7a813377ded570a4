"""One layer of the encoder or the decoder (section 3.1 of the paper)."""

import dataclasses

import jax
from jaxtyping import Array, Bool, Float, Int

from tformer.config.model import ModelConfig
from tformer.errors import InputError
from tformer.kernels.dropout import dropout, split_dropout_key
from tformer.kernels.implementation import Implementation
from tformer.kernels.mesh import spread
from tformer.layers.feed_forward import feed_forward, init_feed_forward
from tformer.layers.inputs import checked_vectors
from tformer.layers.linear import Params
from tformer.layers.masks import Visibility
from tformer.layers.multi_head import (
    KeyValues,
    attend,
    init_multi_head_attention,
    project_key_values,
)
from tformer.layers.norm import init_norm, norm
from tformer.layers.placing import count_positions, place_outside_stack
from tformer.layers.positions import Positions
from tformer.layers.slots import Call, within
from tformer.layers.taps import Tap, checks_its_tap, no_tap


@dataclasses.dataclass(frozen=True)
class Sight:
    """What all blocks of a stack share: who sees whom in each attention, and the positions.

    New keys and values go into a cache at `start`.
    """

    own: Visibility
    cross: Visibility
    placed: Positions
    start: int | Array = 0


def init_block(key: Array, config: ModelConfig, *, cross_attention: bool = False) -> Params:
    """Each sub-layer and its norm. A block with `cross_attention` needs a memory to attend to."""
    keys = jax.random.split(key, 6)
    sublayers = {
        "self_attention": init_multi_head_attention(keys[0], config),
        "feed_forward": init_feed_forward(keys[1], config),
    }
    if cross_attention:
        sublayers["cross_attention"] = init_multi_head_attention(keys[2], config)
    norms = zip(sublayers, keys[3:], strict=False)
    return sublayers | {f"{name}_norm": init_norm(key, config) for name, key in norms}


@checks_its_tap
def block(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "... length d_model"],
    memory: Float[Array, "... memory_length d_model"] | None = None,
    *,
    causal: bool = False,
    segment_ids: Int[Array, "... length"] | None = None,
    memory_segment_ids: Int[Array, "... memory_length"] | None = None,
    mask: Bool[Array, "... length length"] | None = None,
    positions: Int[Array, "... length"] | None = None,
    dropout_key: Array | None = None,
    implementation: Implementation = "plain",
    tap: Tap = no_tap,
) -> Float[Array, "... length d_model"]:
    """Self-attention, cross-attention to `memory` if there is one, and the feed-forward network.

    `causal` and `mask` limit the self-attention; segment ids limit both attentions. `positions`
    matter where they act inside attention, as rotary ones do: no vectors are added here.
    """
    x, memory = checked_vectors(config, x, memory, segment_ids, memory_segment_ids, mask)
    sight = Sight(
        Visibility(causal, segment_ids, segment_ids, mask, config.window),
        Visibility(False, segment_ids, memory_segment_ids),
        place_outside_stack(config, count_positions(x.shape[-2], segment_ids, positions), causal),
    )
    call = Call(dropout_key=dropout_key, implementation=implementation, causal=causal, tap=tap)
    offered = project_memory(params, config, memory, call)
    return cached_block(params, config, x, offered, sight, None, call)[0]


def project_memory(
    params: Params, config: ModelConfig, memory: Array | None, call: Call
) -> KeyValues | None:
    """The keys and values that a block's cross-attention draws from the memory."""
    if (memory is None) == ("cross_attention" in params):
        raise InputError("pass a memory if, and only if, the block has cross_attention=True")
    if memory is None:
        return None
    inner = within(call, "cross_attention")
    return project_key_values(params["cross_attention"], config, memory, Positions(), inner)


def cached_block(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "... length d_model"],
    memory: KeyValues | None,
    sight: Sight,
    past: KeyValues | None,
    call: Call,
) -> tuple[Float[Array, "... length d_model"], KeyValues]:
    """The block itself. `x` continues `past`, if any; returns the keys and values of both too."""
    keys = split_dropout_key(call.dropout_key, 6)
    pre_norm = config.norm_placement == "pre"

    def normed(name: str, x: Array) -> Array:
        inner = within(call, f"{name}_norm", dropout_key=None)
        return norm(params[f"{name}_norm"], config, x, inner)

    def enter(name: str, x: Array) -> Array:
        return call.tap(f"{name}/input", normed(name, x) if pre_norm else x)

    def leave(name: str, x: Array, output: Array, key: Array | None) -> Array:
        output = call.tap(f"{name}/output", output)
        x = spread(x + dropout(output, config.dropout, key, call.implementation))
        return x if pre_norm else normed(name, x)

    x = spread(x)
    h, inner = enter("self_attention", x), within(call, "self_attention", dropout_key=keys[0])
    seen = project_key_values(params["self_attention"], config, h, sight.placed, inner)
    seen = seen if past is None else past.write(seen, sight.start)
    h = attend(params["self_attention"], config, h, seen, sight.own, sight.placed, inner)
    x = leave("self_attention", x, h, keys[1])

    if memory is not None:
        h = enter("cross_attention", x)
        inner = within(call, "cross_attention", dropout_key=keys[2], cross=True)
        h = attend(params["cross_attention"], config, h, memory, sight.cross, Positions(), inner)
        x = leave("cross_attention", x, h, keys[3])

    h, inner = enter("feed_forward", x), within(call, "feed_forward", dropout_key=keys[5])
    h = feed_forward(params["feed_forward"], config, h, inner)
    return call.tap("output", leave("feed_forward", x, h, keys[4])), seen
