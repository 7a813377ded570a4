"""The weights that are validated, scored and loaded, where those are not the ones that train."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from tformer.config.experiment import Experiment
from tformer.config.sources import blaming
from tformer.errors import ConfigError
from tformer.layers.linear import Params
from tformer.training.parameter_groups import (
    frozen_layers,
    keep_frozen_layers,
    trainable,
    with_frozen,
)
from tformer.training.step import TrainState, sharded_like_params


def scored_weights(experiment: Experiment, shapes: TrainState) -> Callable[[TrainState], Params]:
    """The function from a state like `shapes` to the weights to score.

    They are those of the experiment's `eval_params`, or the EMA, or a schedule-free optimizer's
    average, or else the state's own `params`.
    """
    if shapes.average is not None:
        if experiment.eval_params:
            raise ConfigError("train.average_decay cannot go with the experiment's eval_params")
        return lambda state: state.average  # type: ignore[return-value]
    if not (experiment.eval_params or _schedule_free_states(shapes.optimizer)):
        return lambda state: state.params
    eval_params, freeze = experiment.eval_params or _schedule_free_params, experiment.train.freeze

    def weights(state: TrainState) -> Params:
        free, (_, after_clipping) = trainable(state.params, freeze), state.optimizer
        with blaming("the experiment's eval_params"):
            found = eval_params(free, after_clipping)
        if jax.tree.map(jnp.shape, found) != jax.tree.map(jnp.shape, free):
            raise ConfigError("an experiment's eval_params must return a tree like its params")
        found = with_frozen(optax.tree.cast_like(found, free), state.params)
        layers = frozen_layers(state.params, freeze, experiment.model)
        return sharded_like_params(keep_frozen_layers(layers, found, state.params))

    compiled = jax.jit(weights)
    compiled.eval_shape(shapes)  # A fault shows now, and not at the first validation.
    return compiled


def _schedule_free_states(state: Any) -> list[optax.contrib.ScheduleFreeState]:
    def is_one(node: Any) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    return [*filter(is_one, jax.tree.leaves(state, is_leaf=is_one))]


def _schedule_free_params(params: Params, state: Any) -> Params:
    """The average x of Defazio et al. (2024), for all that a schedule-free optimizer trains."""

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    for each in _schedule_free_states(state):

        def average(z: Any, y: Any, each: Any = each) -> Any:
            return (
                y
                if is_masked(z)
                else optax.contrib.schedule_free_eval_params(each._replace(z=z), y)
            )

        params = jax.tree.map(average, each.z, params, is_leaf=is_masked)
    return params
