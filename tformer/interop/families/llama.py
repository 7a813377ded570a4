"""Llama, and the models that share its code, such as SmolLM."""

from tformer.config.model import ModelConfig
from tformer.errors import ConfigError
from tformer.interop.family import Family, Values, attention, blocks, unsupported


def _read_rotary(keys: Values) -> Values:
    key = "rope_scaling" if keys.get("rope_scaling") else "rope_parameters"
    rope = keys.get(key) or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in (known := ["default", "linear", "llama3"]):
        raise unsupported(f"{key}.rope_type", kind, known)
    if rope.get("partial_rotary_factor", 1) != 1:
        raise unsupported(f"{key}.partial_rotary_factor", rope["partial_rotary_factor"], [1])
    ends = ("high_freq_factor", "low_freq_factor") if kind == "llama3" else ()
    return {
        "rotary_base": rope.get("rope_theta", keys.get("rope_theta", 10000.0)),
        "rotary_stretch": 1 if kind == "default" else rope["factor"],
        "rotary_ramp": [rope["original_max_position_embeddings"] / rope[end] for end in ends],
    }


def _write_rotary(config: ModelConfig) -> Values:
    rope: Values = {"rope_type": "linear", "factor": config.rotary_stretch}
    if config.rotary_ramp:
        short, long = config.rotary_ramp
        length = round(long)
        rope |= {"rope_type": "llama3", "original_max_position_embeddings": length}
        rope |= {"low_freq_factor": length / long, "high_freq_factor": length / short}
    stretched = {} if config.rotary_stretch == 1 else {"rope_scaling": rope}
    return {"rope_theta": config.rotary_base} | stretched


def _write_rest(config: ModelConfig) -> Values:
    if config.d_model % config.num_heads:  # Its config class insists, even given a `head_dim`.
        # An export lists this after "llama needs".
        raise ConfigError("model.num_heads to divide model.d_model")
    return _write_rotary(config)


LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    tokenizer_class="TokenizersBackend",
    traits=dict(
        encoder_layers=0,
        positions="rotary",
        norm="rms",
        norm_placement="pre",
        feed_forward="gated",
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
        "attention_bias": ("bias", False),
        "mlp_bias": ("bias", False),
        "attention_dropout": ("attention_dropout", 0.0),
        "tie_word_embeddings": ("tie_embeddings", False),
    },
    fixed={"rope_interleaved": False, "partial_rotary_factor": 1.0},
    token_ids={"bos_token_id": 1, "eos_token_id": 2},
    read_rest=lambda keys: {"d_v": keys["head_dim"]} | _read_rotary(keys),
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
