"""Ready-made taps that capture, ablate or patch activations, by names with `*` as a wildcard."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tformer.api.taps import checks_its_tap
from tformer.errors import InputError
from tformer.layers.taps import Tap, no_tap

Indices = int | Sequence[int] | Array

_BY_HEAD = ("queries", "keys", "values", "scores", "weights", "context")


@dataclasses.dataclass(frozen=True)
class _TapWithPatterns:
    """A tap with the patterns that it acts on, so that one which fits no name can be refused."""

    tap: Tap
    patterns: tuple[str, ...]

    def __call__(self, name: str, value: Array) -> Array:
        return self.tap(name, value)


def capture(forward: Callable[..., Any], *patterns: str) -> Callable[..., tuple[Any, dict]]:
    """`forward`, returning its output and, by name, the intermediates that fit a pattern.

    With no pattern, all are returned. If the call has a `tap=` too, they are as it left them.
    Apply `jit` and `vmap` to the result, not to `forward`.
    """
    if not callable(forward) or not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError('capture takes a function and patterns: capture(apply_model, "*/weights")')

    def capturing(*arguments: Any, tap: Tap | None = None, **keywords: Any) -> tuple[Any, dict]:
        seen = {}

        def keep(name: str, value: Array) -> Array:
            value = (tap or no_tap)(name, value)
            if any(fnmatchcase(name, pattern) for pattern in patterns or "*"):
                seen[name] = value
            return value

        with_patterns = _TapWithPatterns(keep, (*(patterns or "*"), *getattr(tap, "patterns", ())))
        return checks_its_tap(forward)(*arguments, tap=with_patterns, **keywords), seen

    return capturing


def ablate(heads: Mapping[str, int | Sequence[int]]) -> Tap:
    """Zeroes those heads' context vectors: `ablate({"decoder/0/self_attention": [1, 3]})`."""
    if not isinstance(heads, Mapping):
        raise InputError('ablate takes heads by attention: {"decoder/0/self_attention": [1, 3]}')
    scopes = {name.removesuffix("context").rstrip("/"): x for name, x in heads.items()}
    contexts = {f"{scope}/context".lstrip("/"): chosen for scope, chosen in scopes.items()}

    def tap(name: str, value: Array) -> Array:
        for pattern, chosen in contexts.items():
            if fnmatchcase(name, pattern):
                value = value.at[..., _indices(chosen, value.shape[-3], name, "head"), :, :].set(0)
        return value

    return _TapWithPatterns(tap, tuple(contexts))


def patch(
    values: Mapping[str, Array],
    *,
    positions: Indices | None = None,
    heads: Indices | None = None,
) -> Tap:
    """Puts in what `capture` returned from another run, or only some `positions` or `heads`."""
    if not isinstance(values, Mapping):
        raise InputError("patch takes arrays by name: the second of the two that capture returns")

    def tap(name: str, value: Array) -> Array:
        new = next((x for pattern, x in values.items() if fnmatchcase(name, pattern)), None)
        if new is None:
            return value
        if new.shape != value.shape:
            raise InputError(f"{name} has shape {value.shape} here, but its patch {new.shape}")
        if heads is not None and name.rpartition("/")[2] not in _BY_HEAD:
            raise InputError(f"{name} has no heads: patch an attention's {', '.join(_BY_HEAD)}")
        for chosen, axis, noun in ((positions, -2, "position"), (heads, -3, "head")):
            if chosen is not None:
                none = jnp.zeros(value.shape, bool).swapaxes(axis, 0)
                is_chosen = none.at[_indices(chosen, len(none), name, noun)].set(True)
                new = jnp.where(is_chosen.swapaxes(axis, 0), new, value)
        return new

    return _TapWithPatterns(tap, tuple(values))


def _indices(chosen: Indices, count: int, name: str, noun: str) -> np.ndarray | Array:
    """The chosen indices as an array, checked because JAX silently ignores those out of range.

    Traced indices cannot be checked.
    """
    if isinstance(chosen, jax.core.Tracer):
        return jnp.ravel(chosen)
    indices = np.ravel(chosen).tolist()
    if wrong := [x for x in indices if type(x) is not int or not -count <= x < count]:
        raise InputError(f"{name} has no {noun} {wrong[0]!r}: choose from 0 to {count - 1}")
    return np.array(indices, int)
