"""Checks a caller's tap: that it keeps each value's shape, and that its patterns fit some name."""

import difflib
import fnmatch
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tformer.config.model import ModelConfig
from tformer.errors import InputError
from tformer.layers.call import Call
from tformer.layers.linear import Params
from tformer.layers.taps import Tap, no_tap
from tformer.models.tokens import Tokens
from tformer.models.transformer import apply_model

_Forward = TypeVar("_Forward", bound=Callable)


def checks_its_tap(forward: _Forward) -> _Forward:
    """Makes a function that takes `tap=` refuse one that changes a shape, or that cannot act."""

    @functools.wraps(forward)
    def checked_forward(*arguments: Any, tap: Tap | None = None, **keywords: Any) -> Any:
        if tap is None or tap is no_tap:
            return forward(*arguments, **keywords)
        names: list[str] = []
        output = forward(*arguments, tap=_keeping_shapes(tap, names), **keywords)
        _check_patterns(tap, names)
        return output

    return cast(_Forward, checked_forward)


def checked_for_model(
    tap: Tap | None, params: Params, config: ModelConfig, side_input: Any = None
) -> Tap:
    """The tap for a model that runs in parts, as in decoding: a pattern may fit any one of them.

    The result is a new function each time. So a compiled program is traced anew, and a tap that
    reads a variable sees its present value.
    """
    if tap is None or tap is no_tap:
        return no_tap
    names: list[str] = []
    if hasattr(tap, "patterns"):
        rows = len(leaves[0]) if (leaves := jax.tree.leaves(side_input)) else 1
        tokens, naming = Tokens(jnp.zeros((rows, 1), int)), _keeping_shapes(no_tap, names)
        source = tokens if config.is_encoder_decoder else None
        call = Call(side_input=side_input, tap=naming)
        jax.eval_shape(lambda params: apply_model(params, config, tokens, source, call), params)
        _check_patterns(tap, names)
    return _keeping_shapes(tap, [])


def _keeping_shapes(tap: Tap, names: list[str]) -> Tap:
    """The tap, refusing a value of another shape. Each name that it is given joins `names`."""
    if not callable(tap):
        raise InputError(f"a tap is one function of (name, value), not a {type(tap).__name__}")

    def checked(name: str, value: Array) -> Array:
        names.append(name)
        new = tap(name, value)
        if (found := getattr(new, "shape", type(new).__name__)) != value.shape:
            raise InputError(f"for {name}, a tap must return shape {value.shape}, not {found}")
        return jnp.asarray(new, value.dtype)

    return checked


def _check_patterns(tap: Tap, names: list[str]) -> None:
    """Refuses a tap with `patterns`, as `ablate` and `patch` have, of which one fits no name."""
    for pattern in getattr(tap, "patterns", ()):
        if not _fits(pattern, names):
            raise InputError(f"no tap is named {pattern!r}: {_hint(pattern, names)}")


def _fits(pattern: str, names: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for name in names)


def _hint(pattern: str, names: list[str]) -> str:
    if not names:
        return "the function must pass its tap= on to the model"
    [nearest] = difflib.get_close_matches(pattern, names, n=1, cutoff=0)
    return f"did you mean {f'*/{pattern}' if _fits(f'*/{pattern}', names) else nearest!r}?"
