"""Optimizers and learning-rate schedules (section 5.3 of the paper)."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import optax
from jaxtyping import Array

from tformer.config.experiment import Experiment
from tformer.config.sections import OptimizerConfig
from tformer.layers.linear import Params

# Takes the learning rate. That may be traced, so one compiled step serves every rate and schedule.
Optimizer = Callable[[float | Array], optax.GradientTransformation]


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
        "constant": 1,
    }
    return config.learning_rate * decay[config.schedule]


def optimizer_for(experiment: Experiment) -> Optimizer:
    """Clipping, then the experiment's own optimizer or else the one that its config names."""
    make = functools.partial(experiment.make_optimizer or _built_in, experiment)
    most = experiment.optimizer.clip_norm
    clip = optax.clip_by_global_norm(most) if most else optax.identity()
    return lambda learning_rate: optax.chain(clip, make(learning_rate))


def _built_in(experiment: Experiment, learning_rate: float | Array) -> optax.GradientTransformation:
    config = experiment.optimizer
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
        direction,
        optax.add_decayed_weights(config.weight_decay, _decays),
        optax.scale_by_learning_rate(learning_rate),
    )


def _muon_axes(params: Params) -> Any:
    """Each layer's slice of a stacked kernel is one matrix. None sends a leaf to Adam."""
    matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    return jax.tree.map_with_path(
        lambda path, _: matrix if _name(path) == "kernel" else None, params
    )


def _decays(params: Params) -> Any:
    """By name, because a stack's biases have two axes, like a matrix."""
    return jax.tree.map_with_path(lambda path, _: _name(path) not in ("bias", "scale"), params)


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path[-1:], simple=True)
