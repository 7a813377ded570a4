"""Rewrites parameters so that another config computes the same function.

An export needs this where its family has no field for some trait of the model.
"""

from typing import Any

import numpy as np

from tformer.config.fields import cleaned_values
from tformer.config.model import ModelConfig
from tformer.interop.family import Flat
from tformer.layers.positions import sinusoidal_positions
from tformer.models.parameters import parameter_shapes, stacked_layers

# Fields that `recast` folds into the weights.
_FOLDED = ("embedding_scale", "attention_scale", "logit_scale", "mup_base_width", "num_kv_heads")
# Fields that change no logit of a trained model.
_INERT = ("dropout", "attention_dropout", "balance_loss", "zero_init_outputs", "max_positions")
# Fields of the head for token logits, which a classifier does not use.
_OF_TOKEN_LOGITS = ("output_transform", "logit_bias", "logit_cap", "tie_embeddings")


def obstacles(config: ModelConfig, target: ModelConfig) -> dict[str, Any]:
    """The fields in which `recast` cannot bridge the two configs, with the target's values."""
    layers = range(max(config.encoder_layers, config.decoder_layers))
    pairs = dict.fromkeys((config.block_config(at), target.block_config(at)) for at in layers)
    return {name: x for pair in pairs for name, x in _block_obstacles(*pair).items()}


def _block_obstacles(config: ModelConfig, target: ModelConfig) -> dict[str, Any]:
    """The `obstacles` between the configs of one block."""

    def values(block: ModelConfig) -> dict[str, Any]:
        widths = {"d_k": block.key_width, "d_v": block.value_width}
        experts = {"num_experts": block.expert_count, "active_experts": block.experts_per_token}
        return (
            cleaned_values(block, "model")
            | widths
            | experts
            | {"pooler": block.pooler_activation}
            | {"attention_bias": block.biased_projections or "none"}
        )

    ours, theirs = values(config), values(target)
    free = {*_FOLDED, *_INERT, *(name for name in ("bias", "logit_bias") if theirs[name])}
    free |= {x for x in ours if x.startswith(("rotary", "relative")) and config.positions not in x}
    free.update(_OF_TOKEN_LOGITS if config.labels else ("pooler", "multi_label"))
    if not config.token_types:
        free.add("token_types")
    if config.positions in ("sinusoidal", "none") and target.positions == "learned":
        free.add("positions")
    if target.key_value_heads % config.key_value_heads:  # Heads can be repeated, but not merged.
        free.remove("num_kv_heads")
    follows_bias = config.attention_bias is None and not target.bias  # Then `bias` is reported.
    if follows_bias or target.biased_projections.startswith(config.biased_projections):
        free.add("attention_bias")
    ramps = config.rotary_ramp, target.rotary_ramp  # The target's was rounded, as ratios.
    if config.rotary_stretch == 1 or len(ramps[0]) == len(ramps[1]) and np.allclose(*ramps):
        free.add("rotary_ramp")
    return {name: x for name, x in theirs.items() if x != ours[name] and name not in free}


def recast(params: Flat, config: ModelConfig, target: ModelConfig) -> Flat:
    """The parameters under which `target` computes what `config` does with `params`.

    Scales are folded into the weights, GQA's shared heads are repeated, and new parameters are
    zero.
    """
    assert target.vocab_size
    of_blocks = {
        (plain, layer): array
        for path, (plain, layers) in stacked_layers(config).items()
        for layer, array in zip(layers, np.asarray(params[path]), strict=True)
    }
    stacked, found = stacked_layers(target), {}
    for path, shape in parameter_shapes(target, target.vocab_size).items():
        found[path] = x = np.zeros(shape, np.float32)
        plain, layers = stacked.get(path, (path, []))
        for row, layer in zip(x, layers, strict=False):
            if (plain, layer) in of_blocks:
                blocks = config.block_config(layer), target.block_config(layer)
                row[...] = _recast_in_block(plain, of_blocks[plain, layer], row.shape, *blocks)
        if path in params and not layers:
            x[...] = params[path]
        _fold_outer_scales(plain, x, config, target)
    return found


def _recast_in_block(
    path: str, x: np.ndarray, shape: tuple[int, ...], config: ModelConfig, target: ModelConfig
) -> np.ndarray:
    """One block's parameter, recast: queries take up the attention scale, and KV heads repeat."""
    if ("/query_norm/" if config.qk_norm else "/query/") in path:
        return x.astype(np.float32) * (config.score_scale / target.score_scale)
    if x.shape == shape:
        return x
    heads = x.reshape(*x.shape[:-1], config.key_value_heads, -1)
    return heads.repeat(shape[-1] // x.shape[-1], -2).reshape(shape)


def _fold_outer_scales(path: str, x: np.ndarray, config: ModelConfig, target: ModelConfig) -> None:
    """Folds the embeddings' or the logits' scale into `x`, in place, if this parameter takes it.

    Where learned positions replace sinusoidal ones, it also fills their table.
    """
    inputs, outputs = (
        config.input_scale / target.input_scale,
        config.output_scale / target.output_scale,
    )
    if config.tie_embeddings:
        outputs, last = outputs / inputs, _last_norm(config)
    else:
        last = "embedding/output"
    if path.endswith("positions/table") and config.positions == "sinusoidal":
        x += np.asarray(sinusoidal_positions(np.arange(len(x)), config.d_model))  # type: ignore[arg-type]
        x /= target.input_scale
    elif path.endswith(("embedding/tokens", "/token_types")) or (
        config.positions == "learned" and "positions" in path
    ):
        x *= inputs
    elif path.startswith(last) and not config.labels:
        x[-1 if "/blocks/" in path else ...] *= outputs


def _last_norm(config: ModelConfig) -> str:
    """The path of the last norm before the logits."""
    stack = "decoder" if config.decoder_layers else "encoder"
    own = "final_norm" if config.norm_placement != "post" else "blocks/feed_forward_norm"
    return "embedding/transform_norm" if config.output_transform else f"{stack}/{own}"
