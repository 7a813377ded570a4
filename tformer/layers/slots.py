"""Chooses the layer that fills a slot of the model: a built-in one, or one of the user's own."""

import dataclasses
import inspect
import math
from collections.abc import Mapping
from typing import Any

import jax
from flax import struct
from jaxtyping import Array, Float

from tformer.config.model import Layer, ModelConfig
from tformer.errors import InputError
from tformer.kernels.implementation import Implementation
from tformer.layers.linear import Params, merge_lora

Cost = tuple[float | None, float | None]  # A token's forward FLOPs, and its bytes of activations.


@dataclasses.dataclass(frozen=True)
class Workload:
    """What a layer's `cost` depends on beside the config.

    A row has `length` tokens, of which a window leaves each query so many `keys`. An activation
    takes `itemsize` bytes, and `tensor` devices split the heads and the hidden units. In an
    encoder, the mixer is not `causal`.
    """

    length: int
    keys: int
    itemsize: int = 4
    tensor: int = 1
    implementation: Implementation = "plain"
    causal: bool = True

    def heads(self, config: ModelConfig) -> float:
        """The attention heads that one device computes."""
        return config.num_heads / math.gcd(config.num_heads, self.tensor)


@struct.dataclass
class Positions:
    """What a position layer returns, once for a whole stack. Each part is optional.

    `vectors` are added to the embeddings. In every self-attention, `angles` turn features i and
    i + pairs of each query and key, and `bias` is added to the scores.
    """

    vectors: Float[Array, "... q d_model"] | None = None
    angles: Float[Array, "... q pairs"] | None = None
    bias: Float[Array, "... heads q k"] | None = None


def choose_layer(config: ModelConfig, slot: str, built_in: Mapping[str, Layer]) -> Layer:
    """The layer that the field `slot` names. What one of the user's own returns is checked."""
    own = config.own_layer(slot)
    return _checked(own, slot) if own else built_in[getattr(config, slot)]


def by_name(*layers: Layer) -> dict[str, Layer]:
    """A slot's table of built-in layers."""
    return {layer.name: layer for layer in layers}


def no_parameters(key: Array, config: ModelConfig) -> Params:
    """The `init` of a layer that learns nothing."""
    return {}


def no_cost(config: ModelConfig, workload: Workload) -> Cost:
    """The `cost` of a layer with no matmul, that keeps no more than any block does."""
    return 0, 0


def declared_cost(layer: Layer, config: ModelConfig, workload: Workload) -> Cost:
    """The layer's `cost`, with None for what it does not declare."""
    return layer.cost(config, workload) if layer.cost else (None, None)


def total_cost(*costs: Cost) -> Cost:
    """The sum of each figure, or None where one of its parts is not known."""
    flops, kept = (None if None in parts else sum(parts) for parts in zip(*costs, strict=True))
    return flops, kept


def _checked(layer: Layer, slot: str) -> Layer:
    """The layer, refusing an output of another shape, which might broadcast in silence.

    It gets its weights with any LoRA adapters merged in, so that it need not know of LoRA.
    """

    def apply(params: Params, config: ModelConfig, x: Array, *rest: Any) -> Any:
        params = merge_lora(params)
        try:
            inspect.signature(layer.apply).bind(params, config, x, *rest)
        except TypeError:
            raise InputError(
                f"model.{slot} names the layer {layer.name!r}, whose apply does not take that "
                f"slot's {3 + len(rest)} arguments: see tformer.Layer, or rename the layer"
            ) from None
        try:
            output = layer.apply(params, config, x, *rest)
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError) as e:
            raise InputError(
                f"the layer {layer.name!r} uses an array as a Python value. call.layer is an array "
                "too: write jnp.exp for math.exp and jnp.where for `if`, or use model.pattern"
            ) from e
        if slot == "positions":
            if not isinstance(output, Positions):
                raise InputError(
                    f"the position layer {layer.name!r} must return a tformer.Positions"
                )
            return output
        expected = (*x.shape[:-1], config.value_width) if slot == "attention" else x.shape
        if (found := getattr(output, "shape", type(output).__name__)) != expected:
            raise InputError(f"the layer {layer.name!r} must return shape {expected}, not {found}")
        return output.astype(x.dtype)

    return dataclasses.replace(layer, apply=apply)
