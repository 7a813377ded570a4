"""Mistral, which is Llama with a sliding window, and Mixtral, which adds experts."""

import dataclasses

from tformer.config.model import ModelConfig
from tformer.interop.families.llama import LLAMA, read_attention, with_defaults, write_attention
from tformer.interop.family import Classifier, Values, blocks


def read_balance_loss(keys: Values) -> Values:
    """The field `balance_loss`, converted from `router_aux_loss_coef`.

    Hugging Face's loss is a mean over the blocks, of loads that sum to k, the experts per token.
    tformer's is a sum over the blocks, of shares that sum to 1.
    """
    weight = keys.get("router_aux_loss_coef", 0.001) * keys["num_experts_per_tok"]
    return {"balance_loss": weight / keys["num_hidden_layers"]}


def write_experts(config: ModelConfig) -> Values:
    """The keys for the experts per token and for the weight of the load-balancing loss."""
    weight = config.balance_loss * config.decoder_layers / config.experts_per_token
    return {"num_experts_per_tok": config.experts_per_token, "router_aux_loss_coef": weight}


def _write_rest(config: ModelConfig) -> Values:
    return write_attention(config) | {"sliding_window": config.block_config(0).window}


_SIZES = dict(intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=131072)
MISTRAL = dataclasses.replace(
    LLAMA,
    model_type="mistral",
    architecture="MistralForCausalLM",
    classifier=Classifier("Mistral"),
    overrules_tokenizer_class=True,
    keys=with_defaults(**_SIZES),
    read_rest=read_attention,
    read_block=lambda keys, layer: {"window": keys.get("sliding_window", 4096)},
    write_rest=_write_rest,
    any_head_count=True,
)
MIXTRAL = dataclasses.replace(
    MISTRAL,
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    classifier=Classifier("Mixtral"),
    traits=LLAMA.traits | dict(feed_forward="experts", normalize_routing=True),
    keys=with_defaults(**_SIZES, rms_norm_eps=1e-5)
    | {"num_local_experts": ("num_experts", 8), "num_experts_per_tok": ("active_experts", 2)},
    aliases={"num_experts": "num_local_experts"},
    read_rest=lambda keys: read_attention(keys, 1e6) | read_balance_loss(keys),
    read_block=lambda keys, layer: {"window": keys.get("sliding_window")},
    write_rest=lambda config: (
        _write_rest(config) | write_experts(config) | {"num_local_experts": config.expert_count}
    ),
    names=LLAMA.names
    | blocks(
        "decoder",
        "model.layers",
        feed_forward={
            "router": "block_sparse_moe.gate",
            "gate": "block_sparse_moe.experts.{}.w1",
            "expand": "block_sparse_moe.experts.{}.w3",
            "contract": "block_sparse_moe.experts.{}.w2",
        },
    ),
)
