"""`shakespeare` with gated attention (Qiu et al., 2025).

Each head's output is multiplied, feature by feature, by sigmoid(x W) of the sub-layer's input.
"""

from typing import Any

import jax

from tformer import Call, Layer, ModelConfig, attention, load_experiment


def init(key: Any, config: ModelConfig) -> dict:
    shape = config.d_model, config.num_heads * config.value_width
    return {"kernel": jax.nn.initializers.glorot_uniform()(key, shape)}


def apply(params: dict, config: ModelConfig, query: Any, key: Any, value: Any, call: Call) -> Any:
    gate = jax.nn.sigmoid(call.input @ params["kernel"].astype(query.dtype))
    gate = gate.reshape(*gate.shape[:-1], config.num_heads, -1).swapaxes(-2, -3)
    return gate * attention(query, key, value, call.mask, bias=call.bias, tap=call.tap)


def cost(config: ModelConfig, workload: Any) -> tuple[int, None]:
    scores = workload.keys * (config.key_width + config.value_width)
    return 2 * config.num_heads * (scores + config.d_model * config.value_width), None


changes = {"model.own_layers": [Layer("gated_attention", init, apply, cost)]}
experiment = load_experiment("shakespeare", changes | {"model.attention": "gated_attention"})
