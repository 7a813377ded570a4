"""BART; Marian, which is the paper's model; and Pegasus, which is that with pre-norm."""

import dataclasses

from tformer.config.model import ModelConfig
from tformer.interop.family import Family, Values, attention, blocks


def _stack(stack: str) -> dict[str, str]:
    return {
        f"{stack}/positions": f"model.{stack}.embed_positions",
        f"{stack}/embedding_norm": f"model.{stack}.layernorm_embedding",
        f"{stack}/final_norm": f"model.{stack}.layer_norm",
        **blocks(
            stack,
            f"model.{stack}.layers",
            self_attention=attention("self_attn.{}_proj", "q k v out", "self_attn_layer_norm"),
            cross_attention=attention(
                "encoder_attn.{}_proj", "q k v out", "encoder_attn_layer_norm"
            ),
            feed_forward={"expand": "fc1", "contract": "fc2", "norm": "final_layer_norm"},
        ),
    }


def _write_rest(config: ModelConfig) -> Values:
    return {
        "scale_embedding": config.input_scale != 1,
        "forced_eos_token_id": None,
        "normalize_before": config.norm_placement == "pre",  # CTranslate2 reads these two.
        "normalize_embedding": config.embedding_norm,
    }


BART = Family(
    model_type="bart",
    architecture="BartForConditionalGeneration",
    traits=dict(positions="learned", embedding_norm=True, logit_bias=True),
    keys={
        "vocab_size": ("vocab_size", 50265),
        "d_model": ("d_model", 1024),
        "encoder_ffn_dim": ("d_ff", 4096),
        "decoder_ffn_dim": ("d_ff", 4096),
        "encoder_attention_heads": ("num_heads", 16),
        "decoder_attention_heads": ("num_heads", 16),
        "encoder_layers": ("encoder_layers", 12),
        "decoder_layers": ("decoder_layers", 12),
        "max_position_embeddings": ("max_positions", 1024),
        "activation_function": ("activation", "gelu"),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.0),
        "tie_word_embeddings": ("tie_embeddings", True),
    },
    fixed={},
    token_ids={"decoder_start_token_id": 2, "pad_token_id": 1, "eos_token_id": 2},
    read_rest=lambda keys: {"embedding_scale": None if keys.get("scale_embedding") else 1},
    write_rest=_write_rest,
    names={
        "embedding/tokens": "model.shared.weight",
        "embedding/output": "lm_head.weight",
        "embedding/bias": "final_logits_bias",
        **_stack("encoder") | _stack("decoder"),
    },
    prefix="model.",
    copies={
        "model.shared.weight": tuple(
            f"model.{x}.embed_tokens.weight" for x in ("encoder", "decoder")
        )
    },
    skipped=r"(en|de)coder\.version|(classification_head|qa_outputs)\..*",
    unused_positions=lambda keys: 2,
)
PEGASUS = dataclasses.replace(
    BART,
    model_type="pegasus",
    architecture="PegasusForConditionalGeneration",
    traits=dict(norm_placement="pre", logit_bias=True),
    token_ids={"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1},
    skipped=r"(en|de)coder\.embed_positions\.weight",
    unused_positions=lambda keys: 0,
    sines_first=True,
)
MARIAN = dataclasses.replace(
    PEGASUS,
    model_type="marian",
    architecture="MarianMTModel",
    traits=dict(logit_bias=True),
    keys=BART.keys | {"vocab_size": ("vocab_size", 58101)},
    fixed={"share_encoder_decoder_embeddings": True},
    token_ids={"decoder_start_token_id": 58100, "pad_token_id": 58100, "eos_token_id": 0},
)
