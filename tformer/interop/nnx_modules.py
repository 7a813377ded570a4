"""The layers as Flax NNX modules. Each holds a parameter tree, and calls the pure function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from tformer.api.layers import block, multi_head_attention, stack
from tformer.api.model import apply_model
from tformer.config.model import ModelConfig
from tformer.errors import InputError
from tformer.layers.block import init_block
from tformer.layers.linear import Params
from tformer.layers.multi_head import init_multi_head_attention
from tformer.models.stack import init_stack
from tformer.models.transformer import init_model


class _Module(nnx.Module):
    """The base of the NNX modules. It starts from `params`, or else from random parameters.

    With `rngs`, dropout is on until `eval()`, as in Flax's own modules.
    """

    _init: Callable[..., Params]
    _apply: Callable[..., Array]

    def __init__(
        self,
        config: ModelConfig,
        *arguments: Any,
        rngs: nnx.Rngs | None = None,
        params: Params | None = None,
        **keywords: Any,
    ) -> None:
        if params is None:
            if rngs is None:
                raise InputError("pass rngs=nnx.Rngs(seed) for random parameters, or params=")
            params = type(self)._init(rngs.params(), config, *arguments, **keywords)
        self.config = config
        self.weights = nnx.data(jax.tree.map(lambda x: nnx.Param(jnp.asarray(x)), params))
        rate = max(config.dropout, config.attention_dropout) if rngs else 0.0
        self.dropout = nnx.Dropout(rate, rngs=rngs if rate else None)

    @property
    def params(self) -> Params:
        """The present parameters, as the pure functions take them."""
        return jax.tree.map(
            lambda x: x[...], self.weights, is_leaf=lambda x: isinstance(x, nnx.Variable)
        )

    def __call__(
        self, *arguments: Any, deterministic: bool | None = None, **keywords: Any
    ) -> Array:
        """Takes the function's arguments after `config`. `deterministic` overrules the mode."""
        deterministic = self.dropout.deterministic if deterministic is None else deterministic
        if self.dropout.rate and not deterministic and "dropout_key" not in keywords:
            keywords["dropout_key"] = self.dropout.rngs()
        return type(self)._apply(self.params, self.config, *arguments, **keywords)


class NNXMultiHeadAttention(_Module):
    """`multi_head_attention` as a Flax NNX module, made from `rngs`, `params` or both.

    >>> from flax import nnx
    >>> config = tformer.ModelConfig(d_model=16, d_ff=32, num_heads=2)
    >>> tformer.NNXMultiHeadAttention(config, rngs=nnx.Rngs(0))(jnp.ones((3, 16))).shape
    (3, 16)
    """

    _init, _apply = init_multi_head_attention, multi_head_attention


class NNXBlock(_Module):
    """`block` as a Flax NNX module. Like `init_block`, it takes `cross_attention=`.

    >>> from flax import nnx
    >>> config = tformer.ModelConfig(d_model=16, d_ff=32, num_heads=2)
    >>> tformer.NNXBlock(config, rngs=nnx.Rngs(0))(jnp.ones((3, 16)), causal=True).shape
    (3, 16)
    """

    _init, _apply = init_block, block


class NNXStack(_Module):
    """`stack` as a Flax NNX module. Like `init_stack`, it takes `layers` and `cross_attention=`.

    >>> from flax import nnx
    >>> config = tformer.ModelConfig(d_model=16, d_ff=32, num_heads=2)
    >>> tformer.NNXStack(config, 2, rngs=nnx.Rngs(0))(jnp.ones((3, 16))).shape
    (3, 16)
    """

    _init, _apply = init_stack, stack


class NNXModel(_Module):
    """`apply_model` as a Flax NNX module, from random weights or from a trained model's `params`.

    >>> model = tformer.load("runs/numbers")
    >>> module = tformer.NNXModel(model.config, params=model.params)
    >>> module(jnp.array([1]), source=jnp.array([5, 9])).shape == (1, model.config.vocab_size)
    True
    """

    _init, _apply = init_model, apply_model
