"""Two ways to apply blocks that change no result: under `lax.scan`, and checkpointed."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tformer.config.model import ModelConfig
from tformer.kernels.hardware import hardware
from tformer.kernels.implementation import Implementation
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
# a scan compiles no faster. On a GPU, a scan also copies all that it keeps for the backward pass.
_MOST_UNROLLED, _MOST_UNROLLED_ON_GPU = 12, 32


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
    """Whether to scan the blocks. Taps and the KV cache go by each one's number, so they cannot."""
    _, call = period[0]
    gains = gains_by_scanning(depth, call.remat, shards("fsdp"))
    return gains and depth >= len(period) and call.tap is no_tap and call.cache is None


def gains_by_scanning(depth: int, remat: bool, fsdp: int) -> bool:
    """Unrolled, XLA keeps what `remat` computes again, and off a GPU the weights FSDP gathers."""
    if hardware().platform == "gpu":
        return depth > _MOST_UNROLLED_ON_GPU or remat
    return depth > _MOST_UNROLLED or remat or fsdp > 1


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


def scan_keeps_less(implementation: Implementation, remat: bool, split: int) -> bool:
    """Whether a scan keeps only the results of matmuls and of cuDNN, on a model `split` so often.

    Norms and activations are computed again. That does not pay where attention's kernel would run
    again too. Nor does it off a GPU, where XLA would move a split model's vectors for it.
    """
    may_pay = split == 1 or hardware().platform == "gpu"
    return implementation in ("tuned", "cudnn") and not remat and may_pay


def _keeping_less(run_period: Callable, call: Call) -> Callable:
    if not scan_keeps_less(call.implementation, call.remat, shards("fsdp", "tensor")):
        return run_period
    policies = jax.checkpoint_policies
    costly = policies.dots_saveable, policies.save_only_these_names(PRODUCT)

    def is_kept(primitive: Any, *inputs: Any, **details: Any) -> bool:
        is_cudnn = primitive.name.startswith("dot_product_attention")
        return is_cudnn or any(policy(primitive, *inputs, **details) for policy in costly)

    return jax.checkpoint(run_period, prevent_cse=False, policy=is_kept)
