"""`shakespeare` with a value residual (Zhou et al., 2024).

Each attention reads λ₁ V₁ + λ₂ V, where V₁ are the first block's values, and both λ are learned.
"""

from typing import Any

import jax.numpy as jnp

from tformer import Call, Layer, ModelConfig, attention, load_experiment


def init(key: Any, config: ModelConfig) -> dict:
    return {"scale": jnp.full(2, 0.5)}


def apply(params: dict, config: ModelConfig, query: Any, key: Any, value: Any, call: Call) -> Any:
    first = call.read_shared("first_values", value)
    call.write_shared("first_values", first)
    value = (params["scale"][0] * first + params["scale"][1] * value).astype(value.dtype)
    return attention(query, key, value, call.mask, bias=call.bias, tap=call.tap)


def cost(config: ModelConfig, workload: Any) -> tuple[int, None]:
    return 2 * config.num_heads * workload.keys * (config.key_width + config.value_width), None


changes = {"model.own_layers": [Layer("value_residual", init, apply, cost)]}
experiment = load_experiment("shakespeare", changes | {"model.attention": "value_residual"})
