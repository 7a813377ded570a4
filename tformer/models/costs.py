"""What a training step costs: the sum of what each layer declares, or None if one does not."""

import collections
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from tformer.config.model import ModelConfig
from tformer.errors import InputError
from tformer.kernels.blockwise import BLOCK
from tformer.layers.block import BLOCKS, FEED_FORWARDS, MIXERS
from tformer.layers.call import Call
from tformer.layers.multi_head import multi_head_cost
from tformer.layers.norm import NORMS
from tformer.layers.positions import POSITIONS
from tformer.layers.sequence import for_sequence
from tformer.layers.slots import Cost, Workload, choose_layer, declared_cost, total_cost
from tformer.models.blocks import Blocks
from tformer.models.stack import STACKS

_TABLES = dict(
    block=BLOCKS, mixer=MIXERS, feed_forward=FEED_FORWARDS, norm=NORMS, positions=POSITIONS
)
_AROUND = 4.25  # The arrays that XLA keeps for a sub-layer's norm, residual sum and dropout.


def flops_per_token(config: ModelConfig, length: int, scored_share: float = 1) -> float | None:
    """The FLOPs of the matmuls, forward and backward, for each position in a row of `length`.

    A source counts as long as its target. Logits are formed for the `scored_share` of the tokens.
    Work that is done again to save memory does not count.
    """
    assert config.vocab_size
    workload = Workload(length, length)
    logits = 2 * config.d_model * config.vocab_size * scored_share, 0
    flops, _ = total_cost(logits, *_stack_costs(config, workload), *_block_costs(config, workload))
    return None if flops is None else 3 * flops


def activation_bytes(config: ModelConfig, workload: Workload, remat: bool) -> float | None:
    """The bytes of activations that a device keeps for the backward pass, for each position."""
    blocks = _block_costs(config, workload)  # One for each application.
    _, in_all = total_cost(*_stack_costs(config, workload), *blocks)
    if in_all is None:
        return None
    largest = max((kept or 0 for _, kept in blocks), default=0)
    at_work = 8 * BLOCK * workload.heads(config) * 4 * (workload.implementation == "blockwise")
    if remat:
        return len(blocks) * config.d_model * workload.itemsize + 1.1 * largest + at_work
    return in_all + largest / 4 + at_work


def inactive_parameters(config: ModelConfig) -> int:
    """How many parameters a token leaves unused, because they are another expert's."""
    depths = config.encoder_layers, config.decoder_layers
    blocks = [config.block_config(layer) for depth in depths for layer in range(depth)]
    return sum(
        choose_layer(each, slot, _TABLES[slot]).inactive(each)
        for each in blocks
        for slot in ("mixer", "feed_forward")
    )


def _block_costs(config: ModelConfig, workload: Workload) -> list[Cost]:
    period, cross = config.block_configs, config.is_encoder_decoder
    return [
        _block_cost(period[layer % len(period)], workload, causal, causal and cross)
        for causal in _stacks(config)
        for layer in _wiring(config, workload, causal)[0]
    ]


def _stacks(config: ModelConfig) -> dict[bool, int]:
    """The depth of each stack that the model has, by whether it is causal."""
    depths = {False: config.encoder_layers, True: config.decoder_layers}
    return {causal: depth for causal, depth in depths.items() if depth}


class _CountedBlocks(Blocks):
    """Blocks that compute nothing, and only count their applications."""

    def __call__(self, x: Any) -> Any:
        self.applied.update(self.layers)
        return x


@functools.lru_cache(maxsize=16)
def _wiring(config: ModelConfig, workload: Workload, causal: bool) -> tuple[list[int], Cost]:
    """The index of each block that a stack applies in training, and the stack layer's own cost.

    A stack of the user's own is traced to find out. Without a matmul, it need declare no cost.
    """
    depth, applied = _stacks(config)[causal], collections.Counter[int]()
    if not config.own_layer("stack"):
        return [*range(depth)], (0, 0)
    layer = choose_layer(config, "stack", STACKS)

    def run(key: jax.Array) -> Any:
        x = jnp.zeros((1, workload.length, config.d_model))
        call = for_sequence(Call(stack_input=x, dropout_key=key[None]), x.shape[:-1], causal=causal)
        blocks = _CountedBlocks(
            range(depth), (), None, list, lambda _: [], jnp.asarray, applied=applied
        )
        return layer.apply(layer.init(key, config), config, x, blocks, call)

    try:
        program = str(jax.make_jaxpr(run)(jax.random.key(0)))
    except InputError:  # It may need a side input, or a value that a block shares.
        return [], (None, None)
    is_free = not (layer.cost or "dot_general" in program or "conv_general" in program)
    return [*applied.elements()], (0, 0) if is_free else declared_cost(layer, config, workload)


def _block_cost(config: ModelConfig, workload: Workload, causal: bool, cross: bool) -> Cost:
    window = config.window and (config.window if causal else 2 * config.window - 1)
    keys = min(workload.keys, window or workload.keys)
    local = dataclasses.replace(workload, keys=keys, causal=causal)
    sublayers = [_cost("mixer", config, local), _cost("feed_forward", config, workload)]
    sublayers += [multi_head_cost(config, workload)] if cross else []
    around = [_cost("norm", config, workload), (0, _AROUND * config.d_model * workload.itemsize)]
    around += around[:1] if config.norm_placement == "sandwich" else []
    return total_cost(_cost("block", config, workload), *sublayers, *around * len(sublayers))


def _stack_costs(config: ModelConfig, workload: Workload) -> list[Cost]:
    """The costs of the layers that a stack has only once: its wiring, positions and outer norms."""
    norms = (config.norm_placement != "post") + config.embedding_norm
    once = [_cost(slot, config, workload) for slot in ["positions", *["norm"] * norms]]
    stacks = _stacks(config)
    return once * len(stacks) + [_wiring(config, workload, causal)[1] for causal in stacks]


def _cost(slot: str, config: ModelConfig, workload: Workload) -> Cost:
    return declared_cost(choose_layer(config, slot, _TABLES[slot]), config, workload)
