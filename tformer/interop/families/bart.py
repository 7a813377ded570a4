"""BART; Marian, which is the paper's model; and Pegasus, which is Marian with pre-norm."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from tformer.config.model import ModelConfig
from tformer.interop.family import Classifier, Family, Flat, Values, attention, blocks
from tformer.layers.positions import sinusoidal_positions

_NEVER = -1e4  # The logit bias of a token that must never be predicted.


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


def _sinusoids(config: ModelConfig) -> Flat:
    """The tables of positions that Marian and Pegasus store: all sines, then all cosines."""
    waves = np.asarray(sinusoidal_positions(jnp.arange(config.max_positions), config.d_model))
    table = np.ascontiguousarray(np.hstack([waves[:, ::2], waves[:, 1::2]]), np.float32)
    return {f"model.{stack}.embed_positions.weight": table for stack in ("encoder", "decoder")}


def _starting_from_zero(params: Flat, config: ModelConfig, start: int) -> tuple[Flat, ModelConfig]:
    """Rewrites the parameters so that the start token's embedding is zero, as Marian needs.

    Marian's decoder starts from a zero vector, and CTranslate2 drops the table's last row. So the
    start token's vector is subtracted from every row, and the first self-attentions' biases add it
    back. That shifts all logits of a position equally. Unless that token is last, a row is added.
    """
    params, shift = dict(params), params["embedding/tokens"][start]
    params["embedding/tokens"] = params["embedding/tokens"] - shift
    for first in (f"{stack}/blocks/self_attention" for stack in ("encoder", "decoder")):
        params[f"{first}/output/bias"][0] += config.input_scale * shift
        for name in ("query", "key", "value"):
            kernel = params[f"{first}/{name}/kernel"][0]
            params[f"{first}/{name}/bias"][0] += config.input_scale * shift @ kernel
    if start + 1 == (size := len(params["embedding/tokens"])):
        return params, config
    for path in (path for path in params if path.startswith("embedding/")):
        last = np.full_like(params[path][:1], _NEVER if path.endswith("bias") else 0)
        params[path] = np.concatenate([params[path], last])
    return params, dataclasses.replace(config, vocab_size=size + 1)


BART = Family(
    model_type="bart",
    architecture="BartForConditionalGeneration",
    classifier=Classifier(
        "Bart", "classification_head.out_proj", "classification_head.dense", "tanh"
    ),
    tokenizer_class="RobertaTokenizer",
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
    aliases={
        "hidden_size": "d_model",
        "num_attention_heads": "encoder_attention_heads",
        "num_hidden_layers": "encoder_layers",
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
    optional_rows=("final_logits_bias",),
    unused_positions=lambda keys: 2,
)
PEGASUS = dataclasses.replace(
    BART,
    model_type="pegasus",
    architecture="PegasusForConditionalGeneration",
    classifier=None,
    tokenizer_class="PegasusTokenizer",
    traits=dict(norm_placement="pre", logit_bias=True),
    token_ids={"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1},
    skipped=r"(en|de)coder\.embed_positions\.weight",
    unused_positions=lambda keys: 0,
    sines_first=True,
    computed=_sinusoids,
    pads_with_start=True,
)
MARIAN = dataclasses.replace(
    PEGASUS,
    model_type="marian",
    architecture="MarianMTModel",
    tokenizer_class="MarianTokenizer",
    traits=dict(logit_bias=True),
    keys=BART.keys | {"vocab_size": ("vocab_size", 58101)},
    fixed={"share_encoder_decoder_embeddings": True},
    token_ids={"decoder_start_token_id": 58100, "pad_token_id": 58100, "eos_token_id": 0},
    adapt=_starting_from_zero,
    pads_with_start=False,
)
