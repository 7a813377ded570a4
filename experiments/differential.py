"""`numbers` with an attention of its own: differential attention (Ye et al., 2024).

Heads work in pairs, and the second's weights are subtracted from the first's to cancel noise.
Compare it with --model.attention=softmax.
"""

import jax
import jax.numpy as jnp

import tformer


def init(key: jax.Array, config: tformer.ModelConfig) -> dict:
    return {"lambda": jnp.zeros(config.num_heads // 2)}


@tformer.ignores("model.attention_dropout")
def apply(
    params: dict,
    config: tformer.ModelConfig,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    call: tformer.Call,
) -> jax.Array:
    first, second = jnp.split(
        tformer.attention_weights(query, key, call.mask, bias=call.bias), 2, -3
    )
    start = 0.8 - 0.6 * jnp.exp(-0.3 * call.layer)  # Deeper layers start by subtracting more.
    weights = first - jnp.einsum("h,...hqk->...hqk", start + params["lambda"], second)
    # Both heads' values get one weighting, which the tap also shows to `explain`.
    context = call.tap("weights", jnp.concatenate([weights, weights], -3)) @ value
    return (1 - start) * context * jax.lax.rsqrt(jnp.mean(context**2, -1, keepdims=True) + 1e-5)


experiment = tformer.load_experiment(
    "numbers",
    {
        "model.own_layers": [tformer.Layer("differential", init, apply)],
        "model.attention": "differential",
    },
)

sweeps = {
    "attention": tformer.grid_sweep(
        {"model.attention": ["softmax", "differential"], "train.seed": [0, 1, 2]}
    )
}
