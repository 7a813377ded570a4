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

# Takes the learning rate and the weight decay, by default the config's. Both may be traced, so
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
        rate: float | Array = config.learning_rate, decay: float | Array = config.weight_decay
    ) -> optax.GradientTransformation:
        if own:
            return optax.chain(clip, _at_this_rate(own(experiment, rate)))
        return optax.chain(clip, _built_in(experiment, rate, decay))

    return optimizer


def _at_this_rate(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """`optax.inject_hyperparams` reads the rate from its state, which was made for another step."""

    def injects(node: Any) -> bool:
        return hasattr(node, "hyperparams") and hasattr(node, "inner_state")

    def renewed(old: Any, new: Any) -> Any:
        if not injects(old):
            return old
        inner = jax.tree.map(renewed, old.inner_state, new.inner_state, is_leaf=injects)
        return old._replace(hyperparams=new.hyperparams, inner_state=inner)

    def update(updates: Params, state: Any, params: Params) -> tuple[Params, Any]:
        if any(map(injects, jax.tree.leaves(state, is_leaf=injects))):
            state = jax.tree.map(renewed, state, optimizer.init(params), is_leaf=injects)
        return optimizer.update(updates, state, params)

    return optax.GradientTransformation(optimizer.init, update)  # type: ignore[arg-type]


def _built_in(
    experiment: Experiment, learning_rate: float | Array, weight_decay: float | Array
) -> optax.GradientTransformation:
    config = experiment.optimizer
    by_name = functools.partial(_by_name, experiment.origin.format_1)
    # The matrices inside the blocks, and no table of embeddings. Each layer's slice of a stacked
    # kernel is one matrix to Muon, and None sends a leaf to Adam.
    matrices = by_name(lambda name: name == "kernel")
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    muon_axes = by_name(lambda name: axes if name == "kernel" else None)
    decays = by_name(lambda name: name not in ("bias", "scale"))  # A stack's biases have two axes.
    if config.name == "muon":
        direction = optax.contrib.muon(
            learning_rate=-1.0,  # Leaves the bare direction; decay and rate follow below.
            adam_b1=config.beta1,
            adam_b2=config.beta2,
            eps=config.epsilon,
            muon_weight_dimension_numbers=muon_axes,
            consistent_rms=0.2,  # Updates as large as Adam's, so both share one learning rate.
        )
    else:
        direction = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    # Under µP a matrix's update keeps its spectral norm at any width. That of Adam's grows with
    # the width, and that of Muon's with its root.
    narrowing = experiment.model.widening ** (-0.5 if config.name == "muon" else -1)
    return optax.chain(
        direction,
        optax.masked(optax.scale(narrowing), matrices),
        optax.add_decayed_weights(0.0 if config.name == "adam" else weight_decay, decays),
        optax.scale_by_learning_rate(learning_rate),
    )


def _by_name(format_1: bool, choose: Callable[[str], Any]) -> Callable[[Params], Any]:
    """A function from parameters to the tree of what `choose` gives for each one's name.

    That is the last key of its path, short of any indices and of the `value` that NNX adds.
    """

    def name(path: tuple) -> str:
        keys = [jax.tree_util.keystr((key,), simple=True) for key in path]
        if not format_1:
            keys = keys[:-1] if path[-1:] == (jax.tree_util.GetAttrKey("value"),) else keys
            keys = [key for key in keys if not key.isdecimal()]
        return keys[-1] if keys else ""

    return lambda params: jax.tree.map_with_path(lambda path, _: choose(name(path)), params)
