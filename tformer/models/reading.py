"""Whether a model's layers read a field of its config, which shows in the program that they make.

If another value gives the same program, a flag that sets the field would do nothing. That holds for
layers of the user's own too, which declare nothing of what they read.
"""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tformer.config.model import SLOTS, ModelConfig
from tformer.errors import ConfigError
from tformer.layers.buffers import Tallies, empty_tallies, updated_buffers, with_tallies
from tformer.layers.call import Call
from tformer.models.parameters import abstract_parameters, parameter_shapes
from tformer.models.tokens import Tokens
from tformer.models.transformer import apply_model, init_model

_VOCAB_SIZE = 29
_SOURCE_LINES = re.compile(r'loc\((#loc\d*|unknown|"[^"]*")\)|^#loc.*\n', re.MULTILINE)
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
    parts = (_forward, _training, _backward) if trains else (_forward,)
    try:
        return bool(others) and all(
            parameter_shapes(other, _VOCAB_SIZE) == parameter_shapes(config, _VOCAB_SIZE)
            and all(_program(x, other, length) == _program(x, config, length) for x in parts)
            for other in others
        )
    except Exception:  # The model's own errors show where it runs, and then say more.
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


def _forward(config: ModelConfig, params: Any, ids: jax.Array, key: jax.Array) -> Any:
    return _outputs(config, params, ids, None)[0]


def _training(config: ModelConfig, params: Any, ids: jax.Array, key: jax.Array) -> Any:
    added_in_validation = _outputs(config, params, ids, None)[1]
    return init_model(key, config), added_in_validation, _outputs(config, params, ids, key)


def _backward(config: ModelConfig, params: Any, ids: jax.Array, key: jax.Array) -> Any:
    """The gradient and the new buffers, for which alone a user's layer may read a field."""
    if not config.own_slots:
        return None

    def total(params: Any, tallies: Tallies) -> jax.Array:
        logits, aux = _outputs(config, with_tallies(params, tallies), ids, key)
        return logits.sum() + sum(aux.losses.values())

    tallies = empty_tallies(params, functools.partial(total, params))
    gradient, tallies = jax.grad(total, (0, 1), allow_int=True)(params, tallies)
    floats = [x for x in jax.tree.leaves(gradient) if x.dtype != jax.dtypes.float0]
    return floats, updated_buffers(params, tallies)


def _outputs(config: ModelConfig, params: Any, ids: jax.Array, key: jax.Array | None) -> Any:
    # Under `remat` the blocks are scanned, so a deep stack is traced as fast as a shallow one.
    call, text = Call(dropout_key=None if key is None else key[None], remat=True), Tokens(ids, ids)
    source = text if config.is_encoder_decoder else None
    return apply_model(params, config, text, source, call), call.aux


@functools.lru_cache(maxsize=8)
def _program(part: Callable, config: ModelConfig, length: int) -> str:
    """The text of all that a part computes, without any code whose result is not used."""
    tokens = jax.ShapeDtypeStruct((1, length), jnp.int32)
    with jax.set_mesh(None):
        arguments = abstract_parameters(config), tokens, jax.random.key(0)
        # Unlike a program that is only lowered, an exported one holds its constants' values.
        text = jax.export.export(jax.jit(functools.partial(part, config)))(*arguments).mlir_module()
    return _SOURCE_LINES.sub("", text)
