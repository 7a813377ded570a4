"""Runs a model on given examples in one forward pass, and reads its outputs at their targets."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from tformer.data.batches import Encoded, lay_out
from tformer.devices.compilation_cache import compilation_cache
from tformer.devices.kept import CachedJit
from tformer.devices.mesh import on_mesh_of_first_argument
from tformer.inference.batching import BATCH_TOKENS, Pass, passes, widths
from tformer.inference.ensemble import Member, combined
from tformer.inference.texts import padded_length
from tformer.kernels.hardware import on_cpu
from tformer.kernels.implementation import LONG, Implementation
from tformer.kernels.mesh import ROWS, by_rows, from_host, replicated, shards
from tformer.layers.call import Call
from tformer.layers.embedding import to_logits
from tformer.layers.taps import Tap, no_tap
from tformer.models.kernel_choice import for_reading
from tformer.models.packed import predicting_vectors
from tformer.models.transformer import parameter_dtype

if TYPE_CHECKING:
    from tformer.inference.model import Model

# glibc maps a buffer above 32 MB anew in each pass. Too few positions repack the table too often.
_LOGITS_ON_CPU, _LEAST_CHUNK = 2**23, 128
# These bound the memory for a huge set. The host waits for the devices when it reaches either.
_EXAMPLES_AT_ONCE, _OUTPUT_BYTES_AT_ONCE = 10_000, 2**27


class StepSettings(NamedTuple):
    """How a training step computes, for validation to do the same.

    One pass of the step, which is a micro-batch, reads `tokens` tokens in rows of `row_length`.
    """

    dtype: DTypeLike
    implementation: Implementation
    tokens: int
    row_length: int


class Prediction(NamedTuple):
    """For each scored target of an example: its log-probability, and the most probable tokens."""

    targets: Int[np.ndarray, " targets"]
    log_probs: Float[np.ndarray, " targets"]
    best_log_probs: Float[np.ndarray, "targets count"]
    best_tokens: Int[np.ndarray, "targets count"]


# Maps the members, their final hidden states, the targets and a tap to arrays with a value for each
# position.
Head = Callable[[list[Member], list[Array], Array, Tap], tuple[Array, ...]]


def predict(model: "Model", examples: Sequence[Encoded], count: int = 0) -> list[Prediction]:
    """A prediction for each example, with the `count` best tokens."""
    model.on_scored(examples)
    found = dict(at_targets(model, examples, _TokenHead(count)))
    return [Prediction(*found[index]) for index in range(len(examples))]


def at_targets(
    model: "Model", examples: Sequence[Encoded], head: Head
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Each example's index, in any order, with what `head` gives at each of its targets."""
    members = model.running_members if model.is_costly else model.members
    how = functools.cache(functools.partial(_dtype_and_implementation, model))

    def start(each: Pass) -> tuple[Pass, np.ndarray, tuple[Array, ...]]:
        in_rows = ([examples[index] for index in row] for row in each.rows)
        batch = lay_out(
            in_rows, each.size, widths(model, each.length), model.config.token_types > 1
        )
        scored = batch["segment_ids"] * (batch["weights"] > 0)
        if each.targets:
            batch["scored"] = np.resize(np.flatnonzero(scored), (1, each.targets))
        return each, scored, _forward(members, batch, head, model.tap, *how(each.length))

    # JAX returns before a batch is computed, so the devices work while the next is laid out.
    started = map(start, passes(model, examples))
    for first in started:
        more = _OUTPUT_BYTES_AT_ONCE // sum(array.nbytes for array in first[-1])
        if on_cpu() and jax.device_count() > 1:  # There, batches' collectives wait for each other.
            more = 0
        *layouts, outputs = zip(first, *itertools.islice(started, more), strict=True)
        for each, scored, arrays in zip(*layouts, jax.device_get(outputs), strict=True):
            in_order, end = [x[0] if each.targets else x[scored > 0] for x in arrays], 0
            for row, indices in enumerate(each.rows):
                for segment, index in enumerate(indices, 1):
                    begin, end = end, end + int(np.count_nonzero(scored[row] == segment))
                    yield index, [x[begin:end] for x in in_order]


def _dtype_and_implementation(
    model: "Model", length: int
) -> tuple[DTypeLike | None, Implementation]:
    """How rows of that length are computed. A dtype of None is that of the weights."""
    if (step := model.step_settings) is None:
        dtype = model.fast_dtype
        paths = {
            for_reading(x.config, dtype or parameter_dtype(x.params), length) for x in model.members
        }
        return dtype, min(paths, key="cudnn".__eq__)  # That only if all members can take it.
    # The step's kernel may need memory for every pair of tokens, and was chosen for its own rows.
    is_too_long = length >= LONG and length > padded_length(step.row_length)
    return step.dtype, "blockwise" if is_too_long else step.implementation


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


@compilation_cache()
@on_mesh_of_first_argument
def _forward(
    members: list[Member],
    batch: Mapping[str, Array],
    head: Head,
    tap: Tap,
    dtype: DTypeLike | None,
    implementation: Implementation,
) -> tuple[Array, ...]:
    """`_outputs`, compiled. Its trace is cached on disk, unless code of the user's has a part."""
    has_own = tap is not no_tap or any(member.config.own_slots for member in members)
    compiled = _outputs.jitted if has_own else _outputs
    return compiled(members, batch, head=head, tap=tap, dtype=dtype, implementation=implementation)


@functools.partial(
    CachedJit, describe=lambda *_: "", static_argnames=("head", "tap", "dtype", "implementation")
)
def _outputs(
    members: list[Member],
    batch: Mapping[str, Array],
    head: Head,
    tap: Tap,
    dtype: DTypeLike | None,
    implementation: Implementation,
) -> tuple[Array, ...]:
    """The forward pass of every member, followed by `head`."""
    batch = from_host(batch)

    def vectors(member: Member) -> Array:
        call = Call(implementation=implementation, tap=tap)
        own = parameter_dtype(member.params) if dtype is None else dtype
        return predicting_vectors(member.params, member.config, batch, call, own)

    read = [*map(vectors, members)], batch["targets"]
    if "scored" in batch:  # The head gets those positions of all rows, as one row.
        read = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[batch["scored"]], read)
    return replicated(head(members, *read, tap))


@dataclasses.dataclass(frozen=True)
class _TokenHead:
    """The `Head` that gives the fields of a `Prediction`."""

    count: int

    def __call__(
        self, members: list[Member], vectors: list[Array], targets: Array, tap: Tap
    ) -> tuple[Array, ...]:
        def of_part(vectors: list[Array], targets: Array) -> tuple[Array, ...]:
            pairs = zip(members, vectors, strict=True)
            logits = combined(
                [to_logits(each.params["embedding"], each.config, x) for each, x in pairs]
            )
            total = jax.nn.logsumexp(logits := tap("logits", logits), -1, keepdims=True)
            of_targets = jnp.take_along_axis(logits, targets[..., None], axis=-1)
            best, tokens = jax.lax.top_k(logits, min(self.count, logits.shape[-1]))
            return targets, (of_targets - total)[..., 0], best - total, tokens

        if tap is not no_tap:  # A tap is shown the logits of whole rows.
            return of_part(vectors, targets)
        fitting = _LOGITS_ON_CPU // len(members[0].params["embedding"]["tokens"])
        most = min(max(fitting, _LEAST_CHUNK), BATCH_TOKENS) if on_cpu() else BATCH_TOKENS
        return _in_chunks(of_part, vectors, targets, most)


def _in_chunks(
    function: Callable, vectors: list[Array], targets: Array, most: int
) -> tuple[Array, ...]:
    """`function(vectors, targets)` for `most` positions at a time, so that few logits exist.

    A chunk has those positions of every row, so that the rows stay spread over the devices.
    """
    rows, length = targets.shape
    tokens = math.ceil(rows / shards(*ROWS)) * length
    count = math.gcd(length, padded_length(math.ceil(tokens / most), 1))
    if count == 1:
        return function(vectors, targets)

    def split(x: Array) -> Array:
        return x.reshape(rows, count, length // count, *x.shape[2:]).swapaxes(0, 1)

    chunks = jax.tree.map(split, (vectors, targets))
    outputs = jax.lax.map(lambda chunk: function(*jax.tree.map(by_rows, chunk)), chunks)
    return tuple(x.swapaxes(0, 1).reshape(rows, length, *x.shape[3:]) for x in outputs)
