"""Optimizers and learning-rate schedules (section 5.3 of the paper)."""

import math
from typing import Any

import jax
import optax
from jaxtyping import Array

from tformer.config.experiment import OptimizerConfig
from tformer.layers.linear import Params


def learning_rate_at(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate of update `step`, counted from 1, of `steps`."""
    warmup = config.warmup_steps
    if step <= warmup:
        return config.learning_rate * step / warmup
    # Short of 1 at the last step, so that no update is wasted on a rate of zero.
    progress = (step - warmup) / (steps + 1 - warmup)
    decay = {
        "inverse_sqrt": math.sqrt(max(warmup, 1) / step),
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "linear": 1 - progress,
    }
    return config.learning_rate * decay[config.schedule]


def make_optimizer(
    config: OptimizerConfig, learning_rate: float | Array
) -> optax.GradientTransformation:
    """The rate may be traced, so one compiled step serves every rate and schedule."""
    if config.name == "muon":
        direction = optax.contrib.muon(
            learning_rate=-1.0,  # Leaves the bare direction; decay and rate follow below.
            adam_b1=config.beta1,
            adam_b2=config.beta2,
            eps=config.epsilon,
            muon_weight_dimension_numbers=_muon_axes,
            consistent_rms=0.2,  # Updates as large as Adam's, so both share one learning rate.
        )
    else:
        direction = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
        direction,
        optax.add_decayed_weights(config.weight_decay, _decays),
        optax.scale_by_learning_rate(learning_rate),
    )


def _muon_axes(params: Params) -> Any:
    """Each layer's slice of a stacked kernel is one matrix. None sends a leaf to Adam."""
    matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    return jax.tree.map_with_path(
        lambda path, _: matrix if path[-1].key == "kernel" else None, params
    )


def _decays(params: Params) -> Any:
    """By name, because a stack's biases have two axes, like a matrix."""
    return jax.tree.map_with_path(lambda path, _: path[-1].key not in ("bias", "scale"), params)
