"""`shakespeare` with a mixer of its own: linear attention (Katharopoulos et al., 2020).

It decodes from a state of fixed size, in place of a KV cache. For a hybrid, in which every other
block keeps softmax attention, pass --model.pattern='[{}, {"mixer": "attention"}]'.
"""

import jax
import jax.numpy as jnp

import tformer


def init(key: jax.Array, config: tformer.ModelConfig) -> dict:
    return {"kernel": 0.05 * jax.random.normal(key, (4, config.d_model, config.d_model))}


def apply(params: dict, config: tformer.ModelConfig, x: jax.Array, call: tformer.Call) -> jax.Array:
    q, k, v = ((x @ w).reshape(*x.shape[:-1], config.num_heads, -1) for w in params["kernel"][:3])
    q, k = jax.nn.elu(q) + 1, (jax.nn.elu(k) + 1) * (call.segment_ids != 0)[..., None, None]
    v = jnp.concatenate([v, jnp.ones_like(v[..., :1])], -1)  # The ones sum up the weights.
    state = call.read_state(jnp.zeros((*x.shape[:-2], *k.shape[-2:], v.shape[-1])))
    call.write_state(state + jnp.einsum("...nhk,...nhv->...hkv", k, v))
    mask = tformer.segment_mask(call.segment_ids, call.segment_ids)[..., None, :, :]
    scores = jnp.einsum("...nhk,...mhk->...hnm", q, k) * (jnp.tril(mask) if call.causal else mask)
    y = jnp.einsum("...hnm,...mhv->...nhv", scores, v)
    y += jnp.einsum("...nhk,...hkv->...nhv", q, state)
    return (y[..., :-1] / (y[..., -1:] + 1e-6)).reshape(x.shape) @ params["kernel"][3]


changes = {"model.own_layers": [tformer.Layer("linear", init, apply)], "model.mixer": "linear"}
experiment = tformer.load_experiment("shakespeare", changes | {"model.block": "sequential"})
sweeps = {"mixer": tformer.grid_sweep({"model.mixer": ["attention", "linear"]})}
