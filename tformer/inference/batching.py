"""Packs examples into the batches of forward passes, with few shapes or with little padding."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from tformer.data.batches import UNSCORED, Encoded
from tformer.data.packing.bin_packing import pack
from tformer.inference.texts import fitted_length, padded_length
from tformer.layers.taps import no_tap

if TYPE_CHECKING:
    from tformer.inference.model import Model

BATCH_TOKENS = 1024  # For each device, outside training.
_PACKED_LENGTH = 64  # Shorter rows would leave gaps that no text fits.

Rows = list[list[int]]  # The examples in each row, by their indices.


class Pass(NamedTuple):
    """A batch of `size` rows of `length` tokens, of which the first are filled with `rows`.

    With `targets`, the model's head is run only where there is a target, padded to so many places.
    """

    rows: Rows
    size: int
    length: int
    targets: int | None = None


def passes(model: "Model", examples: Sequence[Encoded]) -> list[Pass]:
    """The passes that together read each example once.

    They have one shape, unless the model's padding costs more than compiling. Under a tap, each
    example starts a row of its own, where the tap can find its positions.
    """
    if not examples:
        return []
    lengths = np.array([[len(each.source), len(each.tokens)] for each in examples], int)
    if model.is_costly:
        counts = np.array([sum(x != UNSCORED for x in each.targets) for each in examples])
        return [*_fitted(model, lengths, counts, np.arange(len(examples)))]
    length = padded_length(int(lengths.max()), _PACKED_LENGTH)
    if model.tap is no_tap:
        rows = [*pack(lengths, widths(model, length))]
    else:
        rows = [[index] for index in range(len(examples))]
    if step := model.step_settings:  # The last batch should not be mostly padding.
        size = math.ceil(len(rows) / math.ceil(len(rows) / max(1, step.tokens // length)))
    else:
        size = 1 if len(rows) == 1 else max(1, BATCH_TOKENS // length) * jax.device_count()
    return [Pass(rows[at : at + size], size, length) for at in range(0, len(rows), size)]


def widths(model: "Model", length: int) -> tuple[int, int]:
    """A row's lengths for sources and for tokens. Only an encoder-decoder has sources apart."""
    return length if model.config.is_encoder_decoder else 0, length


def _fitted(
    model: "Model", lengths: np.ndarray, counts: np.ndarray, chosen: np.ndarray
) -> Iterator[Pass]:
    """Passes for the `chosen` examples that are hardly larger than what they hold.

    Attention costs the square of a row's length, so rows of short texts alone are packed anew.
    """
    length = max(_PACKED_LENGTH, fitted_length(int(lengths[chosen].max()), 8))
    rows = [chosen[row].tolist() for row in pack(lengths[chosen], widths(model, length))]
    short = length // 4 if length // 4 >= _PACKED_LENGTH else -1
    if rest := [index for row in rows if lengths[row].max() <= short for index in row]:
        yield from _fitted(model, lengths, counts, np.array(rest))
    rows = [row for row in rows if lengths[row].max() > short]
    rows.sort(key=lambda row: -lengths[row].sum(0).max())
    size = max(1, BATCH_TOKENS // length)
    parts = [rows[at : at + size] for at in range(0, len(rows), size)]
    found = [sum(counts[row].sum() for row in part) for part in parts]
    for part, count in zip(parts, found, strict=True):
        used = fitted_length(int(lengths[part[0]].sum(0).max()), 8)
        if len(part) == size > 1:  # Full batches share one program.
            used, count = length, max(found)
        held, targets = min(size, fitted_length(len(part), 1)), fitted_length(int(count), 8)
        yield Pass(part, held, used, targets if targets < held * used else None)
