"""The Tap seam: `tap(name, value) -> value` sees each intermediate, and may replace it."""

import difflib
import fnmatch
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax.numpy as jnp
from jaxtyping import Array

from tformer.errors import InputError

Tap = Callable[[str, Array], Array]
_Forward = TypeVar("_Forward", bound=Callable)


def no_tap(name: str, value: Array) -> Array:
    """The default, which adds nothing to the compiled program."""
    return value


def under(scope: str | int, tap: Tap) -> Tap:
    """For a part of the model, whose names then start with `scope/`."""
    return tap if tap is no_tap else lambda name, value: tap(f"{scope}/{name}", value)


def checks_its_tap(forward: _Forward) -> _Forward:
    """Refuses a tap that changes a shape, or one of whose `patterns` fits no name."""

    @functools.wraps(forward)
    def checked_forward(*arguments: Any, tap: Tap | None = None, **keywords: Any) -> Any:
        if tap is None or tap is no_tap:
            return forward(*arguments, **keywords)
        if not callable(tap):
            raise InputError(f"a tap is one function of (name, value), not a {type(tap).__name__}")
        names: list[str] = []

        def checked(name: str, value: Array) -> Array:
            names.append(name)
            new = tap(name, value)
            if (found := getattr(new, "shape", type(new).__name__)) != value.shape:
                raise InputError(f"for {name}, a tap must return shape {value.shape}, not {found}")
            return jnp.asarray(new, value.dtype)

        output = forward(*arguments, tap=checked, **keywords)
        for pattern in getattr(tap, "patterns", ()):
            if not _fits(pattern, names):
                raise InputError(f"no tap is named {pattern!r}: {_hint(pattern, names)}")
        return output

    return cast(_Forward, checked_forward)


def _fits(pattern: str, names: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for name in names)


def _hint(pattern: str, names: list[str]) -> str:
    if not names:
        return "the function must pass its tap= on to the model"
    [nearest] = difflib.get_close_matches(pattern, names, n=1, cutoff=0)
    return f"did you mean {f'*/{pattern}' if _fits(f'*/{pattern}', names) else nearest!r}?"
