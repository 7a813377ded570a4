"""A trained `shakespeare` with four times its context, by YaRN (Peng et al., 2023).

RoPE's slow frequencies are divided by the stretch, its fast ones are kept, and attention is made a
little sharper. This goes on from runs/shakespeare, but the layers also work without training.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from tformer import Call, Layer, ModelConfig, Positions, attention, load_experiment


@dataclasses.dataclass(frozen=True)
class Options:
    stretch: float = 4.0
    trained_length: int = 128


def positions(params: dict, config: ModelConfig, at: Any, of_keys: Any, call: Call) -> Positions:
    frequencies = config.rotary_base ** -np.linspace(0, 1, config.rotary_width // 2, endpoint=False)
    turns = config.options.trained_length * frequencies / (2 * np.pi)
    kept = np.interp(turns, [1, 32], [0, 1])
    frequencies *= kept + (1 - kept) / config.options.stretch
    return Positions(angles=jnp.tensordot(at * 1.0, frequencies, 0, precision="highest"))


def sharper(params: dict, config: ModelConfig, query: Any, key: Any, value: Any, call: Call) -> Any:
    query *= float(0.1 * np.log(config.options.stretch) + 1) ** 2
    return attention(query, key, value, call.mask, tap=call.tap)


layers = [Layer("yarn", lambda *_: {}, positions), Layer("sharper", lambda *_: {}, sharper)]
changes: dict = {"model.positions": "yarn", "model.attention": "sharper", "data.max_length": 512}
changes |= {"model.own_layers": layers, "train.init_from": "runs/shakespeare", "train.steps": 100}
changes |= {"optimizer.learning_rate": 0.001, "optimizer.warmup_steps": 10}
experiment = dataclasses.replace(load_experiment("shakespeare", changes), options=Options())
