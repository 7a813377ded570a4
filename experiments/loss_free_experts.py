"""`shakespeare` with DeepSeek-V3's experts (DeepSeek-AI, 2024; Wang et al., 2024).

Every token uses one shared expert beside those that it chooses. No loss balances them: after each
step, a rule lowers the routing bias of each expert that had more than its share.
"""

from typing import Any

import jax
import jax.numpy as jnp

from tformer import Call, Layer, ModelConfig, apply_experts, load_experiment


def init(key: Any, config: ModelConfig) -> dict:
    n, d, d_ff = config.expert_count, config.d_model, config.d_ff  # Expert n is the shared one.
    shapes = {"gate": (n + 1, d, d_ff), "expand": (n + 1, d, d_ff), "contract": (n + 1, d_ff, d)}
    keys, draw = jax.random.split(key, 4), jax.nn.initializers.glorot_uniform(batch_axis=0)
    params = {name: {"kernel": draw(keys[i], shapes[name])} for i, name in enumerate(shapes)}
    return params | {"router": draw(keys[3], (1, d, n))[0], "buffers": jnp.zeros(n)}


def apply(params: dict, config: ModelConfig, x: Any, call: Call) -> Any:
    scores = jax.nn.sigmoid(x @ params["router"])
    biased = scores + jnp.broadcast_to(params["buffers"], scores.shape)
    chosen = jax.lax.top_k(biased, config.experts_per_token)[1]
    call.add_statistic("load", jax.nn.one_hot(chosen, config.expert_count).sum(-2))
    gates = jnp.take_along_axis(scores, chosen, -1)
    gates = jnp.insert(gates / gates.sum(-1, keepdims=True), 0, 1, -1)
    return apply_experts(params, config, x, jnp.insert(chosen, 0, config.expert_count, -1), gates)


def update(params: dict, config: ModelConfig, statistics: dict) -> Any:
    return params["buffers"] + 0.001 * jnp.sign(statistics["load"].mean() - statistics["load"])


def cost(config: ModelConfig, workload: Any) -> tuple[int, None]:
    units = 3 * (config.experts_per_token + 1) * config.d_ff + config.expert_count
    return 2 * config.d_model * units, None


changes = {"model.own_layers": [Layer("loss_free", init, apply, cost, update=update)]}
sizes = {"model.feed_forward": "loss_free", "model.d_ff": 80, "model.activation": "silu"}
experiment = load_experiment("shakespeare", changes | sizes)
