"""Text embeddings: one vector for each text, pooled from the vectors of its tokens."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Array, Float

from tformer.data.whole_texts import encode_whole
from tformer.errors import InputError
from tformer.inference.classifying import warn_of_cut_texts
from tformer.inference.ensemble import Member
from tformer.inference.predicting import at_targets
from tformer.interop.pooling import Pooling
from tformer.layers.norm import widened
from tformer.layers.taps import Tap

if TYPE_CHECKING:
    from tformer.inference.model import Model

# Pooling from [tokens, d_model] to [d_model], by its name in sentence-transformers.
_MODES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean": lambda x: x.mean(0),
    "cls": lambda x: x[0],
    "lasttoken": lambda x: x[-1],
    "max": lambda x: x.max(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x: np.average(x, 0, np.arange(1, len(x) + 1)),
}


def embed(
    model: "Model", pooling: Pooling, texts: Sequence[str], first: int = 0
) -> Float[np.ndarray, "texts features"]:
    """A vector for each text, by `pooling`. An encoder-decoder uses its encoder alone."""
    config = model.config
    if pooling.obstacle:
        raise InputError(f"this model cannot embed as its folder asks: {pooling.obstacle}")
    modes = pooling.modes or ("mean" if config.encoder_layers else "lasttoken",)
    for mode in (mode for mode in modes if mode not in _MODES):
        raise InputError(f"pooling must be one of {', '.join(_MODES)}, not {mode!r}")
    if config.is_encoder_decoder:
        model = dataclasses.replace(model, config=dataclasses.replace(config, decoder_layers=0))
    most = min(model.context, pooling.max_length or model.context)
    read = [model.as_read(pooling.prompt + text) for text in texts]
    rows = [[text.lower() if pooling.lower_case else text] for text in read]
    examples, cut = encode_whole(rows, model.config, model.tokenizer, most, first)
    warn_of_cut_texts(cut, most, first)
    examples = [each._replace(targets=[0] * len(each.tokens)) for each in examples]
    vectors = np.zeros((len(texts), len(modes) * config.d_model), np.float32)
    for index, [of_tokens] in at_targets(model, examples, _vector_head):
        vectors[index] = np.concatenate([_MODES[mode](of_tokens) for mode in modes])
    if pooling.normalize:
        vectors /= np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return vectors[:, : pooling.width]


def _vector_head(
    members: list[Member], vectors: list[Array], targets: Array, tap: Tap
) -> tuple[Array, ...]:
    """The `Head` that gives the first member's final hidden states."""
    return (widened(vectors[0]),)
