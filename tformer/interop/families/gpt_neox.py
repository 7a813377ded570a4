"""GPT-NeoX and Pythia: parallel blocks, and RoPE on part of each head."""

import numpy as np

from tformer.config.model import ModelConfig
from tformer.interop.families.llama import read_biases, write_biases
from tformer.interop.families.rotary import read_rotary, write_scaling
from tformer.interop.family import Classifier, Family, Values, attention, blocks


def _read_rest(keys: Values) -> Values:
    return (
        read_rotary(keys, keys.get("rotary_emb_base", 10000.0), keys.get("rotary_pct", 0.25))
        | read_biases({"attention_bias": True} | keys, others=True)
        | {"block": "parallel" if keys.get("use_parallel_residual", True) else "sequential"}
    )


def _write_rest(config: ModelConfig) -> Values:
    return (
        write_scaling(config)
        | write_biases(config)
        | {
            "rotary_emb_base": config.rotary_base,
            "rotary_pct": config.rotary_fraction,
            "use_parallel_residual": config.block == "parallel",
        }
    )


def _fused(config: ModelConfig) -> list[np.ndarray]:
    """The indices of Q, K and V in the fused tensor, which holds all three head by head."""
    indices = np.arange(3 * config.d_model).reshape(config.num_heads, 3, -1)
    return [indices[:, part].ravel() for part in range(3)]


GPT_NEOX = Family(
    model_type="gpt_neox",
    architecture="GPTNeoXForCausalLM",
    classifier=Classifier("GPTNeoX"),
    tokenizer_class="GPTNeoXTokenizer",
    traits=dict(encoder_layers=0, positions="rotary", norm_placement="pre", embedding_scale=1),
    keys={
        "vocab_size": ("vocab_size", 50432),
        "hidden_size": ("d_model", 6144),
        "intermediate_size": ("d_ff", 24576),
        "num_attention_heads": ("num_heads", 64),
        "num_hidden_layers": ("decoder_layers", 44),
        "max_position_embeddings": ("max_positions", 2048),
        "hidden_act": ("activation", "gelu"),
        "layer_norm_eps": ("norm_epsilon", 1e-5),
        "hidden_dropout": ("dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
        "tie_word_embeddings": ("tie_embeddings", False),
    },
    fixed={"head_dim": None},
    token_ids={"bos_token_id": 0, "eos_token_id": 2},
    read_rest=_read_rest,
    write_rest=_write_rest,
    names={
        "embedding/tokens": "gpt_neox.embed_in.weight",
        "embedding/output": "embed_out.weight",
        "decoder/final_norm": "gpt_neox.final_layer_norm",
        **blocks(
            "decoder",
            "gpt_neox.layers",
            self_attention=attention(
                "attention.{}", "query_key_value " * 3 + "dense", "input_layernorm"
            ),
            feed_forward={
                "expand": "mlp.dense_h_to_4h",
                "contract": "mlp.dense_4h_to_h",
                "norm": "post_attention_layernorm",
            },
        ),
    },
    prefix="gpt_neox.",
    skipped=r"layers\.\d+\.attention\.(masked_)?bias|.*rotary_emb\.inv_freq|(score|classifier|qa_outputs)\..*",
    fused=_fused,
)
