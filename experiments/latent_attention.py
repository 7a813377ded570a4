"""`shakespeare` with a mixer of its own: multi-head latent attention, or MLA (DeepSeek-AI, 2024).

A token's keys and values, for all heads, are made from one short latent vector. The KV cache holds
only that, and one key for RoPE that the heads share: 48 numbers a token here, in place of 256.
"""

from typing import Any

import jax
import jax.numpy as jnp

import tformer


def shapes(config: tformer.ModelConfig) -> dict[str, tuple[int, int]]:
    latent, turned, heads = config.d_model // 4, config.rotary_width, config.num_heads
    if turned % 2 or turned == config.key_width:
        raise tformer.ConfigError("latent attention needs RoPE on an even part of a head, not all")
    return {
        "query": (config.d_model, heads * config.key_width),
        "down": (config.d_model, latent + turned),
        "up": (latent, heads * (config.key_width - turned + config.value_width)),
        "output": (heads * config.value_width, config.d_model),
    }


def init(key: jax.Array, config: tformer.ModelConfig) -> dict:
    draw, sizes = jax.nn.initializers.glorot_uniform(), shapes(config)
    keys = dict(zip(sizes, jax.random.split(key, 4), strict=True))
    params = {name: {"kernel": draw(keys[name], shape)} for name, shape in sizes.items()}
    return params | {"latent_norm": {"scale": jnp.ones(sizes["up"][0])}}


@tformer.ignores(
    *("model.num_kv_heads", "model.qk_norm", "model.attention", "model.attention_bias"),
    *("model.attention_dropout", "model.zero_init_outputs"),
)
def apply(params: dict, config: tformer.ModelConfig, x: jax.Array, call: tformer.Call) -> jax.Array:
    def project(name: str, x: jax.Array) -> jax.Array:
        return x @ params[name]["kernel"].astype(x.dtype)

    def heads(x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-1], config.num_heads, -1).swapaxes(-2, -3)

    scale = params["latent_norm"]["scale"]
    latent, shared = jnp.split(project("down", x), [len(scale)], -1)
    latent *= jax.lax.rsqrt(jnp.mean(latent**2, -1, keepdims=True) + config.norm_epsilon)
    latent *= jnp.broadcast_to(scale.astype(x.dtype), latent.shape)
    shared = tformer.rotate(shared[..., None, :, :], call.angles)[..., 0, :, :]
    cached = call.with_past(jnp.concatenate([latent, shared], -1))

    latent, shared = jnp.split(cached, [len(scale)], -1)
    key, value = jnp.split(heads(project("up", latent)), [config.key_width - shared.shape[-1]], -1)
    key = jnp.concatenate([shared[..., None, :, :].repeat(config.num_heads, -3), key], -1)
    query = tformer.rotate(heads(project("query", x)), call.angles)  # Only its first features.
    query, key, value = map(call.tap, ("queries", "keys", "values"), (query, key, value))
    context = tformer.attention(
        query, key, value, call.mask, scale=config.score_scale, tap=call.tap
    )
    return project("output", context.swapaxes(-2, -3).reshape(*x.shape[:-1], -1))


def cost(config: tformer.ModelConfig, workload: Any) -> tuple[int, None]:
    scores = config.num_heads * workload.keys * (config.key_width + config.value_width)
    return 2 * (sum(inputs * outputs for inputs, outputs in shapes(config).values()) + scores), None


layer = tformer.Layer("latent", init, apply, cost)
changes = {"model.own_layers": [layer], "model.mixer": "latent", "model.rotary_fraction": 0.5}
experiment = tformer.load_experiment("shakespeare", changes | {"model.block": "sequential"})
sweeps = {"mixer": tformer.grid_sweep({"model.mixer": ["attention", "latent"]})}
