"""Chooses the layer that fills a slot of the model: a built-in one, or one of the user's own."""

import dataclasses
import inspect
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from tformer.config.model import Layer, ModelConfig
from tformer.config.sources import blaming
from tformer.errors import InputError
from tformer.kernels.implementation import Implementation
from tformer.layers.buffers import BUFFERS, TALLY, Counts, Tally
from tformer.layers.linear import Params, merge_lora
from tformer.layers.masks import MASK_SHAPES

Cost = tuple[float | None, float | None]  # A token's forward FLOPs, and its bytes of activations.

_NEEDS_A_VALUE = jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError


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
    """A layer of the user's own, with its errors and its output checked, and its buffers counted.

    It gets its weights with any LoRA adapters merged in, so that it need not know of LoRA.
    """
    subject = f"the layer {layer.name!r}"

    def init(key: Array, config: ModelConfig) -> Params:
        with blaming(f"the init of {subject}"):
            params = layer.init(key, config)
        if layer.update and not jax.tree.leaves(params.get(BUFFERS)):
            raise InputError(f"{subject} has an update, so its init must return some {BUFFERS!r}")
        return params

    def apply(params: Params, config: ModelConfig, x: Any, *rest: Any) -> Any:
        *inputs, call = rest
        params, tally = _as_given(params)
        call = dataclasses.replace(call, statistics={} if layer.update else None)
        try:
            inspect.signature(layer.apply).bind(params, config, x, *rest)
        except TypeError:
            raise InputError(
                f"model.{slot} names {subject}, whose apply does not take that "
                f"slot's {3 + len(rest)} arguments: see tformer.Layer, or rename the layer"
            ) from None
        with blaming(subject, x, *inputs):
            try:
                output = layer.apply(params, config, x, *inputs, call)
            except _NEEDS_A_VALUE as error:
                raise InputError(
                    f"{subject} uses an array as a Python value. call.layer is an array too: "
                    "write jnp.exp for math.exp and jnp.where for `if`, or use model.pattern"
                ) from error
        output = _checked_output(subject, slot, config, x, output)
        output = call.tap("output", output) if slot == "stack" else output
        if not (tally and layer.update):
            return output
        counts = Counts(jnp.ones(()), (call.segment_ids != 0).sum(dtype=float), call.statistics)
        return tally.note(layer, config, params[BUFFERS], counts, output)

    return dataclasses.replace(layer, init=init, apply=apply)


def _as_given(params: Params) -> tuple[Params, Tally | None]:
    """The parameters that a user's layer gets, and the tally that a training step has added."""
    params = merge_lora(params)
    if not isinstance(params, dict) or BUFFERS not in params:
        return params, None
    params = params | {BUFFERS: jax.lax.stop_gradient(params[BUFFERS])}
    return params, params.pop(TALLY, None)


def _checked_output(subject: str, slot: str, config: ModelConfig, x: Any, output: Any) -> Any:
    """The output in the input's dtype. Another shape is refused: it might broadcast in silence."""
    if slot == "positions":
        if not isinstance(output, Positions):
            raise InputError(f"{subject} must return a tformer.Positions")
        return output
    found, expected = (jax.tree.map(_shape_of, each) for each in (output, x))
    if slot == "attention":
        expected = (*x.shape[:-1], config.value_width)
    if found != expected:
        has_extra_axis = slot == "mixer" and getattr(output, "ndim", 0) == x.ndim + 1
        hint = f". {MASK_SHAPES}" if has_extra_axis else ""
        raise InputError(f"{subject} must return shape {expected}, not {found}{hint}")
    return jax.tree.map(lambda new, old: new.astype(old.dtype), output, x)


def _shape_of(x: Any) -> Any:
    return getattr(x, "shape", type(x).__name__)
