"""Optimizers and learning-rate schedules (section 5.3 of the paper)."""

import math
from collections.abc import Callable
from typing import Any

import jax
import optax
from jaxtyping import Array

from tformer.config.experiment import Experiment
from tformer.config.sections import OptimizerConfig
from tformer.layers.linear import Params

# Takes the learning rate and, if it is not the config's, the weight decay. Both may be traced, so
# one compiled step serves every rate, schedule and decay.
Optimizer = Callable[..., optax.GradientTransformation]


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
    config, own = experiment.optimizer, experiment.make_optimizer
    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()

    def optimizer(
        rate: float | Array, decay: float | Array = config.weight_decay
    ) -> optax.GradientTransformation:
        return optax.chain(
            clip, own(experiment, rate) if own else _built_in(experiment, rate, decay)
        )

    return optimizer


def _built_in(
    experiment: Experiment, learning_rate: float | Array, weight_decay: float | Array
) -> optax.GradientTransformation:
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
    # Under µP a matrix's update keeps its spectral norm at any width. That of Adam's grows with
    # the width, and that of Muon's with its root.
    narrowing = experiment.model.widening ** (-0.5 if config.name == "muon" else -1)
    return optax.chain(
        direction,
        optax.masked(optax.scale(narrowing), _matrices),
        optax.add_decayed_weights(0.0 if config.name == "adam" else weight_decay, _decays),
        optax.scale_by_learning_rate(learning_rate),
    )


def _muon_axes(params: Params) -> Any:
    """Each layer's slice of a stacked kernel is one matrix. None sends a leaf to Adam."""
    matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    return jax.tree.map(lambda is_matrix: matrix if is_matrix else None, _matrices(params))


def _matrices(params: Params) -> Any:
    """Those inside the blocks, and no table of embeddings."""
    return jax.tree.map_with_path(lambda path, _: _name(path) == "kernel", params)


def _decays(params: Params) -> Any:
    """By name, because a stack's biases have two axes, like a matrix."""
    return jax.tree.map_with_path(lambda path, _: _name(path) not in ("bias", "scale"), params)


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path[-1:], simple=True)
