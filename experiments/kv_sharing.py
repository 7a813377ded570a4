"""`shakespeare` with cross-layer attention (Brandon et al., 2024).

Every second block has no keys, values or KV cache of its own, and reads those of the block before.
"""

from typing import Any

import jax

from tformer import Call, Layer, ModelConfig, attention, load_experiment, rotate


def writer(params: dict, config: ModelConfig, query: Any, key: Any, value: Any, call: Call) -> Any:
    call.write_shared("keys_values", (key, value))
    return attention(query, key, value, call.mask, bias=call.bias, tap=call.tap)


def init(key: Any, config: ModelConfig) -> dict:
    draw = jax.nn.initializers.glorot_uniform(batch_axis=0)
    return {"kernel": draw(key, (2, config.d_model, config.d_model))}


def reader(params: dict, config: ModelConfig, x: Any, call: Call) -> Any:
    w_query, w_output = params["kernel"].astype(x.dtype)
    query = (x @ w_query).reshape(*x.shape[:-1], config.num_heads, -1).swapaxes(-2, -3)
    query, (key, value) = rotate(query, call.angles), call.read_shared("keys_values", None)
    context = attention(query, key, value, call.mask, scale=config.score_scale, bias=call.bias)
    return context.swapaxes(-2, -3).reshape(x.shape) @ w_output


layers = [
    Layer("writer", lambda *_: {}, writer, lambda c, work: (4 * c.d_model * work.keys, None)),
    Layer("reader", init, reader, lambda c, work: (4 * c.d_model * (c.d_model + work.keys), None)),
]
pattern = [{"attention": "writer"}, {"mixer": "reader"}]
experiment = load_experiment("shakespeare", {"model.own_layers": layers, "model.pattern": pattern})
