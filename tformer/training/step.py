"""One update of the parameters."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array

from tformer.config.experiment import OptimizerConfig, TrainConfig
from tformer.layers.linear import Params
from tformer.training.optimizers import make_optimizer
from tformer.training.task import Loss


@struct.dataclass
class TrainState:
    """`average` is the moving average of `params`, or None if there is none."""

    params: Params
    optimizer: Any
    average: Params | None

    @property
    def weights(self) -> Params:
        """The parameters to evaluate and to use."""
        return self.params if self.average is None else self.average


def init_state(params: Params, optimizer: OptimizerConfig, train: TrainConfig) -> TrainState:
    """The state before the first step."""
    average = jax.tree.map(jnp.zeros_like, params) if train.average_decay else None
    return TrainState(params, make_optimizer(optimizer, 0.0).init(params), average)


def compile_step(loss: Loss, optimizer: OptimizerConfig, train: TrainConfig) -> Callable:
    """`train_step` from its `state` argument on, under `jit`."""
    # A donated state is updated in place. To find a NaN, JAX must run the step again on the old.
    donate = train.implementation == "tuned" and not jax.config.jax_debug_nans  # type: ignore[attr-defined]
    step = functools.partial(train_step, loss, optimizer, train)
    return jax.jit(step, donate_argnums=0 if donate else ())


def train_step(
    loss: Loss,
    optimizer: OptimizerConfig,
    train: TrainConfig,
    state: TrainState,
    batch: dict[str, Array],
    key: Array,
    step: Array,
    learning_rate: Array,
) -> tuple[TrainState, dict[str, Array]]:
    """Update number `step`, counted from 1. Its randomness comes from `key` and `step` alone."""
    step_key = jax.random.fold_in(key, step)
    value, weight, gradient = mean_gradient(
        loss, state.params, batch, step_key, train.micro_batches
    )
    updates, optimizer_state = make_optimizer(optimizer, learning_rate).update(
        gradient, state.optimizer, state.params
    )
    params: Any = optax.apply_updates(state.params, updates)
    average: Any = state.average
    if average is not None:
        # This share makes the average unbiased: after step 1 it is that step's parameters.
        share = (1 - train.average_decay) / (1 - train.average_decay**step)
        average = optax.incremental_update(params, average, share)
    metrics = {
        "loss": value,
        "weight": weight,
        "gradient_norm": optax.tree.norm(gradient),
        "parameter_norm": optax.tree.norm(params),
    }
    return TrainState(params, optimizer_state, average), metrics


def mean_gradient(
    loss: Loss, params: Params, batch: dict[str, Array], key: Array, parts: int
) -> tuple[Array, Array, Params]:
    """The batch's mean loss, its weight and the gradient, accumulated over `parts` of its rows.

    Each row has its own dropout key, and sums are divided only at the end, so the result does
    not depend on `parts`.
    """
    size = -(-len(jax.tree.leaves(batch)[0]) // parts)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(parts * size))
    of_part = functools.partial(jax.value_and_grad(loss, has_aux=True), params)

    def cut(array: Array) -> Array:
        padding = [(0, parts * size - len(array))] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(parts, size, *array.shape[1:])

    def add_part(sums: Any, part: tuple) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, sums, of_part(*part)), None

    if parts == 1:
        sums = of_part(batch, keys)
    else:
        zeros = (jnp.zeros(()), jnp.zeros(())), jax.tree.map(jnp.zeros_like, params)
        sums, _ = jax.lax.scan(add_part, zeros, (jax.tree.map(cut, batch), keys.reshape(parts, -1)))
    (total, weight), gradient = sums
    scale = 1 / jnp.where(weight > 0, weight, 1)
    return total * scale, weight, jax.tree.map(lambda leaf: leaf * scale, gradient)
