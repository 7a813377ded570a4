"""Multi-head self- and cross-attention (section 3.2.2 of the paper)."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from tformer.config.model import ModelConfig
from tformer.kernels.implementation import Implementation
from tformer.layers.inputs import checked_vectors
from tformer.layers.linear import Params, init_linear, linear
from tformer.layers.masks import Visibility
from tformer.layers.norm import rms_norm
from tformer.layers.placing import count_positions, place_outside_stack
from tformer.layers.positions import Positions, rotate
from tformer.layers.slots import Call, shaped_like
from tformer.layers.softmax_layer import ATTENTIONS
from tformer.layers.taps import Tap, checks_its_tap, no_tap


@struct.dataclass
class KeyValues:
    """What a sequence offers to each head, as Kᵀ and V. Decoding keeps it from step to step."""

    key: Float[Array, "... kv_heads d_k length"]
    value: Float[Array, "... kv_heads length d_v"]

    def write(self, new: "KeyValues", start: int | Array) -> "KeyValues":
        """A copy with `new` at the positions from `start` on, which may differ by row."""
        if jnp.ndim(start):
            return jax.vmap(KeyValues.write)(self, new, start)
        put = jax.lax.dynamic_update_slice_in_dim
        return KeyValues(put(self.key, new.key, start, -1), put(self.value, new.value, start, -2))


def init_multi_head_attention(key: Array, config: ModelConfig) -> Params:
    """W^Q, W^K, W^V and W^O. The heads' matrices stand side by side in each."""
    keys = jax.random.split(key, 5)
    shapes = {
        "query": (config.d_model, config.num_heads * config.key_width),
        "key": (config.d_model, config.key_value_heads * config.key_width),
        "value": (config.d_model, config.key_value_heads * config.value_width),
        "output": (config.num_heads * config.value_width, config.d_model),
    }
    params = {
        name: init_linear(keys[index], *shape, config.bias)
        for index, (name, shape) in enumerate(shapes.items())
    }
    for name in ("query_norm", "key_norm") if config.qk_norm else ():
        params[name] = {"scale": jnp.ones(config.key_width, jnp.float32)}
    if variant := config.layer("attention", ATTENTIONS).init(keys[4], config):
        params["variant"] = variant
    return params


@checks_its_tap
def multi_head_attention(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "... q d_model"],
    memory: Float[Array, "... k d_model"] | None = None,
    *,
    causal: bool = False,
    segment_ids: Int[Array, "... q"] | None = None,
    memory_segment_ids: Int[Array, "... k"] | None = None,
    mask: Bool[Array, "... q k"] | None = None,
    positions: Int[Array, "... q"] | None = None,
    dropout_key: Array | None = None,
    implementation: Implementation = "plain",
    tap: Tap = no_tap,
) -> Float[Array, "... q d_model"]:
    """Concat(head_1, …, head_h) W^O, where head_i = attention(x W_i^Q, m W_i^K, m W_i^V).

    m is `memory` for cross-attention, and `x` itself without one. A query attends where `causal`,
    the segment ids and `mask` all allow it; every head gets the same mask. `config.window` and
    rotary positions concern self-attention only.
    """
    x, memory = checked_vectors(config, x, memory, segment_ids, memory_segment_ids, mask)
    call = Call(
        dropout_key=dropout_key, implementation=implementation, cross=memory is not None, tap=tap
    )
    if memory is None:
        memory, visibility = x, Visibility(causal, segment_ids, segment_ids, mask, config.window)
        positions = count_positions(x.shape[-2], segment_ids, positions)
        placed = place_outside_stack(config, positions, causal)
    else:
        visibility, placed = Visibility(causal, segment_ids, memory_segment_ids, mask), Positions()
    offered = project_key_values(params, config, memory, placed, call)
    return attend(params, config, x, offered, visibility, placed, call)


def project_key_values(
    params: Params,
    config: ModelConfig,
    memory: Float[Array, "... k d_model"],
    placed: Positions,
    call: Call,
) -> KeyValues:
    """The half of multi-head attention that does not depend on the queries."""
    key = _split_heads(linear(params["key"], memory, call.implementation), config.key_width)
    value = _split_heads(linear(params["value"], memory, call.implementation), config.value_width)
    key = rms_norm(params["key_norm"], config, key, call) if config.qk_norm else key
    return KeyValues(call.tap("keys", rotate(key, placed.angles)).mT, call.tap("values", value))


def attend(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "... q d_model"],
    offered: KeyValues,
    visibility: Visibility,
    placed: Positions,
    call: Call,
) -> Float[Array, "... q d_model"]:
    """The other half: the queries of `x` gather values, and W^O joins the heads."""
    query = _split_heads(linear(params["query"], x, call.implementation), config.key_width)
    query = rms_norm(params["query_norm"], config, query, call) if config.qk_norm else query
    query = call.tap("queries", rotate(query, placed.angles)) * config.query_scale
    group = config.num_heads // config.key_value_heads
    key, value = (jnp.repeat(each, group, axis=-3) for each in (offered.key.mT, offered.value))

    mask = visibility.dense(query.shape[-2], key.shape[-2])
    mask = None if mask is None else mask[..., None, :, :]
    call = dataclasses.replace(
        call, causal=visibility.causal, mask=mask, visibility=visibility, bias=placed.bias
    )
    layer = config.layer("attention", ATTENTIONS)
    context = layer.apply(params.get("variant", {}), config, query, key, value, call)
    heads = jnp.broadcast_shapes(
        *(each.shape[:-2] for each in (query, key, mask) if each is not None)
    )
    context = shaped_like((*heads, query.shape[-2], config.value_width), layer, context)
    context = call.tap("context", context.astype(x.dtype))
    return linear(params["output"], _join_heads(context), call.implementation)


def _split_heads(x: Float[Array, "... n heads*d"], d: int) -> Float[Array, "... heads n d"]:
    return x.reshape(*x.shape[:-1], x.shape[-1] // d, d).swapaxes(-2, -3)


def _join_heads(x: Float[Array, "... heads n d"]) -> Float[Array, "... n heads*d"]:
    return jax.lax.collapse(x.swapaxes(-2, -3), x.ndim - 2)
