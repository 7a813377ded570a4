import jax
import numpy as np
import pytest

import tformer
from tests.helpers import assert_trees_close, normal, random_params, small_config

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:enable_nested_tensor")]


def as_state_dict(params):
    """Our tree, of weights or of gradients, under the names of `torch.nn.Transformer`."""
    params, state = jax.tree.map(np.asarray, params), {}

    def put(prefix, weight, bias):
        state[f"{prefix}weight"], state[f"{prefix}bias"] = weight, bias

    for name in ("encoder", "decoder"):
        if norm := params[name].get("final_norm"):
            put(f"{name}.norm.", norm["scale"], norm["bias"])
        for index in range(2):
            block = jax.tree.map(lambda leaf, index=index: leaf[index], params[name]["blocks"])
            layer = f"{name}.layers.{index}"
            attentions = {"self_attention": "self_attn", "cross_attention": "multihead_attn"}
            attentions = {ours: theirs for ours, theirs in attentions.items() if ours in block}
            for ours, theirs in attentions.items():
                *inputs, output = (block[ours][n] for n in ("query", "key", "value", "output"))
                weight = np.concatenate([each["kernel"].T for each in inputs])
                bias = np.concatenate([each["bias"] for each in inputs])
                put(f"{layer}.{theirs}.in_proj_", weight, bias)
                put(f"{layer}.{theirs}.out_proj.", output["kernel"].T, output["bias"])
            for number, part in enumerate(("expand", "contract"), 1):
                linear = block["feed_forward"][part]
                put(f"{layer}.linear{number}.", linear["kernel"].T, linear["bias"])
            for number, sublayer in enumerate([*attentions, "feed_forward"], 1):
                norm = block[f"{sublayer}_norm"]
                put(f"{layer}.norm{number}.", norm["scale"], norm["bias"])
    return state


@pytest.mark.parametrize("implementation", ["plain", "tuned"])
@pytest.mark.parametrize("placement", ["post", "pre"])
def test_logits_and_gradients_match_pytorch(placement, implementation):
    import torch

    config = small_config(norm_placement=placement)
    params = random_params(tformer.init_model, config)
    random = np.random.default_rng(0)
    tokens, source = random.integers(23, size=(3, 6)), random.integers(23, size=(3, 7))
    is_source = np.arange(7) < np.array([[7], [4], [1]])
    direction = normal(0, 3, 6, 23)

    def ours(params):
        logits = tformer.apply_model(
            params,
            config,
            tokens,
            source,
            source_segment_ids=is_source.astype(int),
            implementation=implementation,
        )
        return (logits * direction).sum(), logits

    gradients, logits = jax.jit(jax.grad(ours, has_aux=True))(params)

    peer = torch.nn.Transformer(
        16, 2, 2, 2, 24, dropout=0.0, batch_first=True, norm_first=placement == "pre"
    )
    if placement == "post":  # PyTorch adds a final norm here too; the paper does not.
        peer.encoder.norm = peer.decoder.norm = None
    peer.load_state_dict({name: torch.tensor(x) for name, x in as_state_dict(params).items()})
    table = torch.tensor(params["embedding"]["tokens"], requires_grad=True)

    def embed(ids):
        angles = torch.arange(ids.shape[1])[:, None] / 10000 ** (torch.arange(0, 16, 2) / 16)
        return table[ids] * 4 + torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

    padding = torch.tensor(~is_source)
    vectors = peer(
        embed(torch.tensor(source)),
        embed(torch.tensor(tokens)),
        tgt_mask=peer.generate_square_subsequent_mask(6),
        src_key_padding_mask=padding,
        memory_key_padding_mask=padding,
    )
    expected = vectors @ table.T
    (expected * torch.tensor(direction)).sum().backward()

    assert_trees_close(logits, expected.detach().numpy(), 1e-4)
    assert_trees_close(gradients["embedding"]["tokens"], table.grad.numpy(), 1e-4)
    theirs = {name: weight.grad.numpy() for name, weight in peer.named_parameters()}
    assert_trees_close(as_state_dict(gradients), theirs, 1e-4)
