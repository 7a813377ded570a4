"""What a training step costs: the sum of what each layer declares, or None if one does not."""

import dataclasses

from tformer.config.model import ModelConfig
from tformer.kernels.blockwise import BLOCK
from tformer.layers.block import BLOCKS, FEED_FORWARDS, MIXERS
from tformer.layers.multi_head import multi_head_cost
from tformer.layers.norm import NORMS
from tformer.layers.positions import POSITIONS
from tformer.layers.slots import Cost, Workload, choose_layer, declared_cost, total_cost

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
    blocks = _block_costs(config, workload)
    _, in_all = total_cost(*_stack_costs(config, workload), *blocks)
    if in_all is None:
        return None
    largest = max(kept or 0 for _, kept in blocks)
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
        for causal, layers in ((False, config.encoder_layers), (True, config.decoder_layers))
        for layer in range(layers)
    ]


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
    """The costs of the layers that a stack has only once: its positions and its outer norms."""
    norms = (config.norm_placement != "post") + config.embedding_norm
    once = [_cost(slot, config, workload) for slot in ["positions", *["norm"] * norms]]
    return once * (1 + config.is_encoder_decoder)


def _cost(slot: str, config: ModelConfig, workload: Workload) -> Cost:
    return declared_cost(choose_layer(config, slot, _TABLES[slot]), config, workload)
