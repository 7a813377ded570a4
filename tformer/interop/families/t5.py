"""T5, and Flan-T5, which has a gated feed-forward network and untied output embeddings."""

from tformer.config.model import ModelConfig
from tformer.interop.family import (
    Classifier,
    Family,
    Values,
    activation,
    attention,
    blocks,
    their_activation,
)


def _read_rest(keys: Values) -> Values:
    form = keys.get("feed_forward_proj", "relu")
    name = "gelu_new" if form == "gated-gelu" else form.removeprefix("gated-")
    is_scaled = keys.get("scale_decoder_outputs", keys["tie_word_embeddings"])
    return {
        "decoder_layers": keys.get("num_decoder_layers") or keys["num_layers"],
        "d_v": keys["d_kv"],
        "feed_forward": "gated" if keys.get("is_gated_act", form.startswith("gated-")) else "dense",
        "activation": activation("feed_forward_proj", keys.get("dense_act_fn", name)),
        "logit_scale": keys["d_model"] ** -0.5 if is_scaled else 1,
        "attention_dropout": keys["dropout_rate"],
    }


def _write_rest(config: ModelConfig) -> Values:
    name = their_activation(config)
    form = f"gated-{name}".removesuffix("_new") if config.feed_forward == "gated" else name
    depth = {"num_decoder_layers": config.decoder_layers}
    return depth | {"feed_forward_proj": form, "dense_act_fn": name}


def _stack(stack: str, last: int) -> dict[str, str]:
    dense = f"layer.{last}.DenseReluDense"
    return {
        f"{stack}/positions": f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{stack}/final_norm": f"{stack}.final_layer_norm",
        **blocks(
            stack,
            f"{stack}.block",
            self_attention=attention("layer.0.SelfAttention.{}", "q k v o", "layer.0.layer_norm"),
            cross_attention=attention(
                "layer.1.EncDecAttention.{}", "q k v o", "layer.1.layer_norm"
            ),
            feed_forward={
                "gate": f"{dense}.wi_0",
                "expand": f"{dense}.wi",
                "gated_expand": f"{dense}.wi_1",
                "contract": f"{dense}.wo",
                "norm": f"layer.{last}.layer_norm",
            },
        ),
    }


T5 = Family(
    model_type="t5",
    architecture="T5ForConditionalGeneration",
    any_head_count=True,
    classifier=Classifier(
        "T5", "classification_head.out_proj", "classification_head.dense", "tanh", "transformer."
    ),
    tokenizer_class="T5Tokenizer",
    traits=dict(
        positions="relative",
        norm="rms",
        norm_placement="pre",
        bias=False,
        embedding_scale=1,
        attention_scale=1,
    ),
    keys={
        "vocab_size": ("vocab_size", 32128),
        "d_model": ("d_model", 512),
        "d_ff": ("d_ff", 2048),
        "d_kv": ("d_k", 64),
        "num_heads": ("num_heads", 8),
        "num_layers": ("encoder_layers", 6),
        "relative_attention_num_buckets": ("relative_buckets", 32),
        "relative_attention_max_distance": ("relative_distance", 128),
        "layer_norm_epsilon": ("norm_epsilon", 1e-6),
        "dropout_rate": ("dropout", 0.1),
        "tie_word_embeddings": ("tie_embeddings", True),
    },
    aliases={
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    },
    fixed={},
    token_ids={"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1},
    read_rest=_read_rest,
    write_rest=_write_rest,
    names={"embedding/tokens": "shared.weight", "embedding/output": "lm_head.weight"}
    | _stack("encoder", 1)
    | _stack("decoder", 2),
    prefix="transformer.",
    copies={"shared.weight": ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")},
    skipped=r".*EncDecAttention\.relative_attention_bias.*|(classification_head|qa_outputs)\..*",
)
