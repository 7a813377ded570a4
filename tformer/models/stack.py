"""N blocks, one after the other."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tformer.config.model import ModelConfig
from tformer.errors import InputError
from tformer.kernels.dropout import split_dropout_key
from tformer.kernels.implementation import Implementation
from tformer.kernels.mesh import shards
from tformer.layers.block import Sight, cached_block, init_block, project_memory
from tformer.layers.inputs import checked_vectors
from tformer.layers.linear import Params
from tformer.layers.masks import Visibility
from tformer.layers.norm import init_norm, norm
from tformer.layers.placing import count_positions, init_positions, place
from tformer.layers.slots import Call
from tformer.layers.taps import Tap, checks_its_tap, no_tap, under


def init_stack(
    key: Array, config: ModelConfig, layers: int, *, cross_attention: bool = False
) -> Params:
    """The blocks as one tree with a leading [layers] axis; any positions and final norm."""
    if layers < 1:
        raise InputError(f"a stack needs at least one layer, not {layers}")
    keys = jax.random.split(key, layers + 2)
    init_blocks = jax.vmap(lambda key: init_block(key, config, cross_attention=cross_attention))
    params = {"blocks": init_blocks(keys[:layers])}
    if positions := init_positions(keys[-2], config):
        params["positions"] = positions
    if config.norm_placement == "pre":
        params["final_norm"] = init_norm(keys[-1], config)
    return params


@checks_its_tap
def stack(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "... length d_model"],
    memory: Float[Array, "... memory_length d_model"] | None = None,
    *,
    causal: bool = False,
    segment_ids: Int[Array, "... length"] | None = None,
    memory_segment_ids: Int[Array, "... memory_length"] | None = None,
    mask: Bool[Array, "... length length"] | None = None,
    positions: Int[Array, "... length"] | None = None,
    dropout_key: Array | None = None,
    implementation: Implementation = "plain",
    remat: bool = False,
    tap: Tap = no_tap,
) -> Float[Array, "... length d_model"]:
    """Applies each block in turn; the arguments are those of `block`.

    With `remat` the backward pass computes each block again, and only their inputs are kept.
    A `tap` turns that off, because what it reads could not leave such a block.
    """
    x, memory = checked_vectors(config, x, memory, segment_ids, memory_segment_ids, mask)
    x, remat = tap("input", x), remat and tap is no_tap
    positions = count_positions(x.shape[-2], segment_ids, positions)
    sight = Sight(
        Visibility(causal, segment_ids, segment_ids, mask, config.window),
        Visibility(False, segment_ids, memory_segment_ids),
        place(params.get("positions", {}), config, positions, positions, causal),
    )

    def apply(index: int, x: Array, layer: tuple[Params, Array | None]) -> tuple[Array, None]:
        own, key = layer
        call = Call(
            layer=index,
            dropout_key=key,
            implementation=implementation,
            causal=causal,
            tap=under(index, tap),
        )
        offered = project_memory(own, config, memory, call)
        return cached_block(own, config, x, offered, sight, None, call)[0], None

    def block_at(index: int) -> Callable:
        one_block = functools.partial(apply, index)
        return jax.checkpoint(one_block) if remat else one_block

    count = len(jax.tree.leaves(params["blocks"])[0])
    keys = split_dropout_key(dropout_key, count)
    # Unrolled blocks are faster, but XLA then keeps recomputed values and gathered weights alive.
    # For a user's own layer or tap, the index must stay a Python number.
    if (remat or shards("fsdp") > 1) and not config.own_layers and tap is no_tap:
        stacked = None if dropout_key is None else jnp.stack(keys)  # type: ignore[arg-type]
        shape = jax.eval_shape(block_at(0), x, (unstack_blocks(params)[0], keys[0]))[0].shape
        x, _ = jax.lax.scan(block_at(0), jnp.broadcast_to(x, shape), (params["blocks"], stacked))
    else:
        for index, layer in enumerate(zip(unstack_blocks(params), keys, strict=True)):
            x, _ = block_at(index)(x, layer)
    return tap("output", final_norm(params, config, x, Call(layer=count, causal=causal)))


def unstack_blocks(params: Params) -> list[Params]:
    """Each block's own parameters."""
    # The gradient of `unstack` is one concatenation; that of indexing is a padded copy per layer.
    leaves, tree = jax.tree.flatten(params["blocks"])
    layers = zip(*map(jnp.unstack, leaves), strict=True)
    return [jax.tree.unflatten(tree, layer) for layer in layers]


def final_norm(
    params: Params, config: ModelConfig, x: Float[Array, "... d_model"], call: Call
) -> Float[Array, "... d_model"]:
    """Pre-norm blocks leave their sum unnormalised; post-norm blocks end in a norm already."""
    if ("final_norm" in params) != (config.norm_placement == "pre"):
        raise InputError(
            f"these parameters were not made for norm_placement={config.norm_placement}"
        )
    return norm(params["final_norm"], config, x, call) if "final_norm" in params else x
