"""`shakespeare` with several residual streams: static hyper-connections (Zhu et al., 2024)."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from tformer import Call, Layer, ModelConfig, load_experiment


@dataclasses.dataclass(frozen=True)
class Options:
    streams: int = 4


def widen(params: dict, config: ModelConfig, x: Any, blocks: Any, call: Call) -> Any:
    return sum(blocks([x] * config.options.streams))


def init(key: Any, config: ModelConfig) -> dict:
    """For each sub-layer, how far A_m, B and the rows of A_r have moved from their start."""
    return {"bias": jnp.zeros((2, config.options.streams + 2, config.options.streams))}


def block(params: dict, config: ModelConfig, streams: list, sublayers: dict, call: Call) -> list:
    def mixed(weights: Any) -> Any:
        return sum(weight * stream for weight, stream in zip(weights, streams, strict=True))

    n, dtype = len(streams), streams[0].dtype
    for k, sublayer in enumerate(sublayers.values()):
        start = jnp.vstack([jnp.eye(n)[(2 * call.layer + k) % n], jnp.ones(n), jnp.eye(n)])
        reads, writes, *rows = start + params["bias"][k]
        output = sublayer.apply(sublayer.norm(mixed(reads).astype(dtype)))
        streams = [mixed(row) + share * output for row, share in zip(rows, writes, strict=True)]
    return streams


hyper = Layer("hyper", init, block, lambda config, workload: (0, None))
changes = {"model.own_layers": [Layer("streams", lambda *_: {}, widen), hyper]}
base = load_experiment("shakespeare", changes | {"model.stack": "streams", "model.block": "hyper"})
experiment = dataclasses.replace(base, options=Options())
