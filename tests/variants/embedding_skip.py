"""Each block starts by adding a learned share of the embeddings to its input."""

import jax.numpy as jnp

import tformer


def init(key, config):
    return {"share": jnp.full((), 0.1)}


def apply(params, config, x, sublayers, call):
    x = x + params["share"] * call.stack_input
    for sublayer in sublayers.values():
        x = sublayer.residual(x)
    return x


changes = {"model.own_layers": [tformer.Layer("skip", init, apply)], "model.block": "skip"}
experiment = tformer.load_experiment("shakespeare", changes)
