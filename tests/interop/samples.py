"""Small models with random weights, from configs that each family can express."""

import dataclasses

import tformer
from tests.helpers import MODERN, random_model

DECODER = dict(encoder_layers=0, norm_placement="pre")
ENCODER = dict(decoder_layers=0, positions="learned", embedding_norm=True, output_transform=True)
RELATIVE = dict(positions="relative", norm="rms", norm_placement="pre", bias=False, d_k=6, d_v=6)
LLAMA = DECODER | MODERN | dict(qk_norm=False)

EXPORTS = {
    "gpt2": DECODER | dict(positions="learned", activation="gelu_tanh"),
    "gpt2 from sinusoids": DECODER | dict(bias=False, num_kv_heads=1, mup_base_width=4),
    "llama": LLAMA | dict(d_k=6, d_v=6),
    "llama stretched": LLAMA | dict(rotary_stretch=8, rotary_ramp=(10, 70), tie_embeddings=True),
    "t5": RELATIVE,
    "t5 gated": RELATIVE | dict(feed_forward="gated", activation="gelu", tie_embeddings=False),
    "bart": dict(positions="learned", embedding_norm=True, logit_bias=True, embedding_scale=2),
    "marian": {},
    "marian untied": dict(tie_embeddings=False, activation="silu", bias=False),
    "pegasus": dict(norm_placement="pre", decoder_layers=1),
    "bert": ENCODER | dict(activation="gelu"),
    "gpt_neox": DECODER | dict(positions="rotary", rotary_fraction=0.5, block="parallel"),
    "mistral": LLAMA | dict(window=4),
    "mixtral": LLAMA | dict(feed_forward="experts", num_experts=3, normalize_routing=True),
    "qwen2": LLAMA | dict(attention_bias="qkv", pattern=[{"window": 4}, {}]),
    "qwen3": DECODER | MODERN | dict(pattern=[{"attention_scale": 0.9}, {}]),
    "qwen3_moe": DECODER | MODERN | dict(pattern=[{"feed_forward": "experts", "d_ff": 8}, {}]),
    "gemma3_text": DECODER
    | MODERN
    | dict(norm_placement="sandwich", logit_cap=4, pattern=[{"window": 4, "rotary_base": 50}, {}]),
}


def sample(name, tokenizer):
    model = random_model(tokenizer, **EXPORTS[name])
    return dataclasses.replace(model, decode=tformer.DecodeConfig(beam_size=1))
