"""One layer of the encoder or the decoder (section 3.1 of the paper)."""

import jax
from jaxtyping import Array, Bool, Float, Int

from tformer.config.model import ModelConfig
from tformer.errors import InputError
from tformer.kernels.dropout import dropout, split_dropout_key
from tformer.kernels.implementation import Implementation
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
from tformer.layers.norm import init_layer_norm, layer_norm


def init_block(key: Array, config: ModelConfig, *, cross_attention: bool = False) -> Params:
    """Each sub-layer and its norm. A block with `cross_attention` needs a memory to attend to."""
    keys = jax.random.split(key, 3)
    sublayers = {
        "self_attention": init_multi_head_attention(keys[0], config),
        "feed_forward": init_feed_forward(keys[1], config),
    }
    if cross_attention:
        sublayers["cross_attention"] = init_multi_head_attention(keys[2], config)
    return sublayers | {f"{name}_norm": init_layer_norm(config) for name in sublayers}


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
    dropout_key: Array | None = None,
    implementation: Implementation = "plain",
) -> Float[Array, "... length d_model"]:
    """Self-attention, cross-attention to `memory` if there is one, and the feed-forward network.

    `causal` and `mask` limit the self-attention; segment ids limit both attentions.
    """
    x, memory = checked_vectors(config, x, memory, segment_ids, memory_segment_ids, mask)
    own = Visibility(causal, segment_ids, segment_ids, mask)
    cross = Visibility(False, segment_ids, memory_segment_ids)
    offered = project_memory(params, config, memory, implementation)
    return cached_block(params, config, x, offered, own, cross, None, dropout_key, implementation)[
        0
    ]


def project_memory(
    params: Params, config: ModelConfig, memory: Array | None, implementation: Implementation
) -> KeyValues | None:
    """The keys and values that a block's cross-attention draws from the memory."""
    if (memory is None) == ("cross_attention" in params):
        raise InputError("pass a memory if, and only if, the block has cross_attention=True")
    if memory is None:
        return None
    return project_key_values(params["cross_attention"], config, memory, implementation)


def cached_block(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "... length d_model"],
    memory: KeyValues | None,
    own: Visibility,
    cross: Visibility,
    past: KeyValues | None,
    dropout_key: Array | None,
    implementation: Implementation,
) -> tuple[Float[Array, "... length d_model"], KeyValues]:
    """The block itself. `x` continues `past`, if any; returns the keys and values of both too."""
    keys = iter(split_dropout_key(dropout_key, 5))
    pre_norm = config.norm_placement == "pre"

    def enter(name: str, x: Array) -> Array:
        return layer_norm(params[f"{name}_norm"], config, x) if pre_norm else x

    def leave(name: str, x: Array, output: Array) -> Array:
        x = x + dropout(output, config.dropout, next(keys), implementation)
        return x if pre_norm else layer_norm(params[f"{name}_norm"], config, x)

    h = enter("self_attention", x)
    seen = project_key_values(params["self_attention"], config, h, implementation)
    seen = seen if past is None else past.write(seen, own.offset)
    h = attend(params["self_attention"], config, h, seen, own, next(keys), implementation)
    x = leave("self_attention", x, h)

    if memory is not None:
        h = enter("cross_attention", x)
        h = attend(params["cross_attention"], config, h, memory, cross, next(keys), implementation)
        x = leave("cross_attention", x, h)

    h = enter("feed_forward", x)
    h = feed_forward(params["feed_forward"], config, h, implementation=implementation)
    return leave("feed_forward", x, h), seen
