"""`shakespeare` with a looped Transformer, whose input joins each loop (Yang et al., 2024).

A trained model can take more loops: tformer evaluate --experiment=looped --options.loops=4 …
"""

import dataclasses
from typing import Any

from tformer import Call, Layer, ModelConfig, load_experiment


@dataclasses.dataclass(frozen=True)
class Options:
    loops: int = 2


def looped(params: dict, config: ModelConfig, x: Any, blocks: Any, call: Call) -> Any:
    state = 0 * x
    for _ in range(config.options.loops):
        state = blocks(state + x)
    return state


changes = {"model.own_layers": [Layer("looped", lambda *_: {}, looped)], "model.stack": "looped"}
experiment = dataclasses.replace(load_experiment("shakespeare", changes), options=Options())
