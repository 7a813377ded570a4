"""Gemma 3's text model: sandwich norms, and local and global blocks with a RoPE for each."""

import dataclasses

from tformer.config.model import ModelConfig
from tformer.interop.families.llama import (
    LLAMA,
    read_biases,
    with_defaults,
    write_biases,
)
from tformer.interop.families.qwen import QK_NORMS
from tformer.interop.families.rotary import read_rotary, write_scaling
from tformer.interop.family import (
    Classifier,
    Values,
    blocks,
    decoder_blocks,
    is_sliding,
    write_windows,
)


def _read_rest(keys: Values) -> Values:
    return read_biases(keys) | {
        "d_v": keys["head_dim"],
        "attention_scale": keys.get("query_pre_attn_scalar", 256) ** -0.5,
    }


def _read_block(keys: Values, layer: int) -> Values:
    ropes, period = keys.get("rope_parameters") or {}, keys.get("sliding_window_pattern", 6)
    if is_sliding(keys, layer, by_default=(layer + 1) % period > 0):
        rope, base = ropes.get("sliding_attention"), keys.get("rope_local_base_freq", 1e4)
        return read_rotary({"rope_parameters": rope}, base) | {
            "window": keys.get("sliding_window", 4096)
        }
    rope = (ropes.get("full_attention") or {"rope_type": "default"}) | (
        keys.get("rope_scaling") or {}
    )
    return read_rotary({"rope_parameters": rope}, keys.get("rope_theta", 1e6))


def _write_rest(config: ModelConfig) -> Values:
    kinds, windows = (
        {bool(each.window): each for each in decoder_blocks(config)},
        write_windows(config),
    )
    return (
        write_biases(config)
        | write_scaling(kinds.get(False, config))
        | windows
        | {
            # Gemma's config cannot leave the window unset.
            "sliding_window": windows["sliding_window"] or config.max_positions,
            "head_dim": config.key_width,
            "num_key_value_heads": config.key_value_heads,
            "query_pre_attn_scalar": max(1, round(config.score_scale**-2)),
            "rope_theta": kinds.get(False, config).rotary_base,
            "rope_local_base_freq": kinds.get(True, config).rotary_base,
        }
    )


_KEYS = with_defaults(
    vocab_size=262208,
    hidden_size=2304,
    intermediate_size=9216,
    num_hidden_layers=26,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=256,
    max_position_embeddings=131072,
    tie_word_embeddings=True,
)
GEMMA3_TEXT = dataclasses.replace(
    LLAMA,
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    classifier=Classifier("Gemma3Text"),
    tokenizer_class="GemmaTokenizer",
    traits=LLAMA.traits | dict(norm_placement="sandwich", qk_norm=True, embedding_scale=None),
    keys={key: each for key, each in _KEYS.items() if key != "hidden_act"}
    | {
        "hidden_activation": ("activation", "gelu_pytorch_tanh"),
        "final_logit_softcapping": ("logit_cap", None),
    },
    fixed=LLAMA.fixed | {"attn_logit_softcapping": None, "use_bidirectional_attention": False},
    token_ids={"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2},
    read_rest=_read_rest,
    read_block=_read_block,
    write_rest=_write_rest,
    names=LLAMA.names
    | blocks(
        "decoder",
        "model.layers",
        self_attention=QK_NORMS | {"output_norm": "post_attention_layernorm"},
        feed_forward={
            "norm": "pre_feedforward_layernorm",
            "output_norm": "post_feedforward_layernorm",
        },
    ),
    scale_offset=1,
)
