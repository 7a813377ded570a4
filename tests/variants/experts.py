"""Four experts, of which each token uses one, with the balancing loss of Fedus et al. (2021)."""

import jax
import jax.numpy as jnp

import tformer


def init(key, config):
    d, d_ff = config.d_model, config.d_ff
    shapes = {"router": (d, 4), "expand": (4, d, d_ff), "contract": (4, d_ff, d)}
    keys = dict(zip(shapes, jax.random.split(key, 3), strict=True))
    return {name: 0.1 * jax.random.normal(keys[name], shape) for name, shape in shapes.items()}


def apply(params, config, x, call):
    gates = jax.nn.softmax(x @ params["router"])
    chosen = jax.nn.one_hot(gates.argmax(-1), 4) * (call.segment_ids != 0)[..., None]
    load = chosen.sum(-2, keepdims=True) / jnp.maximum(chosen.sum((-2, -1), keepdims=True), 1)
    call.add_loss("balance", 0.01 * 4 * (load * gates).sum(-1))
    call.add_metric("largest_load", load.max(-1))
    hidden = jax.nn.relu(jnp.einsum("...d,edf->...ef", x, params["expand"]))
    return jnp.einsum("...e,...ef,efd->...d", chosen * gates, hidden, params["contract"])


layer = tformer.Layer("experts", init, apply)
changes = {"model.own_layers": [layer], "model.feed_forward": "experts"}
experiment = tformer.load_experiment("shakespeare", changes)
