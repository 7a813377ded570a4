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
    """Wraps a function that takes `tap=`, so that it returns its intermediates too.

    The wrapped function returns the output, and a dict of the values whose names fit a pattern, or
    with no pattern of all. If the call has a `tap=` too, they are as that left them. Apply `jit`
    and `vmap` to the result, not to `forward`.

    >>> config = tformer.ModelConfig(d_model=16, d_ff=32, num_heads=2)
    >>> params, x = tformer.init_block(jax.random.key(0), config), jnp.eye(3, 16)
    >>> output, seen = tformer.capture(tformer.block, "*/weights")(params, config, x)
    >>> jax.tree.map(jnp.shape, dict(seen))
    {'self_attention/weights': (2, 3, 3)}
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
    """A tap that zeroes the context vectors of some heads, listed by their attention's name.

    >>> config = tformer.ModelConfig(d_model=16, d_ff=32, num_heads=2)
    >>> params, x = tformer.init_block(jax.random.key(0), config), jnp.eye(3, 16)
    >>> output = tformer.block(params, config, x, tap=tformer.ablate({"self_attention": [1]}))
    """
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
    """A tap for activation patching, which puts in values that `capture` took from another pass.

    `positions` and `heads` limit it to those. They may be traced, so `vmap` can try all at once.

    >>> config = tformer.ModelConfig(d_model=16, d_ff=32, num_heads=2)
    >>> params, x = tformer.init_block(jax.random.key(0), config), jnp.eye(3, 16)
    >>> _, seen = tformer.capture(tformer.block, "*/context")(params, config, 2 * x)
    >>> output = tformer.block(params, config, x, tap=tformer.patch(seen, heads=0))
    """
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
