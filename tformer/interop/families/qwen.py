"""Qwen2, with biases on Q, K and V; Qwen3, with QK-norm; and Qwen3 with experts."""

import dataclasses

from tformer.config.model import ModelConfig
from tformer.interop.families.llama import (
    LLAMA,
    read_attention,
    read_biases,
    with_defaults,
    write_attention,
    write_biases,
)
from tformer.interop.families.mistral import read_balance_loss, write_experts
from tformer.interop.family import (
    Classifier,
    Values,
    blocks,
    decoder_blocks,
    is_sliding,
    write_windows,
)


def _window(keys: Values) -> int | None:
    return keys.get("sliding_window", 4096) if keys.get("use_sliding_window") else None


def _read_block(keys: Values, layer: int) -> Values:
    slides = is_sliding(keys, layer, by_default=layer >= keys.get("max_window_layers", 28))
    return {"window": _window(keys) if slides else None}


def _write_rest(config: ModelConfig) -> Values:
    windows = write_windows(config)
    return (
        write_attention(config) | windows | {"use_sliding_window": bool(windows["sliding_window"])}
    )


def _read_sparse_block(keys: Values, layer: int) -> Values:
    is_due = (layer + 1) % keys.get("decoder_sparse_step", 1) == 0
    experts = keys.get("num_local_experts", 128)
    if not (is_due and experts) or layer in (keys.get("mlp_only_layers") or ()):
        return {"window": _window(keys)}
    return {
        "window": _window(keys),
        "feed_forward": "experts",
        "d_ff": keys.get("moe_intermediate_size", 768),
        "num_experts": experts,
        "active_experts": keys.get("num_experts_per_tok", 8),
    }


def _read_sparse_rest(keys: Values) -> Values:
    fields = read_attention(keys) | read_biases(keys)
    if not any(
        "num_experts" in _read_sparse_block(keys, x) for x in range(keys["num_hidden_layers"])
    ):
        return fields
    balance = read_balance_loss({"num_experts_per_tok": 8} | keys)
    return fields | balance | {"normalize_routing": keys.get("norm_topk_prob", False)}


def _write_sparse_rest(config: ModelConfig) -> Values:
    each = decoder_blocks(config)
    dense = [layer for layer, block in enumerate(each) if block.feed_forward != "experts"]
    sparse = next((block for block in each if block.feed_forward == "experts"), config)
    return (
        write_attention(config)
        | write_biases(config)
        | write_experts(sparse)
        | {
            "sliding_window": each[0].window,
            "use_sliding_window": bool(each[0].window),
            "mlp_only_layers": dense,
            "intermediate_size": each[min(dense, default=0)].d_ff,
            "moe_intermediate_size": sparse.d_ff,
            "num_experts": sparse.expert_count,
            "norm_topk_prob": config.normalize_routing,
        }
    )


_SIZES = dict(
    vocab_size=151936,
    intermediate_size=22016,
    num_key_value_heads=32,
    max_position_embeddings=32768,
)
_SPARSE_SIZES = dict(
    hidden_size=2048, intermediate_size=6144, num_hidden_layers=24, num_key_value_heads=4
)
QK_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}

QWEN2 = dataclasses.replace(
    LLAMA,
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    classifier=Classifier("Qwen2"),
    tokenizer_class="Qwen2Tokenizer",
    overrules_tokenizer_class=True,
    traits=LLAMA.traits | dict(attention_bias="qkv"),
    keys=with_defaults(**_SIZES),
    token_ids={},
    read_rest=read_attention,
    read_block=_read_block,
    write_rest=_write_rest,
    any_head_count=True,
)
QWEN3 = dataclasses.replace(
    QWEN2,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    classifier=Classifier("Qwen3"),
    overrules_tokenizer_class=False,
    traits=LLAMA.traits | dict(qk_norm=True),
    keys=with_defaults(**_SIZES, head_dim=128),
    read_rest=lambda keys: read_attention(keys) | read_biases(keys),
    write_rest=lambda config: _write_rest(config) | write_biases(config),
    names=LLAMA.names | blocks("decoder", "model.layers", self_attention=QK_NORMS),
)
QWEN3_MOE = dataclasses.replace(
    QWEN3,
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    classifier=Classifier("Qwen3Moe"),
    keys=with_defaults(**_SIZES | _SPARSE_SIZES),
    aliases={"num_experts": "num_local_experts"},
    read_rest=_read_sparse_rest,
    read_block=_read_sparse_block,
    write_rest=_write_sparse_rest,
    names=QWEN3.names
    | blocks(
        "decoder",
        "model.layers",
        feed_forward={
            "router": "mlp.gate",
            "experts_gate": "mlp.experts.{}.gate_proj",
            "experts_expand": "mlp.experts.{}.up_proj",
            "experts_contract": "mlp.experts.{}.down_proj",
        },
    ),
)
