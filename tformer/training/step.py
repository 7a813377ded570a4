"""One update of the parameters."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array

from tformer.config.experiment import Experiment
from tformer.config.model import ModelConfig
from tformer.config.sections import TrainConfig
from tformer.devices.features import compute_dtype
from tformer.devices.kept import CachedJit
from tformer.devices.sharding import sharded_like_params
from tformer.kernels.hardware import hardware
from tformer.kernels.implementation import compiler_options, full_precision
from tformer.kernels.mesh import ROWS, by_rows, replicated, shards
from tformer.layers.buffers import Tallies, empty_tallies, updated_buffers, with_tallies
from tformer.layers.linear import Params
from tformer.tasks.finetuning import Base
from tformer.tasks.task import Loss, given_frozen, loss_sums
from tformer.training.feeding import DeviceBatch
from tformer.training.optimizers import Optimizer
from tformer.training.parameter_groups import (
    frozen_layers,
    keep_frozen_layers,
    trainable,
    with_frozen,
    without_frozen,
)


@struct.dataclass
class TrainState:
    """All that a training step updates. `average` is the EMA of `params`, or None without one."""

    params: Params
    optimizer: Any
    average: Params | None


@struct.dataclass
class Frozen:
    """The weights that a step reads and never changes: a task's own, and LoRA's `base`.

    They are an argument of the step, and not constants in it, so they are sharded and not copied.
    Under LoRA, the state's `params` are only the adapters and any heads.
    """

    of_task: Any = None
    base: Base | None = None

    def whole(self, trained: Params) -> Params:
        """The parameters that the task takes: `trained`, joined under LoRA with the base."""
        return self.base.adapted(trained) if self.base else trained


def init_state(params: Params, optimizer: Optimizer, train: TrainConfig) -> TrainState:
    """The state before the first step."""
    average = jax.tree.map(jnp.zeros_like, params) if train.average_decay else None
    return TrainState(params, optimizer().init(trainable(params, train.freeze)), average)


def compile_step(
    loss: Loss,
    optimizer: Optimizer,
    train: TrainConfig,
    before_split: Callable = lambda batch: batch,
    model: ModelConfig = Experiment.model,
    description: str | None = None,
) -> CachedJit:
    """`train_step` under `jit`, as a function of its arguments from `state` on.

    `model` serves to number the frozen layers. With a `description`, which must identify all the
    other arguments, the trace is cached for later launches.
    """
    # A donated state is updated in place, but to find a NaN, JAX reruns the step on the old state.
    donate = train.implementation != "plain" and not jax.config.jax_debug_nans  # type: ignore[attr-defined]
    options = compiler_options(train.implementation)
    # In float32 the whole step asks for full precision, so that users' layers get it too. Beside 16
    # bits, a GPU's few float32 matmuls, as in attention's gradient, may use tensor cores.
    if compute_dtype(train) == jnp.float32:
        update = full_precision()(train_step)
    else:
        on_gpu = hardware().platform == "gpu"
        update = full_precision("tensorfloat32")(train_step) if on_gpu else train_step
    step = functools.partial(update, loss, before_split, optimizer, train, model)
    donated = 0 if donate else ()
    return CachedJit(step, lambda *_: description, donate_argnums=donated, compiler_options=options)


def train_step(
    loss: Loss,
    before_split: Callable,
    optimizer: Optimizer,
    train: TrainConfig,
    model: ModelConfig,
    state: TrainState,
    frozen: Frozen,
    fed: DeviceBatch,
    key: Array,
    step: Array,
    *rates: Array,
) -> tuple[TrainState, dict[str, Array]]:
    """Takes training step number `step`, counted from 1. Returns the new state and metrics.

    Its randomness comes from `key` and `step` alone. `rates` are the arguments of `optimizer`.
    """
    batch, free = before_split(fed.batch), trainable(state.params, train.freeze)
    metrics, gradient, tallies = step_gradient(loss, train, model, state, frozen, batch, key, step)
    layers = frozen_layers(state.params, train.freeze, model)
    gradient = keep_frozen_layers(layers, gradient)
    updates, optimizer_state = optimizer(*rates).update(gradient, state.optimizer, free)
    updates = keep_frozen_layers(layers, updates)
    params = with_frozen(optax.apply_updates(free, updates), state.params)
    if tallies:
        params = keep_frozen_layers(layers, updated_buffers(params, tallies), params)
    average: Any = state.average
    if average is not None:
        # This share corrects the bias of the EMA: after step 1 it is that step's parameters.
        share = (1 - train.average_decay) / (1 - train.average_decay**step)
        average = optax.incremental_update(params, average, share)
        average = with_frozen(trainable(average, train.freeze), params)
        average = keep_frozen_layers(layers, average, params)
    metrics |= {
        "gradient_norm": optax.tree.norm(gradient),
        "parameter_norm": optax.tree.norm(trainable(params, ())),
    }
    return sharded_like_params(TrainState(params, optimizer_state, average)), replicated(metrics)


def step_gradient(
    loss: Loss,
    train: TrainConfig,
    model: ModelConfig,
    state: TrainState,
    frozen: Frozen,
    batch: dict[str, Array],
    key: Array,
    step: Array,
) -> tuple[dict[str, Array], Params, Tallies]:
    """A step's metrics, its gradient, and the statistics for the layers that update buffers.

    The gradient has None for each parameter that is frozen or a buffer.
    """

    def loss_of(variables: tuple[Params, Tallies], batch: dict[str, Array], keys: Array) -> tuple:
        free, tallies = variables
        params = with_tallies(with_frozen(free, state.params), tallies)
        return given_frozen(loss, frozen.of_task)(frozen.whole(params), batch, keys)

    free, step_key = trainable(state.params, train.freeze), jax.random.fold_in(key, step)
    tallies = Tallies()
    if any(layer.update for layer in model.own_layers):
        unfrozen, keys = without_frozen(state.params, train.freeze), _row_keys(step_key, batch)
        tallies = empty_tallies(unfrozen, lambda x: loss_sums(loss_of, (free, x), batch, keys))
    metrics, found = mean_gradient(loss_of, (free, tallies), batch, step_key, train.micro_batches)
    gradient, tallies = found
    return metrics, gradient, tallies


def mean_gradient(
    loss: Loss, params: Any, batch: dict[str, Array], key: Array, parts: int
) -> tuple[dict[str, Array], Any]:
    """Gradient accumulation over `parts` micro-batches: the mean metrics and the gradient.

    The metrics include the batch's `weight`. Each row has its own dropout key, and sums are divided
    only at the end, so the result does not depend on `parts`. The parts run in turn: on a CPU, a
    thread for each gains a tiny model a fifth at most, and slows a large one.
    """
    rows, inputs = len(jax.tree.leaves(batch)[0]), (batch, _row_keys(key, batch))

    def of_part(part: tuple) -> tuple[Params, dict[str, Array]]:
        gradient_of = jax.grad(functools.partial(loss_sums, loss), has_aux=True)
        gradient, sums = gradient_of(params, *jax.tree.map(by_rows, part))
        return sharded_like_params(gradient), sums

    if parts == 1:
        sums = of_part(inputs)
    else:
        size = min(rows, -(-rows // (parts * shards(*ROWS))) * shards(*ROWS))
        whole = rows - rows % size  # The rows after these form one smaller part.
        inputs = replicated(inputs)  # Each part is spread over all devices anew.
        equal = jax.tree.map(lambda x: x[:whole].reshape(-1, size, *x.shape[1:]), inputs)
        if whole < rows:
            sums = of_part(jax.tree.map(lambda x: x[whole:], inputs))
        else:
            shapes = jax.eval_shape(of_part, jax.tree.map(lambda x: x[0], equal))
            sums = jax.tree.map(jnp.zeros_like, shapes)
        sums, _ = jax.lax.scan(
            lambda sums, x: (optax.tree.add(sums, of_part(x)), None), sums, equal
        )
    weight = sums[1]["weight"]
    gradient, means = optax.tree.scale(1 / jnp.where(weight > 0, weight, 1), sums)
    return means | {"weight": weight}, gradient


def _row_keys(key: Array, batch: dict[str, Array]) -> Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(jax.tree.leaves(batch)[0])))
