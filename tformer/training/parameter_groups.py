"""Chooses parameters by patterns of their paths, to freeze them or to scale their rate."""

import re
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tformer.config.model import ModelConfig
from tformer.config.sections import OptimizerConfig
from tformer.errors import ConfigError
from tformer.layers.buffers import is_buffer
from tformer.layers.linear import Params
from tformer.models.parameters import by_path, fits, fitting
from tformer.models.pattern import layers_by_path

_NO_PARAMETER = "train.freeze={} fits no parameter"


def trainable(params: Params, patterns: tuple[str, ...]) -> Params:
    """`params` with None for each array that is frozen whole, or is among a layer's `buffers`.

    Such an array gets no gradient, weight decay or optimizer state.
    """
    unfrozen = without_frozen(params, patterns)
    return jax.tree.map_with_path(lambda path, x: None if is_buffer(path) else x, unfrozen)


def without_frozen(params: Params, patterns: tuple[str, ...]) -> Params:
    """`params` with None for each array that is frozen whole by `train.freeze`'s `patterns`."""
    leaves = by_path(params)
    for pattern in patterns:
        if not _names_layers(pattern, leaves):
            leaves |= dict.fromkeys(fitting(leaves, pattern, _NO_PARAMETER.format(pattern)))
    if patterns and all(leaf is None for leaf in leaves.values()):
        raise ConfigError("train.freeze leaves no parameter to train")
    return jax.tree.unflatten(jax.tree.structure(params), leaves.values()) if patterns else params


def frozen_layers(
    params: Params, patterns: tuple[str, ...], model: ModelConfig
) -> dict[str, np.ndarray]:
    """For each stacked array in which `train.freeze` names single layers, a mask of those.

    Layers are named as in taps: layer 3 of decoder/blocks/feed_forward is decoder/3/feed_forward.
    """
    leaves = by_path(params)
    if not (patterns := tuple(each for each in patterns if _names_layers(each, leaves))):
        return {}
    stacked = [path for path in leaves if "/blocks/" in f"/{path}"]
    names = {path: _paths_by_layer(path, leaves[path].shape[0], model) for path in stacked}
    known = [name for each in names.values() for name in each] or leaves
    patterns = tuple(each for pattern in patterns for each in _expand_layer_range(pattern))
    frozen = {name for x in patterns for name in fitting(known, x, _NO_PARAMETER.format(x))}
    return {path: mask for path in names if (mask := np.isin(names[path], [*frozen])).any()}


def keep_frozen_layers(
    layers: dict[str, np.ndarray], new: Params, old: Params | None = None
) -> Params:
    """`new`, but with the values of `old`, or else zeros, in the layers of `frozen_layers`."""
    leaves, kept = by_path(new), by_path(old or {})
    for path in layers.keys() & leaves.keys():
        mask = layers[path].reshape(-1, *[1] * (leaves[path].ndim - 1))
        leaves[path] = jnp.where(mask, kept.get(path, 0), leaves[path])
    return jax.tree.unflatten(jax.tree.structure(new), leaves.values()) if layers else new


def rate_scales(free: Params, config: OptimizerConfig) -> np.ndarray:
    """The factor on the learning rate of each trainable array, in the order of their tree."""
    scales = dict.fromkeys(by_path(free), 1.0)
    for pattern, factor in config.scales_by_pattern:
        refusal = f"in optimizer.rate_scales, {pattern} fits no parameter that is trained"
        scales |= dict.fromkeys(fitting(scales, pattern, refusal), factor)
    return np.array([*scales.values()], np.float32)


def with_frozen(free: Any, params: Params) -> Params:
    """Undoes `trainable`: the arrays of `free`, and those of `params` where it has None."""
    return jax.tree.map(lambda old, new: old if new is None else new, params, free)


def _names_layers(pattern: str, paths: Iterable[str]) -> bool:
    """Whether the pattern picks single layers by number, as decoder/3 does, and fits no path."""
    has_index = re.search(r"(^|/)[\d\[?]", pattern)
    return bool(has_index) and not any(fits(path, pattern) for path in paths)


def _expand_layer_range(pattern: str) -> list[str]:
    """A pattern for each layer of a range such as [0-11], which as a glob would match 0 and 1."""
    if not (found := re.search(r"(?<![^/])\[(\d{1,4})(?:-(\d{1,4}))?\](?![^/])", pattern)):
        return [pattern]
    first, last = sorted([int(found[1]), int(found[2] or found[1])])
    return [pattern.replace(found[0], str(layer), 1) for layer in range(first, last + 1)]


def _paths_by_layer(path: str, count: int, model: ModelConfig) -> list[str]:
    """A path such as decoder/3/… for each of the `count` layers in a stacked array."""
    stack, _, rest = f"/{path}".partition("/blocks/")
    layers: Iterable[int] = range(count)
    if model.pattern and stack in ("/encoder", "/decoder"):
        depth, parts = getattr(model, f"{stack[1:]}_layers"), tuple(rest.split("/"))
        kinds = layers_by_path(model, depth, stack == "/decoder" and model.is_encoder_decoder)
        layers = kinds.get(parts[:2]) or kinds[parts[:1]]
    return [f"{stack}/{layer}/{rest}"[1:] for layer in layers]
