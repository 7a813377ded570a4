"""Per-layer statistics of a training step, and the values of the experiment's own `measure`.

A separate compiled program computes them: it repeats the step and discards the new state. So the
training step is the same with and without them, down to its rounding.
"""

import collections
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tformer.config.experiment import Experiment
from tformer.config.model import ModelConfig
from tformer.errors import ConfigError
from tformer.kernels.mesh import replicated
from tformer.models.parameters import by_path
from tformer.models.pattern import BlockParams
from tformer.tasks.task import RESERVED, Task
from tformer.training.feeding import DeviceBatch
from tformer.training.optimizers import Optimizer
from tformer.training.parameter_groups import (
    frozen_layers,
    keep_frozen_layers,
    trainable,
    with_frozen,
)
from tformer.training.step import Frozen, TrainState, step_gradient

_FORWARD_ORDER = {"embedding": -2, "encoder": -1}  # Sort keys. All other parts have 0.
_SUBLAYERS = {"self_attention", "cross_attention", "feed_forward"}


def diagnose(
    experiment: Experiment,
    task: Task,
    optimizer: Optimizer,
    state: TrainState,
    frozen: Frozen,
    fed: DeviceBatch,
    key: Array,
    step: Array,
    *rates: Array,
    by_layer: bool,
) -> Mapping[str, Array]:
    """One step's diagnostics: with `by_layer` the built-in ones, then those of `measure`.

    The built-in ones are each layer's activation statistics, gradient norm and update norm, in the
    order of the forward pass.
    """
    train, params, batch = experiment.train, state.params, task.before_split(fed.batch)
    inputs = state, frozen, batch, key, step
    metrics, gradient, _ = step_gradient(task.loss, train, experiment.model, *inputs)
    layers = frozen_layers(params, train.freeze, experiment.model)
    gradient = keep_frozen_layers(layers, gradient)
    update, _ = optimizer(*rates).update(gradient, state.optimizer, trainable(params, train.freeze))
    gradient, update = (
        with_frozen(x, jax.tree.map(jnp.zeros_like, params))
        for x in (gradient, keep_frozen_layers(layers, update))
    )
    found = collections.OrderedDict[str, Array]()  # `jit` would sort a plain dict.
    if by_layer:
        found |= task.activations(frozen.whole(params), batch)
        for name, tree in (("gradient_norm", gradient), ("update_norm", update)):
            found |= {
                f"{name}/{layer}": jnp.sqrt(x) for layer, x in _squares(tree, experiment.model)
            }
    if experiment.measure:
        found |= _checked_measures(
            experiment.measure(params, gradient, update, batch), RESERVED | {*metrics}
        )
    return replicated(found)


def first_broken(diagnostics: Mapping[str, Any]) -> str | None:
    """The name of the diagnostic that became non-finite first, or None if all are finite.

    The forward pass comes first, then the backward pass from the last layer, then the update.
    """
    broken = [name for name, value in diagnostics.items() if not math.isfinite(value)]
    gradients = [name for name in broken if name.startswith("gradient_norm/")]
    return gradients[-1] if gradients and broken[0] == gradients[0] else next(iter(broken), None)


def _squares(tree: Any, config: ModelConfig, path: str = "") -> Iterator[tuple[str, Array]]:
    """The sum of squares of each block of a stack, and of each other part of the parameters."""
    if path.endswith("/blocks") and isinstance(tree, dict) and tree.keys() & _SUBLAYERS:
        sums = jax.tree.map(lambda x: _square(x).sum(range(1, x.ndim)), tree)
        for layer, own in enumerate(BlockParams.of(sums, config).unstack()):
            yield (
                f"{path.removesuffix('blocks')}{layer}".lstrip("/"),
                jnp.float32(sum(jax.tree.leaves(own))),
            )
    elif isinstance(tree, dict) and (not path or any("blocks/" in x for x in by_path(tree))):
        for key in sorted(tree, key=lambda key: _FORWARD_ORDER.get(key, 0)):
            yield from _squares(tree[key], config, f"{path}/{key}")
    elif not path:  # Other containers have their parts' names in their paths alone.
        parts = collections.defaultdict[str, Any](int)
        for name, leaf in by_path(tree).items():
            parts[name.partition("/")[0] or "all"] += _square(leaf).sum()
        yield from parts.items()
    elif leaves := jax.tree.leaves(tree):
        yield path.lstrip("/"), jnp.float32(sum(_square(x).sum() for x in leaves))


def _square(x: Array) -> Array:
    return jnp.square(x.astype(jnp.float32))


def _checked_measures(values: Any, taken: set[str]) -> dict[str, Array]:
    """What an experiment's `measure` returned, as float32 scalars. Refuses `taken` names."""

    def is_scalar(x: Any) -> bool:
        return isinstance(x, jax.Array | np.ndarray | numbers.Real) and not getattr(x, "ndim", 0)

    is_dict = isinstance(values, Mapping) and all(isinstance(name, str) for name in values)
    if not is_dict or taken & values.keys() or not all(map(is_scalar, values.values())):
        raise ConfigError(
            "an experiment's measure must return a dict of scalars, under other names than "
            f"{', '.join(sorted(taken))}"
        )
    return {name: jnp.float32(x) for name, x in values.items()}
