"""The Tap seam: `tap(name, value) -> value` sees each intermediate, and may replace it."""

from collections.abc import Callable

from jaxtyping import Array

Tap = Callable[[str, Array], Array]


def no_tap(name: str, value: Array) -> Array:
    """The default, which adds nothing to the compiled program."""
    return value


def under(scope: str | int, tap: Tap) -> Tap:
    """For a part of the model, whose names then start with `scope/`."""
    return tap if tap is no_tap else lambda name, value: tap(f"{scope}/{name}", value)
