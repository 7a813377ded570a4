"""Multi-head self- and cross-attention (section 3.2.2 of the paper)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tformer.config.model import Layer, ModelConfig
from tformer.layers.attention_kernels import attention_layer
from tformer.layers.cache import KeyValues
from tformer.layers.call import Call
from tformer.layers.linear import Params, init_linear, linear
from tformer.layers.norm import rms_norm
from tformer.layers.positions import rotate
from tformer.layers.slots import Cost, Workload, declared_cost, total_cost


def init_multi_head_attention(key: Array, config: ModelConfig) -> Params:
    """Random W^Q, W^K, W^V and W^O for `multi_head_attention`, with the heads side by side.

    >>> config = tformer.ModelConfig(d_model=16, d_ff=32, num_heads=2)
    >>> tformer.init_multi_head_attention(jax.random.key(0), config)["query"]["kernel"].shape
    (16, 16)
    """
    keys = jax.random.split(key, 5)
    params = init_projections(keys[:4], config, _projection_shapes(config))
    for name in ("query_norm", "key_norm") if config.qk_norm else ():
        params[name] = {"scale": jnp.ones(config.key_width, jnp.float32)}
    if variant := attention_layer(config).init(keys[4], config):
        params["variant"] = variant
    return params


def init_projections(
    keys: Array, config: ModelConfig, shapes: dict[str, tuple[int, int]]
) -> Params:
    """A mixer's linear maps of these shapes, with the config's biases and initialisation."""
    params = {}
    for key, (name, shape) in zip(keys, shapes.items(), strict=True):
        zero = name == "output" and config.zero_init_outputs
        params[name] = init_linear(key, *shape, name[0] in config.biased_projections, zero)
    return params


def multi_head_attention(
    params: Params, config: ModelConfig, x: Float[Array, "... q d_model"], call: Call
) -> Float[Array, "... q d_model"]:
    """Concat(head_1, …, head_h) W^O, where head_i = attention(x W_i^Q, m W_i^K, m W_i^V).

    m is `x` itself in self-attention, and the encoder's output in cross-attention.
    """
    query = call.tap("queries", _project_and_rotate(params, "query", config, x, call))
    if call.cache is None:
        kv = keys_and_values(params, config, call.memory if call.cross else x, call)
    else:
        kv = _cached_keys_and_values(params, config, x, call)
    attention, call = attention_layer(config).apply, call.reading(x)
    context = attention(params.get("variant", {}), config, query, kv.key.mT, kv.value, call)
    return linear(params["output"], join_heads(call.tap("context", context)), call.implementation)


def keys_and_values(
    params: Params, config: ModelConfig, m: Float[Array, "... k d_model"] | None, call: Call
) -> KeyValues:
    """m W_i^K and m W_i^V, for each key-value head i."""
    assert m is not None
    key = _project_and_rotate(params, "key", config, m, call)
    value = split_heads(linear(params["value"], m, call.implementation), config.value_width)
    return KeyValues(call.tap("keys", key).mT, call.tap("values", value))


def _cached_keys_and_values(params: Params, config: ModelConfig, x: Array, call: Call) -> KeyValues:
    """The keys and values while decoding: the encoder's, or the KV cache with those of `x`."""
    cache = call.cache
    assert cache is not None
    if call.cross:
        assert cache.memory is not None
        return cache.memory.keys_values[call.block_path]
    new, shareable = keys_and_values(params, config, x, call), not config.own_layer("attention")
    return cache.extend(f"{call.path}/keys_values", new, call.mask_rule, shareable)


def _project_and_rotate(
    params: Params, name: str, config: ModelConfig, x: Array, call: Call
) -> Float[Array, "... heads n d_k"]:
    """The queries or the keys, after QK-norm and RoPE where the model has those.

    Q, K and V each have a matmul of their own: on a CPU, one for all three slows a step by 4%.
    """
    x = split_heads(linear(params[name], x, call.implementation), config.key_width)
    x = rms_norm(params[f"{name}_norm"], config, x, call) if config.qk_norm else x
    return rotate(x, call.angles)


def split_heads(x: Float[Array, "... n heads*d"], d: int) -> Float[Array, "... heads n d"]:
    """Splits the last axis into heads of `d` features, and puts the heads before the tokens."""
    return x.reshape(*x.shape[:-1], x.shape[-1] // d, d).swapaxes(-2, -3)


def join_heads(x: Float[Array, "... heads n d"]) -> Float[Array, "... n heads*d"]:
    """Concatenates the heads."""
    return jax.lax.collapse(x.swapaxes(-2, -3), x.ndim - 2)


def _projection_shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    return {
        "query": (config.d_model, config.num_heads * config.key_width),
        "key": (config.d_model, config.key_value_heads * config.key_width),
        "value": (config.d_model, config.key_value_heads * config.value_width),
        "output": (config.num_heads * config.value_width, config.d_model),
    }


def multi_head_cost(config: ModelConfig, workload: Workload) -> Cost:
    """The cost of the four projections, plus that which the attention slot's layer declares."""
    flops = 2 * sum(inputs * outputs for inputs, outputs in _projection_shapes(config).values())
    kept = 2 * workload.heads(config) * (config.key_width + config.value_width) * workload.itemsize
    return total_cost((flops, kept), declared_cost(attention_layer(config), config, workload))


ATTENTION = Layer("attention", init_multi_head_attention, multi_head_attention, multi_head_cost)
