"""GPT-2. Queries, keys and values stand side by side in one tensor."""

import numpy as np

from tformer.interop.family import Classifier, Family, attention, blocks

GPT2 = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    classifier=Classifier("GPT2"),
    tokenizer_class="GPT2Tokenizer",
    traits=dict(encoder_layers=0, positions="learned", norm_placement="pre", embedding_scale=1),
    keys={
        "vocab_size": ("vocab_size", 50257),
        "n_embd": ("d_model", 768),
        "n_head": ("num_heads", 12),
        "n_layer": ("decoder_layers", 12),
        "n_positions": ("max_positions", 1024),
        "activation_function": ("activation", "gelu_new"),
        "layer_norm_epsilon": ("norm_epsilon", 1e-5),
        "resid_pdrop": ("dropout", 0.1),
        "attn_pdrop": ("attention_dropout", 0.1),
        "tie_word_embeddings": ("tie_embeddings", True),
    },
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    fixed={"add_cross_attention": False, "scale_attn_by_inverse_layer_idx": False},
    token_ids={"bos_token_id": 50256, "eos_token_id": 50256},
    read_rest=lambda keys: {
        "d_ff": keys.get("n_inner") or 4 * keys["n_embd"],
        "attention_scale": None if keys.get("scale_attn_weights", True) else 1,
    },
    write_rest=lambda config: {"n_inner": config.d_ff, "embd_pdrop": config.dropout},
    names={
        "embedding/tokens": "transformer.wte.weight",
        "embedding/output": "lm_head.weight",
        "decoder/positions": "transformer.wpe",
        "decoder/final_norm": "transformer.ln_f",
        **blocks(
            "decoder",
            "transformer.h",
            self_attention=attention("attn.c_{}", "attn attn attn proj", "ln_1"),
            feed_forward={"expand": "mlp.c_fc", "contract": "mlp.c_proj", "norm": "ln_2"},
        ),
    },
    prefix="transformer.",
    skipped=r"h\.\d+\.attn\.(masked_)?bias|(score|classifier|multiple_choice_head|qa_outputs)\..*",
    transposed=False,
    fused=lambda config: np.split(np.arange(3 * config.d_model), 3),
)
