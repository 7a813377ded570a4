"""What a model makes of the targets of given examples, in one pass."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tformer.config.model import ModelConfig
from tformer.data.batches import Encoded, lay_out
from tformer.data.packing import pack
from tformer.devices.mesh import on_mesh_of_first_argument
from tformer.inference.bundle import ModelBundle
from tformer.inference.shapes import padded_length
from tformer.kernels.implementation import for_reading
from tformer.kernels.mesh import replicated
from tformer.layers.call import Call
from tformer.layers.embedding import to_logits
from tformer.layers.linear import Params
from tformer.layers.taps import Tap, no_tap
from tformer.models.packed import predicting_vectors

_BATCH_TOKENS = 1024  # For each device.
_EXAMPLES_AT_ONCE = 10_000


class Prediction(NamedTuple):
    """For each scored target of an example: its log-probability, and the most probable tokens."""

    targets: Int[np.ndarray, " targets"]
    log_probs: Float[np.ndarray, " targets"]
    best_log_probs: Float[np.ndarray, "targets count"]
    best_tokens: Int[np.ndarray, "targets count"]


def predict(
    params: Params,
    config: ModelConfig,
    examples: Sequence[Encoded],
    count: int = 0,
    tap: Tap = no_tap,
) -> list[Prediction]:
    """A prediction for each example, with the `count` best tokens. All batches have one shape.

    Under a `tap`, each example starts a row of its own, where the tap can find its positions.
    """
    lengths = np.array([[len(each.source), len(each.tokens)] for each in examples], int)
    length = padded_length(int(lengths.max(initial=1)), 64)
    # The sources have rows of their own only where an encoder reads them for a decoder.
    widths = length if config.is_encoder_decoder else 0, length
    rows = list(pack(lengths, widths)) if tap is no_tap else [[at] for at in range(len(examples))]
    size = 1 if len(rows) == 1 else max(1, _BATCH_TOKENS // length) * jax.device_count()
    found = {}
    for start in range(0, len(rows), size):
        chosen = rows[start : start + size]
        batch = lay_out(([examples[index] for index in row] for row in chosen), size, widths)
        arrays = batch["targets"], *jax.device_get(_predict(params, config, batch, count, tap))
        for row, members in enumerate(chosen):
            scored = batch["segment_ids"][row] * (batch["weights"][row] > 0)
            for segment, index in enumerate(members, 1):
                found[index] = Prediction(*(array[row, scored == segment] for array in arrays))
    return [found[index] for index in range(len(examples))]


def predict_texts(
    model: ModelBundle, texts: Sequence[Iterable[Encoded]], count: int = 0
) -> list[Prediction]:
    """One prediction for each text, which is given as the examples that score its tokens."""
    stream = ((index, example) for index, examples in enumerate(texts) for example in examples)
    found: list[list[Prediction]] = [[] for _ in texts]
    while part := list(itertools.islice(stream, _EXAMPLES_AT_ONCE)):
        indices, examples = zip(*part, strict=True)
        predictions = predict(model.params, model.config, examples, count, model.tap)
        for index, prediction in zip(indices, predictions, strict=True):
            found[index].append(prediction)
    return [joined(parts) for parts in found]


def joined(predictions: Sequence[Prediction]) -> Prediction:
    """Several predictions as one, as if they were of one long example."""
    if not predictions:
        return Prediction(np.zeros(0, int), np.zeros(0), np.zeros((0, 0)), np.zeros((0, 0), int))
    return Prediction(*map(np.concatenate, zip(*predictions, strict=True)))


@on_mesh_of_first_argument
@functools.partial(jax.jit, static_argnames=("config", "count", "tap"))
def _predict(
    params: Params, config: ModelConfig, batch: Mapping[str, Array], count: int, tap: Tap
) -> tuple[Array, Array, Array]:
    call = Call(implementation=for_reading(batch["tokens"].shape[-1]), tap=tap)
    x = predicting_vectors(params, config, batch, call, jnp.float32)
    log_probs = jax.nn.log_softmax(tap("logits", to_logits(params["embedding"], config, x)))
    of_targets = jnp.take_along_axis(log_probs, batch["targets"][..., None], axis=-1)[..., 0]
    return replicated((of_targets, *jax.lax.top_k(log_probs, min(count, log_probs.shape[-1]))))
