"""The same function under another config, for a family that has no field for some trait."""

from typing import Any

import numpy as np

from tformer.config.fields import cleaned_values
from tformer.config.model import ModelConfig
from tformer.interop.family import Flat
from tformer.layers.positions import sinusoidal_positions
from tformer.models.parameters import parameter_shapes

_FOLDED = ("embedding_scale", "attention_scale", "logit_scale", "mup_base_width", "num_kv_heads")
_UNSEEN = ("dropout", "attention_dropout", "max_positions", "rotary_ramp")  # Llama takes any ramp.


def obstacles(config: ModelConfig, target: ModelConfig) -> dict[str, Any]:
    """The target's values of the fields that `recast` cannot bridge."""
    ours, theirs = (
        cleaned_values(each, "model") | {"d_k": each.key_width, "d_v": each.value_width}
        for each in (config, target)
    )
    free = {*_FOLDED, *_UNSEEN, *(name for name in ("bias", "logit_bias") if theirs[name])}
    free |= {x for x in ours if x.startswith(("rotary", "relative")) and config.positions not in x}
    if config.positions in ("sinusoidal", "none") and target.positions == "learned":
        free.add("positions")
    return {name: x for name, x in theirs.items() if x != ours[name] and name not in free}


def recast(params: Flat, config: ModelConfig, target: ModelConfig) -> Flat:
    """Scales go into the weights, shared heads are repeated, and what is new is zero."""
    assert target.vocab_size
    inputs, outputs = (
        config.input_scale / target.input_scale,
        config.output_scale / target.output_scale,
    )
    if config.tie_embeddings:
        outputs, last = outputs / inputs, _last_norm(config)
    else:
        last = "embedding/output"
    found = {}
    for path, shape in parameter_shapes(target, target.vocab_size).items():
        x = np.array(params[path], np.float32) if path in params else np.zeros(shape, np.float32)
        if path.endswith("positions/table") and config.positions == "sinusoidal":
            x += np.asarray(sinusoidal_positions(np.arange(len(x)), config.d_model))  # type: ignore[arg-type]
            x /= target.input_scale
        elif path == "embedding/tokens" or (config.positions == "learned" and "positions" in path):
            x *= inputs
        elif "/query/" in path:
            x *= config.score_scale / target.score_scale
        elif path.startswith(last):
            x[-1 if "/blocks/" in path else ...] *= outputs
        elif x.shape != shape:
            heads = x.reshape(*x.shape[:-1], config.key_value_heads, -1)
            x = heads.repeat(shape[-1] // x.shape[-1], -2).reshape(shape)
        found[path] = x
    return found


def _last_norm(config: ModelConfig) -> str:
    stack = "decoder" if config.decoder_layers else "encoder"
    own = "final_norm" if config.norm_placement == "pre" else "blocks/feed_forward_norm"
    return "embedding/transform_norm" if config.output_transform else f"{stack}/{own}"
