"""Parameters that `train.freeze` names get no gradient, no decay and no optimizer state."""

from fnmatch import fnmatchcase
from typing import Any

import jax

from tformer.errors import ConfigError
from tformer.layers.linear import Params
from tformer.models.parameters import by_path


def trainable(params: Params, patterns: tuple[str, ...]) -> Params:
    """With None for each array whose path, or the start of it, fits a pattern."""
    leaves = by_path(params)
    for pattern in patterns:
        fitting = [path for path in leaves if fnmatchcase(f"{path}/", f"{pattern.strip('/')}/*")]
        if not fitting:
            known = ", ".join(dict.fromkeys("/".join(path.split("/")[:3]) for path in leaves))
            raise ConfigError(f"train.freeze={pattern} fits no parameter: there are {known}")
        leaves |= dict.fromkeys(fitting)
    if patterns and all(leaf is None for leaf in leaves.values()):
        raise ConfigError("train.freeze leaves no parameter to train")
    return jax.tree.unflatten(jax.tree.structure(params), leaves.values()) if patterns else params


def rejoined(free: Any, params: Params) -> Params:
    """The arrays of `free`, and those of `params` where it has None."""
    return jax.tree.map(lambda old, new: old if new is None else new, params, free)
