"""Two ways to apply blocks that change no result: under `lax.scan`, and checkpointed."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tformer.config.model import ModelConfig
from tformer.kernels.matmul import PRODUCT
from tformer.kernels.mesh import shards
from tformer.layers.block import block
from tformer.layers.call import Aux, Call
from tformer.layers.linear import Params
from tformer.layers.taps import no_tap
from tformer.models.pattern import BlockParams

Period = Sequence[tuple[ModelConfig, Call]]  # For each block in one period of `model.pattern`.
_Carry = tuple[Any, dict[str, Any]]  # The residual stream, and the values that blocks share.

# Unrolled blocks run faster, but each adds time and memory to the compilation. For a few blocks,
# a scan compiles no faster.
MOST_UNROLLED = 12


def apply_block(params: Params, config: ModelConfig, x: Any, call: Call) -> Any:
    """`block`. Under `remat` only its input is kept: the backward pass computes the rest again."""
    if not call.remat:
        return block(params, config, x, call)

    @jax.checkpoint
    def run(params: Params, x: Any) -> tuple[Any, Aux, dict[str, Any]]:
        # What its layers add and share must leave as outputs.
        own = dataclasses.replace(call, aux=Aux(), shared={**call.shared})
        return block(params, config, x, own), own.aux, own.shared

    x, added, shared = run(params, x)
    call.aux.add(added)
    call.shared.update(shared)
    return x


def scans(period: Period, depth: int) -> bool:
    """Whether to scan the blocks, and not to unroll them.

    Unrolled, XLA keeps alive what `remat` computes again, and the weights that FSDP gathers. But
    taps and the KV cache go by each block's number, which a scan does not know.
    """
    _, call = period[0]
    gains = depth > MOST_UNROLLED or call.remat or shards("fsdp") > 1
    return gains and depth >= len(period) and call.tap is no_tap and call.cache is None


def scan_periods(blocks: BlockParams, period: Period, x: Any, keys: list[Array | None]) -> Any:
    """Compiles one period of blocks, and runs it for each along the leading axis of `blocks`.

    A scan's carry cannot grow, so periods are unrolled for as long as they share new values.
    """

    def run_period(carry: _Carry, inputs: tuple) -> tuple[_Carry, Aux]:
        blocks, layers, keys = inputs
        x, shared, added = carry[0], {**carry[1]}, Aux()
        for at, (own, (config, call)) in enumerate(zip(blocks.of_period(), period, strict=True)):
            key = None if keys is None else keys[at]
            changes = {"layer": layers[at], "dropout_key": key, "aux": added, "shared": shared}
            x = apply_block(own, config, x, dataclasses.replace(call, **changes))
        return (x, shared), added

    config, call = period[0]
    layers = jnp.arange(len(keys), dtype=jnp.int32).reshape(-1, len(period))
    stacked = None if keys[0] is None else jnp.stack(keys)[layers]  # type: ignore[arg-type]
    carry, inputs = (x, {**call.shared}), (blocks, layers, stacked)
    for _ in range(len(layers)):
        if not config.own_layers or _keeps_shapes(run_period, carry, inputs):
            carry, added = jax.lax.scan(_keeping_less(run_period, call), carry, inputs)
            call.aux.add(jax.tree.map(lambda each: each.sum(0), added))
            break
        carry, added = run_period(carry, jax.tree.map(lambda each: each[0], inputs))
        call.aux.add(added)
        inputs = jax.tree.map(lambda each: each[1:], inputs)
    call.shared.update(carry[1])
    return carry[0]


def _keeps_shapes(run_period: Callable, carry: _Carry, inputs: tuple) -> bool:
    """Whether the next period leaves the carry with the arrays that it has."""

    def both() -> tuple[_Carry, _Carry]:
        return carry, run_period(carry, jax.tree.map(lambda each: each[0], inputs))[0]

    before, after = jax.tree.map(lambda x: f"{x.dtype}{x.shape}", jax.eval_shape(both))
    return before == after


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
