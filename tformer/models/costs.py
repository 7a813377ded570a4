"""What a training step costs, from the config alone."""

import math

from tformer.config.model import ModelConfig
from tformer.kernels.blockwise import BLOCK
from tformer.kernels.implementation import Implementation


def flops_per_token(config: ModelConfig, length: int, mask_rate: float) -> float:
    """Of the matmuls, forward and backward, for each position in a row of `length` tokens.

    A source counts as long as its target, and attention as unmasked (Chowdhery et al., 2022).
    Work that is done again to save memory does not count.
    """
    assert config.vocab_size
    head = config.key_width + config.value_width
    projections = config.d_model * (config.num_heads + config.key_value_heads) * head
    attention = projections + length * config.num_heads * head
    feed_forward = (3 if config.feed_forward == "gated" else 2) * config.d_model * config.d_ff
    blocks = config.encoder_layers + config.decoder_layers
    attentions = blocks + config.is_encoder_decoder * config.decoder_layers
    logits = config.d_model * config.vocab_size * (1 if config.decoder_layers else mask_rate)
    return 6 * (attentions * attention + blocks * feed_forward + logits)


def activation_bytes(
    config: ModelConfig, length: int, width: int, tensor: int, path: Implementation, remat: bool
) -> float:
    """What a device keeps for the backward pass, for each position; `width` is an element's bytes.

    The counts of arrays were read from the buffers of XLA's CPU compiler.
    """
    head = config.key_width + config.value_width
    heads = config.num_heads / math.gcd(config.num_heads, tensor)
    # The softmax is in float32 whatever the width. Blockwise attention copies keys and values.
    weights = {"blockwise": 3 * head * width, "cudnn": length / heads * width, "splash": 0}
    attention = heads * (2 * head * width + weights.get(path, length * (8 + width)))
    hidden = (2.25 if config.activation == "relu" else 3.25) + 2 * (config.feed_forward == "gated")
    around = 4.25 * config.d_model * width  # A sub-layer's norm, residual and dropout.
    encoder = attention + hidden * config.d_ff / tensor * width + 2 * around
    decoder = encoder + config.is_encoder_decoder * (attention + around)
    blocks = config.encoder_layers + config.decoder_layers
    largest = decoder if config.decoder_layers else encoder
    at_work = 8 * BLOCK * heads * 4 if path == "blockwise" else 0
    if remat:
        return blocks * config.d_model * width + 1.1 * largest + at_work
    return config.encoder_layers * encoder + config.decoder_layers * decoder + largest / 4 + at_work
