"""The experiment with multi-head latent attention, against DeepSeek's layer in `transformers`."""

import re

import jax
import numpy as np
import pytest

import tformer
from tests.helpers import ROOT, assert_trees_close, normal, random_params, small_config

LATENT = dict(
    own_layers=tformer.load_experiment("latent_attention").model.own_layers,
    mixer="latent",
    positions="rotary",
    rotary_fraction=0.4,
    d_k=10,
    d_v=7,
)


def test_it_uses_public_names_only():
    text = (ROOT / "experiments" / "latent_attention.py").read_text()
    assert "from tformer" not in text and {*re.findall(r"tformer\.(\w+)", text)} <= {
        *tformer.__all__
    }


def test_its_cache_holds_only_the_latent_vector_and_one_key():
    config = small_config(**LATENT, encoder_layers=0, decoder_layers=1)
    cache = tformer.init_cache(random_params(tformer.init_model, config), config, 1, 50)
    assert sum(x.size for x in jax.tree.leaves(cache)) == 1 + 50 * (4 + 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "traits",
    [dict(encoder_layers=0, pattern=[{"window": 3}, {}]), dict(encoder_layers=1, decoder_layers=1)],
    ids=["window", "encoder"],
)
def test_it_keeps_the_contract(traits):
    assert tformer.check_contract(small_config(**LATENT, **traits)) is None


@pytest.mark.torch
def test_it_is_deepseeks_attention():
    import torch
    from transformers.models.deepseek_v3 import DeepseekV3Config
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    config, x = small_config(**LATENT, norm_epsilon=1e-6), normal(20, 2, 9, 16)
    params = random_params(tformer.init_block, config)
    _, seen = tformer.capture(tformer.block)(params, config, x, causal=True)

    sizes = dict(
        kv_lora_rank=4, q_lora_rank=None, qk_rope_head_dim=4, qk_nope_head_dim=6, v_head_dim=7
    )
    keys = DeepseekV3Config(
        hidden_size=16,
        num_attention_heads=2,
        num_key_value_heads=2,
        rope_interleave=False,
        attn_implementation="eager",
        **sizes,
    )
    theirs, own = deepseek.DeepseekV3Attention(keys, 0), params["self_attention"]
    turned_last = np.roll(own["query"]["kernel"].reshape(16, 2, 10), -4, -1).reshape(16, 20)
    tensors = {
        "q_proj": turned_last.T,
        "kv_a_proj_with_mqa": own["down"]["kernel"].T,
        "kv_a_layernorm": own["latent_norm"]["scale"],
        "kv_b_proj": own["up"]["kernel"].T,
        "o_proj": own["output"]["kernel"].T,
    }
    theirs.load_state_dict({f"{name}.weight": torch.tensor(w) for name, w in tensors.items()})
    angles = deepseek.DeepseekV3RotaryEmbedding(keys)(torch.tensor(x), torch.arange(9)[None])
    expected = theirs(torch.tensor(x), angles, torch.full((9, 9), -torch.inf).triu(1))[0]
    assert_trees_close(seen["self_attention/output"], expected.detach().numpy(), 1e-5)
