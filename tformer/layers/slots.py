"""What the layers of the four slots share, whether they are built in or a user's own."""

import dataclasses
from typing import Any

from jaxtyping import Array, Bool, Float

from tformer.config.model import Layer, ModelConfig
from tformer.errors import InputError
from tformer.kernels.implementation import Implementation
from tformer.layers.linear import Params
from tformer.layers.masks import Visibility
from tformer.layers.taps import Tap, no_tap, under


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call:
    """The last argument of a layer's `apply`: where it is called, and how.

    `layer` is the block's index in its stack, from 0. `dropout_key` is None outside training, and
    in training has a key for each row. Only an attention is given `cross`, `mask` and `bias`;
    the mask includes causality, padding, packing and the window. `visibility`, which is not
    public, describes that mask to the kernels that never form it. `tap(name, value)` offers a
    value to the caller's tap, under this layer's own name.
    """

    layer: int = 0
    dropout_key: Array | None = None
    implementation: Implementation = "plain"
    causal: bool = False
    cross: bool = False
    mask: Bool[Array, "... 1 q k"] | None = None
    visibility: Visibility = Visibility()
    bias: Float[Array, "... heads q k"] | None = None
    tap: Tap = no_tap


def within(call: Call, part: str, **changes: Any) -> Call:
    """The call of a block's `part`."""
    return dataclasses.replace(call, tap=under(part, call.tap), **changes)


def by_name(*layers: Layer) -> dict[str, Layer]:
    """A slot's table of built-in layers."""
    return {layer.name: layer for layer in layers}


def no_parameters(key: Array, config: ModelConfig) -> Params:
    """The `init` of a layer that learns nothing."""
    return {}


def shaped_like(expected: tuple[int, ...], layer: Layer, output: Array) -> Array:
    """Refuses a layer's output of another shape, which might otherwise broadcast in silence."""
    if (found := getattr(output, "shape", type(output).__name__)) != expected:
        raise InputError(f"the layer {layer.name!r} must return shape {expected}, not {found}")
    return output
