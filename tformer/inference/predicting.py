"""Runs a model on given examples in one forward pass, and reads its outputs at their targets."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tformer.data.batches import Encoded, lay_out
from tformer.data.packing.bin_packing import pack
from tformer.devices.mesh import on_mesh_of_first_argument
from tformer.inference.ensemble import Member, combined
from tformer.inference.texts import padded_length
from tformer.kernels.implementation import for_reading
from tformer.kernels.mesh import replicated
from tformer.layers.call import Call
from tformer.layers.embedding import to_logits
from tformer.layers.taps import Tap, no_tap
from tformer.models.packed import predicting_vectors
from tformer.models.transformer import parameter_dtype

if TYPE_CHECKING:
    from tformer.inference.model import Model

_BATCH_TOKENS = 1024  # For each device.
_EXAMPLES_AT_ONCE = 10_000


class Prediction(NamedTuple):
    """For each scored target of an example: its log-probability, and the most probable tokens."""

    targets: Int[np.ndarray, " targets"]
    log_probs: Float[np.ndarray, " targets"]
    best_log_probs: Float[np.ndarray, "targets count"]
    best_tokens: Int[np.ndarray, "targets count"]


# Maps the members, their final hidden states, the batch and a tap to arrays with a value for each
# position.
Head = Callable[[list[Member], list[Array], Mapping[str, Array], Tap], tuple[Array, ...]]


def predict(model: "Model", examples: Sequence[Encoded], count: int = 0) -> list[Prediction]:
    """A prediction for each example, with the `count` best tokens."""
    found = dict(at_targets(model, examples, _TokenHead(count)))
    return [Prediction(*found[index]) for index in range(len(examples))]


def at_targets(
    model: "Model", examples: Sequence[Encoded], head: Head
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Each example's index, in any order, with what `head` gives at the positions of its targets.

    All batches have one shape. Under a tap, each example starts a row of its own, where the tap
    can find its positions.
    """
    lengths = np.array([[len(each.source), len(each.tokens)] for each in examples], int)
    length, tap = padded_length(int(lengths.max(initial=1)), 64), model.tap
    # The sources have rows of their own only where an encoder reads them for a decoder.
    widths = length if model.config.is_encoder_decoder else 0, length
    rows = list(pack(lengths, widths)) if tap is no_tap else [[at] for at in range(len(examples))]
    size = 1 if len(rows) == 1 else max(1, _BATCH_TOKENS // length) * jax.device_count()
    for start in range(0, len(rows), size):
        chosen = rows[start : start + size]
        in_rows = ([examples[index] for index in row] for row in chosen)
        batch = lay_out(in_rows, size, widths, model.config.token_types > 1)
        arrays = jax.device_get(_forward(model.members, batch, head, tap))
        for row, indices in enumerate(chosen):
            scored = batch["segment_ids"][row] * (batch["weights"][row] > 0)
            for segment, index in enumerate(indices, 1):
                yield index, [array[row, scored == segment] for array in arrays]


def predict_texts(
    model: "Model", texts: Sequence[Iterable[Encoded]], count: int = 0
) -> list[Prediction]:
    """One prediction for each text, which is given as the examples that score its tokens."""
    stream = ((index, example) for index, examples in enumerate(texts) for example in examples)
    found: list[list[Prediction]] = [[] for _ in texts]
    while part := list(itertools.islice(stream, _EXAMPLES_AT_ONCE)):
        indices, examples = zip(*part, strict=True)
        predictions = predict(model, examples, count)
        for index, prediction in zip(indices, predictions, strict=True):
            found[index].append(prediction)
    return [joined(parts) for parts in found]


def joined(predictions: Sequence[Prediction]) -> Prediction:
    """Several predictions as one, as if they were of one long example."""
    if not predictions:
        return Prediction(np.zeros(0, int), np.zeros(0), np.zeros((0, 0)), np.zeros((0, 0), int))
    return Prediction(*map(np.concatenate, zip(*predictions, strict=True)))


@on_mesh_of_first_argument
@functools.partial(jax.jit, static_argnames=("head", "tap"))
def _forward(
    members: list[Member], batch: Mapping[str, Array], head: Head, tap: Tap
) -> tuple[Array, ...]:
    """The compiled forward pass of every member, followed by `head`."""

    def vectors(member: Member) -> Array:
        call = Call(implementation=for_reading(batch["tokens"].shape[-1]), tap=tap)
        dtype = parameter_dtype(member.params)
        return predicting_vectors(member.params, member.config, batch, call, dtype)

    return replicated(head(members, [*map(vectors, members)], batch, tap))


@dataclasses.dataclass(frozen=True)
class _TokenHead:
    """The `Head` that gives the fields of a `Prediction`."""

    count: int

    def __call__(
        self, members: list[Member], vectors: list[Array], batch: Mapping[str, Array], tap: Tap
    ) -> tuple[Array, ...]:
        pairs, targets = zip(members, vectors, strict=True), batch["targets"]
        logits = combined(
            [to_logits(each.params["embedding"], each.config, x) for each, x in pairs]
        )
        log_probs = jax.nn.log_softmax(tap("logits", logits))
        of_targets = jnp.take_along_axis(log_probs, targets[..., None], axis=-1)[..., 0]
        return targets, of_targets, *jax.lax.top_k(log_probs, min(self.count, logits.shape[-1]))
