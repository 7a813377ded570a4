"""The compiled training step of a decoder-only model, as a launch makes it, on random tokens."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from tformer import DataConfig, Experiment, ModelConfig, TrainConfig, init_model
from tformer.tasks.kernel_choice import choose_implementation
from tformer.tasks.loss import token_loss
from tformer.training.feeding import DeviceBatch
from tformer.training.optimizers import optimizer_for
from tformer.training.step import Frozen, compile_step, init_state

BASE: dict[str, Any] = dict(
    vocab_size=2000,
    d_model=256,
    d_ff=1024,
    num_heads=4,
    encoder_layers=0,
    decoder_layers=4,
    dropout=0.0,
    feed_forward="gated",
    activation="silu",
    positions="rotary",
    norm="rms",
    norm_placement="pre",
    bias=False,
)


class Step:
    """Calling it takes one Adam step in float32. `megabytes` is what XLA needs beside the state."""

    def __init__(self, config: ModelConfig, rows: int, length: int) -> None:
        train, key = TrainConfig(precision="float32"), jax.random.key(0)
        experiment = Experiment(model=config, data=DataConfig(max_length=length), train=train)
        path, _ = choose_implementation(experiment)
        loss, optimizer = (
            token_loss(config, 0, "float32", path),
            optimizer_for(experiment),
        )
        tokens = np.random.default_rng(0).integers(BASE["vocab_size"], size=(rows, length))
        ones = np.ones_like(tokens)
        batch = {
            "tokens": np.roll(tokens, 1, 1),
            "targets": tokens,
            "segment_ids": ones,
            "weights": 1.0 * ones,
        }
        self._state = jax.jit(lambda: init_state(init_model(key, config), optimizer, train))()
        self._inputs = Frozen(), DeviceBatch(jax.device_put(batch), rows), key, 1, 1e-4
        step: Any = compile_step(loss, optimizer, train).jitted
        self._step = step.lower(self._state, *self._inputs).compile()
        self.megabytes = self._step.memory_analysis().temp_size_in_bytes / 1e6

    def __call__(self) -> None:
        self._state, _ = jax.block_until_ready(self._step(self._state, *self._inputs))


def median_seconds(steps: Mapping[Any, Callable[[], None]], rounds: int) -> dict[Any, float]:
    """The median seconds of each of several steps, which take turns after one untimed round."""
    seconds = {name: list[float]() for name in steps}
    for name, step in [*steps.items()] * (1 + rounds):
        start = time.perf_counter()
        step()
        seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[1:]) for name, each in seconds.items()}
