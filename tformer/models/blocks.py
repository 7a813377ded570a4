"""A stack's blocks, as the stack slot gets them: to apply in any order, and any number of times."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array

from tformer.config.model import ModelConfig
from tformer.errors import InputError
from tformer.kernels.dropout import fold_into_dropout_key, split_dropout_key
from tformer.layers.call import Aux, Call
from tformer.layers.linear import Params
from tformer.layers.norm import norm
from tformer.layers.sequence import encode_positions
from tformer.models.pattern import BlockParams
from tformer.models.scanning import Period, apply_block, scan_periods, scans


@dataclasses.dataclass(frozen=True)
class Blocks:
    """`blocks(x)` applies each block in turn. `blocks[i]` is one block, and `blocks[i:j]` several.

    A block's first application has the path `decoder/3`, and its later ones `decoder/3.2`,
    `decoder/3.3` and so on. So each has its own taps, KV cache and state, and its own dropout key.
    """

    layers: range
    period: Period
    stacked: BlockParams | None  # For decoding they may have been unstacked once and for all.
    unstacked: Callable[[], list[Params]]
    keys: Callable[[int], list[Array | None]]  # Each block's key for its n-th application.
    final_norm: Callable[[Array], Array]  # For a stack that predicts from its inner vectors too.
    trace: Any = dataclasses.field(default_factory=get_opaque_trace_state)
    applied: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)

    @staticmethod
    def of(params: Params, config: ModelConfig, call: Call) -> "Blocks":
        """The blocks of the stack that has these parameters."""
        given = params["blocks"]
        stacked = None if isinstance(given, list) else BlockParams.of(given, config)
        depth = stacked.depth if stacked else len(given)

        def keys(count: int) -> list[Array | None]:
            key = call.dropout_key
            key = key if count == 1 else fold_into_dropout_key(key, depth + count)
            return split_dropout_key(key, depth)

        last, counts = dataclasses.replace(call, layer=jnp.int32(depth)), itertools.count(2)

        def normed(x: Array) -> Array:
            return final_norm(params, config, x, last, next(counts))

        unstacked = functools.cache(stacked.unstack if stacked else lambda: given)
        period = _calls_of_one_period(params, config, call)
        return Blocks(range(depth), period, stacked, unstacked, functools.cache(keys), normed)

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, index: int | slice) -> "Blocks":
        chosen = self.layers[index]
        layers = chosen if isinstance(chosen, range) else range(chosen, chosen + 1)
        return dataclasses.replace(self, layers=layers)

    def __call__(self, x: Any) -> Any:
        self._check(x)
        self.applied.update(self.layers)
        keys = {layer: self.keys(self.applied[layer])[layer] for layer in self.layers}
        stacked, layers = self.stacked, self.layers
        if stacked and layers == range(stacked.depth) and scans(self.period, len(layers)):
            whole_periods, rest = stacked.split_periods()
            first = len(layers) - len(layers) % len(self.period)
            x = scan_periods(whole_periods, self.period, x, [*keys.values()][:first])
            unrolled = dict(enumerate(rest.unstack(), first))
        else:
            unrolled = {layer: self.unstacked()[layer] for layer in layers}
        for layer, params in unrolled.items():
            config, call = self.period[layer % len(self.period)]
            call = call.within(
                application_name(layer, self.applied[layer]),
                block_path=f"{call.path}/{layer}",
                layer=jnp.int32(layer),
                dropout_key=keys[layer],
            )
            x = apply_block(params, config, x, call)
        return x

    def _check(self, x: Any) -> None:
        if get_opaque_trace_state() != self.trace:
            raise InputError(
                "a stack applies its blocks inside a JAX transformation of its own, such as "
                "lax.scan or while_loop, where they cannot be counted: use a Python loop. "
                "blocks(x) is scanned and checkpointed as usual"
            )
        for config, call in (self.period[layer % len(self.period)] for layer in self.layers):
            shape = *call.shape, config.d_model
            if getattr(x, "shape", None) != shape and not config.own_layer("block"):
                raise InputError(
                    f"model.block={config.block} reads one array of {shape}: for anything else, "
                    "such as several residual streams, the stack needs a block of your own"
                )


def final_norm(params: Params, config: ModelConfig, x: Array, call: Call, count: int = 1) -> Array:
    """The norm after a pre-norm stack. Post-norm blocks end in a norm already, and need none."""
    if config.norm_placement == "post":
        return x
    call = call.within(application_name("final_norm", count), dropout_key=None)
    return norm(params["final_norm"], config, x, call)


def application_name(layer: int | str, count: int) -> str:
    """The part of a path that names a layer's application number `count`, from 1."""
    return str(layer) if count == 1 else f"{layer}.{count}"


def _calls_of_one_period(params: Params, config: ModelConfig, call: Call) -> Period:
    """The config and the call of each block in a pattern, which may have its own window or RoPE."""
    if not config.pattern:
        return [(config, call)]
    period = []
    for index, each in enumerate(config.block_configs):
        apart = call.within(f"pattern/{index}", aux=Aux())  # The stack has added any losses.
        _, own = encode_positions(params.get("positions", {}), each, apart)
        period.append((each, dataclasses.replace(own, path=call.path, tap=call.tap, aux=call.aux)))
    return period
