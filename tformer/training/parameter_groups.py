"""Chooses parameters by patterns of their paths, to freeze them or to scale their rate."""

import difflib
import itertools
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

import jax
import numpy as np

from tformer.config.sections import OptimizerConfig
from tformer.errors import ConfigError
from tformer.layers.linear import Params
from tformer.models.parameters import by_path


def trainable(params: Params, patterns: tuple[str, ...]) -> Params:
    """With None for each array that `train.freeze` names: it gets no gradient, decay or state."""
    leaves = by_path(params)
    for pattern in patterns:
        leaves |= dict.fromkeys(
            _fitting(leaves, pattern, f"train.freeze={pattern} fits no parameter")
        )
    if patterns and all(leaf is None for leaf in leaves.values()):
        raise ConfigError("train.freeze leaves no parameter to train")
    return jax.tree.unflatten(jax.tree.structure(params), leaves.values()) if patterns else params


def rate_scales(free: Params, config: OptimizerConfig) -> np.ndarray:
    """The factor on the learning rate of each of these arrays, in the order of their tree."""
    scales = dict.fromkeys(by_path(free), 1.0)
    for pattern, factor in config.scales_by_pattern:
        refusal = f"in optimizer.rate_scales, {pattern} fits no parameter that is trained"
        scales |= dict.fromkeys(_fitting(scales, pattern, refusal), factor)
    return np.array([*scales.values()], np.float32)


def _fitting(paths: Collection[str], pattern: str, refusal: str) -> list[str]:
    """The paths that the pattern fits, or whose start it fits. If none, it names the nearest."""
    if found := [path for path in paths if fnmatchcase(f"{path}/", f"{pattern.strip('/')}/*")]:
        return found
    known = set[str]()
    for parts in (path.split("/") for path in paths):
        for start, end in itertools.combinations(range(len(parts) + 1), 2):
            known.add("/".join(["*"] * bool(start) + parts[start:end]))
    [nearest] = difflib.get_close_matches(pattern, known, n=1, cutoff=0)
    raise ConfigError(f"{refusal}: did you mean {nearest}?")


def rejoined(free: Any, params: Params) -> Params:
    """The arrays of `free`, and those of `params` where it has None."""
    return jax.tree.map(lambda old, new: old if new is None else new, params, free)
