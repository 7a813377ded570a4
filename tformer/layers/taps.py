"""Taps: `tap(name, value) -> value` sees each intermediate of the model, and may replace it."""

from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import keystr
from jaxtyping import Array

Tap = Callable[[str, Array], Array]


def no_tap(name: str, value: Array) -> Array:
    """The default tap, which changes nothing and adds nothing to the compiled program."""
    return value


def under(scope: str | int, tap: Tap) -> Tap:
    """The tap for a part of the model: it puts `scope/` before each name."""
    return tap if tap is no_tap else lambda name, value: tap(f"{scope}/{name}", value)


def tap_each(tap: Tap, name: str, tree: Any) -> Any:
    """Taps an array as `name`, or each array of a tree as `name/0`, `name/1`… or `name/KEY`."""

    def of_leaf(path: tuple, leaf: Array) -> Array:
        return tap(f"{name}/{keystr(path, simple=True, separator='/')}".rstrip("/"), leaf)

    return jax.tree.map_with_path(of_leaf, tree)
