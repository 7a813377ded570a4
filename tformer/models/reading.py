"""Whether a model's layers read a field of its config, which shows in the program that they make.

If another value gives the same program, a flag that sets the field would do nothing. That holds for
layers of the user's own too, which declare nothing of what they read.
"""

import dataclasses
import functools
import re
from typing import Any

import jax
import jax.numpy as jnp

from tformer.config.model import SLOTS, ModelConfig
from tformer.errors import ConfigError, TformerError
from tformer.layers.buffers import Tallies, empty_tallies, updated_buffers, with_tallies
from tformer.layers.call import Call
from tformer.models.parameters import abstract_parameters, parameter_shapes
from tformer.models.tokens import Tokens
from tformer.models.transformer import apply_model, init_model

_VOCAB_SIZE = 29
_OUTSIDE_LAYERS = ("vocab_size", "labels", "pooler", "multi_label", "own_layers")
# Of the built-in layers only some read these, so the others need not be traced.
_OF_POSITIONS = ("rotary_", "relative_", "max_positions")
_OF_ATTENTION = ("attention", "qk_norm", "num_kv_heads")


def is_unread(config: ModelConfig, name: str, before: Any, length: int, *, trains: bool) -> bool:
    """Whether the field of that dotted name, which was `before`, does nothing in rows of `length`.

    Unless the model `trains`, neither its initialisation nor its dropout counts.
    """
    section, _, key = name.partition(".")
    if section == "model" and not _may_be_unread(config, key):
        return False
    config = dataclasses.replace(config, vocab_size=_VOCAB_SIZE, labels=())
    others = _with_other_values(config, section, key, before)
    try:
        return bool(others) and all(
            parameter_shapes(other, _VOCAB_SIZE) == parameter_shapes(config, _VOCAB_SIZE)
            and _program(other, length, trains) == _program(config, length, trains)
            for other in others
        )
    except (TformerError, NotImplementedError, ValueError):
        # The model's own errors show where it runs, and `jax.export` refuses `jax.debug.print`.
        return False


def _may_be_unread(config: ModelConfig, key: str) -> bool:
    attends = all(x.mixer == "attention" and not x.own_layer("mixer") for x in config.block_configs)
    if key in _OUTSIDE_LAYERS or (key in SLOTS and (attends or key != "attention")):
        return False
    is_of_some = key.startswith(_OF_POSITIONS) or (key.startswith(_OF_ATTENTION) and not attends)
    return is_of_some or bool(config.own_slots)


def _with_other_values(
    config: ModelConfig, section: str, key: str, before: Any
) -> list[ModelConfig]:
    """The valid configs that differ from this one in that field alone.

    An unset field may have stood for the very value that it has now, so others are tried instead.
    """
    holder = config if section == "model" else config.options
    value, found = getattr(holder, key), []
    if before is not None:
        values = [before]
    elif type(value) in (int, float):
        values = [2 * value, type(value)(value / 2)]
    else:
        values = ["none", "qkv"] if key == "attention_bias" else [None]
    for other in (each for each in values if each != value):
        try:
            changed = dataclasses.replace(holder, **{key: other})
            is_model = section == "model"
            found.append(changed if is_model else dataclasses.replace(config, options=changed))
        except ConfigError:
            continue
    return found


@functools.lru_cache(maxsize=4)
def _program(config: ModelConfig, length: int, trains: bool) -> str:
    """The text of all that the model computes, without any code whose result is not used."""
    tokens = jax.ShapeDtypeStruct((1, length), jnp.int32)

    def forward(params: Any, ids: jax.Array, key: jax.Array | None) -> Any:
        # Under `remat` the blocks are scanned, so a deep stack is traced as fast as a shallow one.
        call, text = Call(dropout_key=key, remat=True), Tokens(ids, ids)
        source = text if config.is_encoder_decoder else None
        return apply_model(params, config, text, source, call), call.aux if trains else None

    def computed(params: Any, ids: jax.Array, key: jax.Array) -> Any:
        if not trains:
            return forward(params, ids, None)
        outputs = (
            init_model(key, config),
            forward(params, ids, None),
            forward(params, ids, key[None]),
        )
        if not any(layer.update for layer in config.own_layers):
            return outputs

        def total(tallies: Tallies) -> jax.Array:
            return forward(with_tallies(params, tallies), ids, key[None])[0].sum()

        tallies = jax.grad(total)(empty_tallies(params, total))
        return outputs, updated_buffers(params, tallies)

    with jax.set_mesh(None):
        arguments = abstract_parameters(config), tokens, jax.random.key(0)
        # Unlike a program that is only lowered, an exported one holds its constants' values.
        text = jax.export.export(jax.jit(computed))(*arguments).mlir_module()
    return re.sub(
        r"loc\((#loc\d*|unknown|\"[^\"]*\")\)|(?m:^#loc.*\n)", "", text
    )  # Its source lines.
