"""N blocks, one after the other (section 3.1 of the paper)."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tformer.config.model import ModelConfig
from tformer.errors import InputError
from tformer.kernels.dropout import split_dropout_key
from tformer.kernels.matmul import PRODUCT
from tformer.kernels.mesh import shards
from tformer.layers.block import Vectors, block
from tformer.layers.call import Aux, Call
from tformer.layers.linear import Params
from tformer.layers.norm import init_norm, norm
from tformer.layers.positions import init_positions
from tformer.layers.sequence import encode_positions
from tformer.layers.taps import no_tap
from tformer.models.pattern import Blocks, init_blocks

# Unrolled blocks run faster, but each adds time and memory to the compilation. For a few blocks,
# a scan compiles no faster.
MOST_UNROLLED = 12


def init_stack(
    key: Array, config: ModelConfig, layers: int, *, cross_attention: bool = False
) -> Params:
    """Random parameters for `stack`. Its blocks share one tree, with a leading [layers] axis.

    >>> config = tformer.ModelConfig(d_model=16, d_ff=32, num_heads=2)
    >>> params = tformer.init_stack(jax.random.key(0), config, layers=2)
    >>> params["blocks"]["feed_forward"]["expand"]["kernel"].shape
    (2, 16, 32)
    """
    if layers < 1:
        raise InputError(f"a stack needs at least one layer, not {layers}")
    keys = jax.random.split(key, layers + 2)
    params = {"blocks": init_blocks(keys[:layers], config, cross_attention)}
    if positions := init_positions(keys[-2], config):
        params["positions"] = positions
    if config.norm_placement != "post":
        params["final_norm"] = init_norm(keys[-1], config)
    return params


def stack(params: Params, config: ModelConfig, x: Vectors, call: Call) -> Vectors:
    """Applies each block in turn, and with pre-norm a final norm."""
    x = call.tap("input", jnp.broadcast_to(x, (*call.shape, config.d_model)))
    # What a tap reads could not leave a block that is computed again.
    call = dataclasses.replace(call, stack_input=x, remat=call.remat and call.tap is no_tap)
    period = _calls_of_one_period(params, config, call)
    blocks = params["blocks"]  # For decoding they may have been unstacked once and for all.
    blocks = blocks if isinstance(blocks, list) else Blocks.of(blocks, config)
    depth = len(blocks) if isinstance(blocks, list) else blocks.depth
    keys = split_dropout_key(call.dropout_key, depth)

    first = 0
    if isinstance(blocks, Blocks) and depth >= len(period) and _scans(call, depth):
        first = depth - depth % len(period)
        whole_periods, blocks = blocks.split_periods()
        x = _scan_periods(whole_periods, period, x, keys[:first], call.aux)
    for layer, own in enumerate(blocks if isinstance(blocks, list) else blocks.unstack(), first):
        block_config, block_call = period[layer % len(period)]
        block_call = block_call.within(layer, layer=jnp.int32(layer), dropout_key=keys[layer])
        x = (_rematerialized_block if call.remat else block)(own, block_config, x, block_call)
    last = dataclasses.replace(call, layer=jnp.int32(depth))
    return call.tap("output", final_norm(params, config, x, last))


def final_norm(
    params: Params, config: ModelConfig, x: Float[Array, "... d_model"], call: Call
) -> Float[Array, "... d_model"]:
    """The norm after a pre-norm stack. Post-norm blocks end in a norm already, and need none."""
    if config.norm_placement == "post":
        return x
    return norm(params["final_norm"], config, x, call.within("final_norm", dropout_key=None))


def _calls_of_one_period(
    params: Params, config: ModelConfig, call: Call
) -> list[tuple[ModelConfig, Call]]:
    """The config and the call of each block in a pattern, which may have its own window or RoPE."""
    if not config.pattern:
        return [(config, call)]
    period = []
    for index, each in enumerate(config.block_configs):
        apart = call.within(f"pattern/{index}", aux=Aux())  # The stack has added any losses.
        _, own = encode_positions(params.get("positions", {}), each, apart)
        period.append((each, dataclasses.replace(own, path=call.path, tap=call.tap, aux=call.aux)))
    return period


def _scans(call: Call, depth: int) -> bool:
    """Whether to scan the blocks, and not to unroll them.

    Unrolled, XLA keeps alive what `remat` computes again, and the weights that FSDP gathers. But
    taps and the KV cache go by each block's number, which a scan does not know.
    """
    gains = depth > MOST_UNROLLED or call.remat or shards("fsdp") > 1
    return gains and call.tap is no_tap and call.cache is None


def _scan_periods(
    blocks: Blocks,
    period: Sequence[tuple[ModelConfig, Call]],
    x: Vectors,
    keys: list[Array | None],
    aux: Aux,
) -> Vectors:
    """Compiles one period of blocks, and runs it for each along the leading axis of `blocks`."""

    def run_period(x: Vectors, inputs: tuple[Blocks, Array, Array | None]) -> tuple[Vectors, Aux]:
        (blocks, layers, keys), added = inputs, Aux()
        for at, (own, (config, call)) in enumerate(zip(blocks.of_period(), period, strict=True)):
            key = None if keys is None else keys[at]
            call = dataclasses.replace(call, layer=layers[at], dropout_key=key, aux=added)
            x = (_rematerialized_block if call.remat else block)(own, config, x, call)
        return x, added

    layers = jnp.arange(len(keys), dtype=jnp.int32).reshape(-1, len(period))
    stacked = None if keys[0] is None else jnp.stack(keys)[layers]  # type: ignore[arg-type]
    x, added = jax.lax.scan(_keeping_less(run_period, period[0][1]), x, (blocks, layers, stacked))
    aux.add(jax.tree.map(lambda each: each.sum(0), added))
    return x


def _keeping_less(run_period: Callable, call: Call) -> Callable:
    """On the tuned path, a scan keeps only the results of matmuls for the backward pass.

    Norms and activations are computed again. That does not pay where attention's kernel would run
    again too, or where XLA would move the vectors of a split model between devices for it.
    """
    if call.remat or call.implementation != "tuned" or shards("fsdp", "tensor") > 1:
        return run_period
    policies = jax.checkpoint_policies
    policy = policies.save_from_both_policies(
        policies.dots_saveable, policies.save_only_these_names(PRODUCT)
    )
    return jax.checkpoint(run_period, prevent_cse=False, policy=policy)


def _rematerialized_block(params: Params, config: ModelConfig, x: Vectors, call: Call) -> Vectors:
    """`block`, of which only the input is kept: the backward pass computes the rest again."""

    @jax.checkpoint
    def run(params: Params, x: Vectors) -> tuple[Vectors, Aux]:
        own = dataclasses.replace(call, aux=Aux())  # What its layers add must leave as an output.
        return block(params, config, x, own), own.aux

    x, added = run(params, x)
    call.aux.add(added)
    return x
