"""Taps: `tap(name, value) -> value` sees each intermediate of the model, and may replace it."""

from collections.abc import Callable

from jaxtyping import Array

Tap = Callable[[str, Array], Array]


def no_tap(name: str, value: Array) -> Array:
    """The default tap, which changes nothing and adds nothing to the compiled program."""
    return value


def under(scope: str | int, tap: Tap) -> Tap:
    """The tap for a part of the model: it puts `scope/` before each name."""
    return tap if tap is no_tap else lambda name, value: tap(f"{scope}/{name}", value)
