"""Optimizers, from optax: a direction, µP's scale, weight decay, and the learning rate."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from tformer.config.experiment import Experiment
from tformer.config.sections import OptimizerConfig
from tformer.devices.features import compute_dtype
from tformer.devices.sharding import current_specs
from tformer.kernels.hardware import on_cpu
from tformer.kernels.newton_schulz import orthogonalized
from tformer.layers.linear import Params
from tformer.training.parameter_groups import rate_scales

# Takes the learning rate, the weight decay and each parameter's rate scale, by default the
# config's. All may be traced, so one compiled step serves any of them, and every schedule.
Optimizer = Callable[..., optax.GradientTransformation]

_MUON_RMS = 0.2  # Updates as large as Adam's, so both share one learning rate.
# Weight decay spares the parameters with these names, which shift or multiply each feature on its
# own. The count of axes cannot tell: a stack's biases have two.
_NOT_DECAYED = ("bias", "scale")


class _Rule(NamedTuple):
    """An optimizer's update rule, and how µP scales its updates.

    `direction(experiment, by_name)` turns gradients into updates at a rate of -1, with no decay.
    Under µP a matrix's update must keep its spectral norm at any width, and a vector's the size of
    its entries. So updates are multiplied by `model.widening` to the `matrix_power` or the
    `vector_power` (Yang et al., 2022, table 8).
    """

    direction: Callable[[Experiment, Callable], optax.GradientTransformation]
    matrix_power: float
    vector_power: float = 0


def _adam(experiment: Experiment, by_name: Callable) -> optax.GradientTransformation:
    config = experiment.optimizer
    return optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)


def _muon(experiment: Experiment, by_name: Callable) -> optax.GradientTransformation:
    """optax's Muon, with the Newton-Schulz iteration of `kernels/newton_schulz.py`."""
    config = experiment.optimizer
    # Each layer's slice of a stacked kernel is one matrix to Muon, and None sends a leaf to NAdam.
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)

    def matrices(params: Params) -> Any:
        def is_own(path: tuple, is_kernel: bool) -> bool:
            return (
                is_kernel and jax.tree_util.keystr(path[:1], simple=True) not in config.adam_parts
            )

        return jax.tree.map_with_path(is_own, by_name(lambda name: name == "kernel")(params))

    normalized = optax.contrib.muon(
        learning_rate=-1.0,
        ns_steps=0,  # That leaves each matrix's momentum with the norm that `update` expects.
        beta=0.95 if config.momentum is None else config.momentum,
        adam_b1=config.beta1,
        adam_b2=config.beta2,
        eps=config.epsilon,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(
            lambda x: axes if x else None, matrices(params)
        ),
        consistent_rms=_MUON_RMS,
    )

    # The iteration is only meant to be rough, so an accelerator takes its fast arithmetic.
    dtype = compute_dtype(experiment.train)
    dtype = dtype if dtype == jnp.bfloat16 and not on_cpu() else jnp.dtype(jnp.float32)

    def update(gradient: Params, state: Any, params: Params) -> tuple[Params, Any]:
        updates, state = normalized.update(gradient, state, params)
        own = jax.tree.map(
            lambda x, is_own: x / _norm(x) if is_own else None, updates, matrices(updates)
        )
        leaves, tree = jax.tree.flatten(optax.tree.cast(own, dtype))
        own = jax.tree.unflatten(tree, orthogonalized(leaves, current_specs(own)))

        def finished(old: jax.Array, new: jax.Array | None) -> jax.Array:
            return old if new is None else _norm(old) * new.astype(old.dtype)

        return jax.tree.map(finished, updates, own), state

    return optax.GradientTransformation(normalized.init, update)  # type: ignore[arg-type]


def _norm(matrices: jax.Array) -> float:
    """The norm that optax's Muon gives to each matrix of this shape."""
    return _MUON_RMS * max(matrices.shape[-2:]) ** 0.5


def _sgd(experiment: Experiment, by_name: Callable) -> optax.GradientTransformation:
    config = experiment.optimizer
    return optax.sgd(-1.0, momentum=0.9 if config.momentum is None else config.momentum or None)


_RULES = {
    "adam": _Rule(_adam, -1),
    "adamw": _Rule(_adam, -1),
    "muon": _Rule(_muon, -0.5),
    "sgd": _Rule(_sgd, 0, vector_power=1),
    "lion": _Rule(lambda x, _: optax.scale_by_lion(x.optimizer.beta1, x.optimizer.beta2), -1),
    # Its updates are in proportion to the weights, which shrink with the root of the width.
    "adafactor": _Rule(lambda *_: optax.adafactor(-1.0), -0.5),
}


def built_in_optimizer(
    experiment: Experiment, learning_rate: ArrayLike, weight_decay: ArrayLike | None = None
) -> optax.GradientTransformation:
    """The optax optimizer that `optimizer.*` describes, for a `make_optimizer` to wrap.

    Training clips the gradient before it, and applies `optimizer.rate_scales` after it.

    >>> optimizer = tformer.built_in_optimizer(tformer.Experiment(), learning_rate=1e-3)
    >>> state = optimizer.init({"kernel": jnp.ones((2, 2))})
    """
    config, model = experiment.optimizer, experiment.model
    rule, by_name = _RULES[config.name], functools.partial(_by_name, config.literal_names)
    # The matrices inside the blocks, and no table of embeddings.
    matrices = by_name(lambda name: name == "kernel")
    decays = by_name(lambda name: name not in _NOT_DECAYED)
    decay: Any = config.weight_decay if weight_decay is None else weight_decay

    def vectors(params: Params) -> Any:
        """The embeddings, biases and norms that grow with the width."""
        widths = (model.d_model,), (model.d_ff,)
        return jax.tree.map(
            lambda x, is_matrix: not is_matrix and x.shape[-1:] in widths, params, matrices(params)
        )

    of_vectors = optax.masked(optax.scale(model.widening**rule.vector_power), vectors)
    return optax.chain(
        rule.direction(experiment, by_name),
        *([of_vectors] if rule.vector_power else []),
        optax.masked(optax.scale(model.widening**rule.matrix_power), matrices),
        optax.add_decayed_weights(0.0 if config.name == "adam" else decay, decays),
        optax.scale_by_learning_rate(learning_rate),  # type: ignore[arg-type]
    )


def optimizer_for(experiment: Experiment) -> Optimizer:
    """Clipping, the experiment's own optimizer or else the built-in one, and the rate scales."""
    config, own = experiment.optimizer, experiment.make_optimizer
    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()

    def optimizer(
        rate: ArrayLike = config.learning_rate, decay: ArrayLike | None = None, scales: Any = None
    ) -> optax.GradientTransformation:
        chosen = (
            _with_current_hyperparams(own(experiment, rate))
            if own
            else built_in_optimizer(experiment, rate, decay)
        )
        inner = optax.chain(clip, chosen)

        def update(gradient: Params, state: Any, params: Params) -> tuple[Params, Any]:
            updates, state = inner.update(gradient, state, params)
            leaves, tree = jax.tree.flatten(updates)
            factors = rate_scales(params, config) if scales is None else scales
            return jax.tree.unflatten(
                tree, [x * factors[at].astype(x.dtype) for at, x in enumerate(leaves)]
            ), state

        return optax.GradientTransformation(inner.init, update)  # type: ignore[arg-type]

    return optimizer


def for_new_betas(state: Any, old: Sequence[float], config: OptimizerConfig) -> Any:
    """Optimizer state with Adam's moments rescaled from the `old` βs to those of `config`.

    Adam's bias correction divides by 1 - βᵗ. After the rescaling, the corrected moments are the
    same under the new βs as under the old.
    """

    def is_adam(node: Any) -> bool:
        return isinstance(node, optax.ScaleByAdamState)

    def rescaled(node: Any) -> Any:
        if not is_adam(node) or [*old] == (new := [config.beta1, config.beta2]):
            return node
        count = int(node.count)
        first, second = ((1 - b**count) / (1 - a**count) for a, b in zip(old, new, strict=True))
        return node._replace(
            mu=optax.tree.scale(first, node.mu), nu=optax.tree.scale(second, node.nu)
        )

    return jax.tree.map(rescaled, state, is_leaf=is_adam)


def _with_current_hyperparams(
    optimizer: optax.GradientTransformation,
) -> optax.GradientTransformation:
    """Wraps an optimizer so that any `optax.inject_hyperparams` in it uses this step's rate.

    Left alone, that reads the rate from its state, which was made for another step.
    """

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


def _by_name(literal: bool, choose: Callable[[str], Any]) -> Callable[[Params], Any]:
    """A function that replaces each parameter of a tree by `choose(name)`.

    A parameter's name is the last key of its path, ignoring indices and the `value` that NNX adds,
    unless names are `literal`.
    """

    def name(path: tuple) -> str:
        keys = [jax.tree_util.keystr((key,), simple=True) for key in path]
        if not literal:
            keys = keys[:-1] if path[-1:] == (jax.tree_util.GetAttrKey("value"),) else keys
            keys = [key for key in keys if not key.isdecimal()]
        return keys[-1] if keys else ""

    return lambda params: jax.tree.map_with_path(lambda path, _: choose(name(path)), params)
