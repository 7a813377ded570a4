"""One update of the parameters."""

import dataclasses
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
from tformer.devices.sharding import shardings
from tformer.errors import ConfigError
from tformer.kernels.implementation import compiler_options, full_precision
from tformer.kernels.mesh import AXES, ROWS, by_rows, replicated, shards
from tformer.layers.linear import Params
from tformer.tasks.finetuning import Base
from tformer.tasks.task import Loss
from tformer.training.feeding import DeviceBatch
from tformer.training.optimizers import Optimizer
from tformer.training.parameter_groups import (
    frozen_layers,
    keep_frozen_layers,
    trainable,
    with_frozen,
)

# The names in a `train` row that a task or a layer may not give to a metric of its own.
RESERVED = {"loss", "weight", "split", "step", "tokens", "tokens_per_second", "learning_rate"}
RESERVED |= {"gradient_norm", "parameter_norm"}


@struct.dataclass
class TrainState:
    """All that a training step updates. `average` is the EMA of `params`, or None without one.

    Under LoRA, `params` are only the adapters and any heads, and the rest is the `base`.
    """

    params: Params
    optimizer: Any
    average: Params | None
    base: Base | None = None

    @property
    def weights(self) -> Params:
        """The parameters to evaluate and to use: the EMA, if there is one."""
        return self.params if self.average is None else self.average

    def whole(self, trained: Params) -> Params:
        """The parameters that the task takes: `trained`, joined under LoRA with the base."""
        return self.base.adapted(trained) if self.base else trained

    @property
    def size(self) -> int:
        """How many parameters there are. Their shapes are enough."""
        return sum(leaf.size for leaf in jax.tree.leaves((self.params, self.base)))


def init_state(
    params: Params, optimizer: Optimizer, train: TrainConfig, base: Base | None = None
) -> TrainState:
    """The state before the first step."""
    average = jax.tree.map(jnp.zeros_like, params) if train.average_decay else None
    return TrainState(params, optimizer().init(trainable(params, train.freeze)), average, base)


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
    # In float32 the whole step asks for full precision, so that users' layers get it too.
    is_float32 = compute_dtype(train.precision) == jnp.float32
    update = full_precision()(train_step) if is_float32 else train_step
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
    fed: DeviceBatch,
    key: Array,
    step: Array,
    *rates: Array,
) -> tuple[TrainState, dict[str, Array]]:
    """Takes training step number `step`, counted from 1. Returns the new state and metrics.

    Its randomness comes from `key` and `step` alone. `rates` are the arguments of `optimizer`.
    """
    batch, free = before_split(fed.batch), trainable(state.params, train.freeze)
    metrics, gradient = step_gradient(loss, train, state, batch, key, step)
    layers = frozen_layers(state.params, train.freeze, model)
    gradient = keep_frozen_layers(layers, gradient)
    updates, optimizer_state = optimizer(*rates).update(gradient, state.optimizer, free)
    updates = keep_frozen_layers(layers, updates)
    params = with_frozen(optax.apply_updates(free, updates), state.params)
    average: Any = state.average
    if average is not None:
        # This share corrects the bias of the EMA: after step 1 it is that step's parameters.
        share = (1 - train.average_decay) / (1 - train.average_decay**step)
        average = optax.incremental_update(params, average, share)
        average = with_frozen(trainable(average, train.freeze), params)
        average = keep_frozen_layers(layers, average, params)
    metrics |= {
        "gradient_norm": optax.tree.norm(gradient),
        "parameter_norm": optax.tree.norm(params),
    }
    state = dataclasses.replace(state, params=params, optimizer=optimizer_state, average=average)
    return _sharded_like_params(state), replicated(metrics)


def step_gradient(
    loss: Loss,
    train: TrainConfig,
    state: TrainState,
    batch: dict[str, Array],
    key: Array,
    step: Array,
) -> tuple[dict[str, Array], Params]:
    """A step's metrics and its gradient, which has None for each frozen parameter."""

    def loss_of(free: Params, batch: dict[str, Array], keys: Array) -> tuple:
        return loss(state.whole(with_frozen(free, state.params)), batch, keys)

    free, step_key = trainable(state.params, train.freeze), jax.random.fold_in(key, step)
    return mean_gradient(loss_of, free, batch, step_key, train.micro_batches)


def mean_gradient(
    loss: Loss, params: Params, batch: dict[str, Array], key: Array, parts: int
) -> tuple[dict[str, Array], Params]:
    """Gradient accumulation over `parts` micro-batches: the mean metrics and the gradient.

    The metrics include the batch's `weight`. Each row has its own dropout key, and sums are divided
    only at the end, so the result does not depend on `parts`. The parts run in turn: on a CPU, a
    thread for each gains a tiny model a fifth at most, and slows a large one.
    """
    rows = len(jax.tree.leaves(batch)[0])
    inputs = batch, jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(rows))

    def of_part(part: tuple) -> tuple[Params, dict[str, Array]]:
        gradient, sums = jax.grad(_summed(loss), has_aux=True)(params, *jax.tree.map(by_rows, part))
        return _sharded_like_params(gradient), sums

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


def _summed(loss: Loss) -> Callable[..., tuple[Array, dict[str, Array]]]:
    """Adapts a task's loss to `jax.grad`: it returns the total, and a dict of all the sums."""

    def summed(*arguments: Any) -> tuple[Array, dict[str, Array]]:
        match loss(*arguments):
            case total, weight, dict(metrics) if not metrics.keys() & RESERVED:
                sums = metrics | {"loss": total, "weight": weight}
                if not any(jnp.ndim(value) for value in sums.values()):
                    return total, {name: jnp.float32(value) for name, value in sums.items()}
        raise ConfigError(
            "a task's loss must return (the summed loss, its weight, a dict of summed metrics), "
            "all of them scalars, and neither it nor a layer may name a metric "
            f"{', '.join(sorted(RESERVED))}"
        )

    return summed


def _sharded_like_params(tree: Any) -> Any:
    """Constrains a tree to the parameters' sharding, whatever XLA would find convenient."""
    if shards(*AXES) == 1:
        return tree
    return jax.lax.with_sharding_constraint(tree, shardings(tree, jax.sharding.get_abstract_mesh()))
