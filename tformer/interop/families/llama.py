"""Llama, and the models that share its code, such as SmolLM."""

from typing import Any

from tformer.config.model import ModelConfig
from tformer.interop.families.rotary import read_rotary, write_scaling
from tformer.interop.family import Classifier, Family, Values, attention, blocks


def with_defaults(**defaults: Any) -> dict[str, tuple[str, Any]]:
    """Llama's keys, for a family that has other defaults for some."""
    return {key: (field, defaults.get(key, usual)) for key, (field, usual) in LLAMA.keys.items()}


def read_attention(keys: Values, base: float = 10000.0) -> Values:
    """The fields for the width of the values and for RoPE, whose base defaults to `base`."""
    return {"d_v": keys["head_dim"]} | read_rotary(keys, keys.get("rope_theta", base))


def write_attention(config: ModelConfig) -> Values:
    """The keys for RoPE and for the heads, which not every config class can leave unset."""
    heads = {"head_dim": config.key_width, "num_key_value_heads": config.key_value_heads}
    return heads | {"rope_theta": config.rotary_base} | write_scaling(config)


def read_biases(keys: Values, others: bool = False) -> Values:
    """The fields for biases. `others` says whether the layers outside attention have them.

    The key `attention_bias` covers all four projections.
    """
    attends = bool(keys.get("attention_bias"))
    return {
        "bias": others,
        "attention_bias": None if attends == others else "qkvo" if attends else "none",
    }


def write_biases(config: ModelConfig) -> Values:
    """The key `attention_bias`: whether any projection of attention has a bias."""
    return {"attention_bias": bool(config.biased_projections)}


def _write_rest(config: ModelConfig) -> Values:
    return write_attention(config) | write_biases(config) | {"mlp_bias": config.bias}


LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    classifier=Classifier("Llama"),
    tokenizer_class="TokenizersBackend",
    traits=dict(
        encoder_layers=0,
        positions="rotary",
        norm="rms",
        norm_placement="pre",
        feed_forward="gated",
        bias=False,
        embedding_scale=1,
        dropout=0,
    ),
    keys={
        "vocab_size": ("vocab_size", 32000),
        "hidden_size": ("d_model", 4096),
        "intermediate_size": ("d_ff", 11008),
        "num_attention_heads": ("num_heads", 32),
        "num_key_value_heads": ("num_kv_heads", None),
        "head_dim": ("d_k", None),
        "num_hidden_layers": ("decoder_layers", 32),
        "max_position_embeddings": ("max_positions", 2048),
        "hidden_act": ("activation", "silu"),
        "rms_norm_eps": ("norm_epsilon", 1e-6),
        "attention_dropout": ("attention_dropout", 0.0),
        "tie_word_embeddings": ("tie_embeddings", False),
    },
    fixed={"rope_interleaved": False, "partial_rotary_factor": 1.0},
    token_ids={"bos_token_id": 1, "eos_token_id": 2},
    read_rest=lambda keys: read_attention(keys) | read_biases(keys, bool(keys.get("mlp_bias"))),
    write_rest=_write_rest,
    names={
        "embedding/tokens": "model.embed_tokens.weight",
        "embedding/output": "lm_head.weight",
        "decoder/final_norm": "model.norm",
        **blocks(
            "decoder",
            "model.layers",
            self_attention=attention("self_attn.{}_proj", "q k v o", "input_layernorm"),
            feed_forward={
                "gate": "mlp.gate_proj",
                "expand": "mlp.up_proj",
                "contract": "mlp.down_proj",
                "norm": "post_attention_layernorm",
            },
        ),
    },
    prefix="model.",
    skipped=r".*rotary_emb\.inv_freq|(score|qa_outputs)\..*",
)
