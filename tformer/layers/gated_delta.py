"""Gated DeltaNet (Yang et al., 2025): a recurrent mixer whose state does not grow with the text.

Each head keeps a matrix that maps keys to values. A token lets it fade by α, and moves what its
own key recalls towards its own value by β.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tformer.config.model import Layer, ModelConfig
from tformer.kernels.delta_rule import chunk_size, gated_delta_rule
from tformer.kernels.hardware import on_cpu
from tformer.layers.call import Call
from tformer.layers.convolution import convolution, document_starts, init_convolution
from tformer.layers.linear import Params, init_linear, linear
from tformer.layers.multi_head import init_projections, join_heads, split_heads
from tformer.layers.norm import rms_norm, widened
from tformer.layers.slots import Cost, Workload

_CONVOLUTION = 4  # Tokens that the short convolution sees.
_CONVOLVED = ("query", "key", "value")


def init_gated_delta(key: Array, config: ModelConfig) -> Params:
    """The projections, a short convolution after three of them, and the maps to α and β.

    As in Mamba-2, the heads start with memories that last from about one token to a thousand.
    """
    keys, shapes, heads = jax.random.split(key, 12), _projection_shapes(config), config.num_heads
    params = init_projections(keys[:5], config, shapes)
    for name, own_key in zip(_CONVOLVED, keys[5:8], strict=True):
        params[name]["convolution"] = init_convolution(own_key, _CONVOLUTION, shapes[name][1])
    steps = 10 ** jax.random.uniform(keys[8], (heads,), "float32", -3, -1)
    params["alpha"] = init_linear(keys[9], config.d_model, heads, bias=False) | {
        "bias": jnp.log(jnp.expm1(steps)),
        "scale": jnp.log(jax.random.uniform(keys[10], (heads,), "float32", 1, 16)),
    }
    params["beta"] = init_linear(keys[11], config.d_model, heads, bias=False)
    return params | {"output_norm": {"scale": jnp.ones(config.value_width, jnp.float32)}}


def gated_delta(
    params: Params, config: ModelConfig, x: Float[Array, "... length d_model"], call: Call
) -> Float[Array, "... length d_model"]:
    """Reads each head's memory with the query, then normalises, gates and joins the heads.

    Where the call is not causal, as in an encoder, a second pass from right to left is added.
    """
    query, key, value = (_convolved(params, name, x, call) for name in _CONVOLVED)
    query, key = (_unit(split_heads(each, config.key_width)) for each in (query, key))
    rate = jnp.exp(params["alpha"]["scale"])
    step = jax.nn.softplus(linear(params["alpha"], widened(x)))
    log_alpha = -step * jnp.broadcast_to(rate, step.shape)
    beta = jax.nn.sigmoid(linear(params["beta"], widened(x)))
    ids, state_shape = call.segment_ids[..., None, :], (config.key_width, config.value_width)
    log_alpha, beta = (jnp.where(ids != 0, each.mT, 0) for each in (log_alpha, beta))
    query, value = query * config.key_width**-0.5, split_heads(value, config.value_width)
    if x.dtype == jnp.bfloat16 and not on_cpu():
        query, key, value = (each.astype(x.dtype) for each in (query, key, value))

    empty = jnp.zeros((*beta.shape[:-1], *state_shape), beta.dtype)
    state = call.within("memory").read_state(empty)
    context, state = gated_delta_rule(
        query, key, value, log_alpha, beta, document_starts(ids), state
    )
    call.within("memory").write_state(state)
    if not call.causal:
        query, key, value = (each[..., ::-1, :] for each in (query, key, value))
        log_alpha, beta, ids = (each[..., ::-1] for each in (log_alpha, beta, ids))
        backwards, _ = gated_delta_rule(
            query, key, value, log_alpha, beta, document_starts(ids), empty
        )
        context += jnp.flip(backwards, -2)

    context = rms_norm(params["output_norm"], config, call.tap("context", context), call)
    gate = jax.nn.silu(linear(params["gate"], x, call.implementation))
    return linear(params["output"], gate * join_heads(context).astype(x.dtype), call.implementation)


def _convolved(params: Params, name: str, x: Array, call: Call) -> Array:
    """A projection, mixed feature by feature with that of the last few tokens of its document."""
    x = widened(linear(params[name], x, call.implementation))
    return jax.nn.silu(convolution(params[name]["convolution"], x, call.within(name)))


def _unit(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)


def _projection_shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    keys, values = (config.num_heads * each for each in (config.key_width, config.value_width))
    widths = {"query": keys, "key": keys, "value": values, "gate": values}
    shapes = {name: (config.d_model, width) for name, width in widths.items()}
    return shapes | {"output": (values, config.d_model)}


def _cost(config: ModelConfig, workload: Workload) -> Cost:
    """The matmuls of the projections, and those of the rule within a chunk and with the state."""
    d_k, d_v, chunk = config.key_width, config.value_width, min(chunk_size(), workload.length)
    projections = sum(inputs * outputs for inputs, outputs in _projection_shapes(config).values())
    rule = chunk * (2.5 * d_k + 1.5 * d_v) + 3 * d_k * d_v + 2 * config.d_model
    kept = 4 * workload.heads(config) * (9 * d_k + 9 * d_v + 4 * chunk + d_k * d_v / chunk)
    passes = 1 if workload.causal else 2
    return 2 * (projections + passes * config.num_heads * rule), passes * kept


GATED_DELTA = Layer("gated_delta", init_gated_delta, gated_delta, _cost)
