"""Continuous batching for translation: a waiting line takes the row of one that has ended."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tformer.data.batches import Encoded, lay_out
from tformer.decoding.drivers import Batch
from tformer.decoding.search import unfinished
from tformer.devices.mesh import on_mesh_of_first_argument
from tformer.inference.constraints import translation_constraints
from tformer.inference.searching import Hypothesis, Prompts, Searcher, has_stop, n_best
from tformer.inference.texts import padded_length
from tformer.kernels.hardware import on_one_cpu
from tformer.models.tokens import Tokens

if TYPE_CHECKING:
    from tformer.inference.model import Model

_LEAST_ROWS = 16


class Line(NamedTuple):
    """One source to translate. `limit` is the most tokens that its translation may have.

    Its random key for sampling depends on `key_indices`: those of its line in the input, of this
    piece of the line, and of the sample.
    """

    number: int
    source: list[int]
    limit: int
    key_indices: tuple[int, int, int] = (0, 0, 0)


class Outcome(NamedTuple):
    """A line's number with its n-best list, or with None if it outgrew the KV cache's capacity."""

    number: int
    found: list[Hypothesis] | None


def search_continuously(model: "Model", lines: list[Line], capacity: int) -> list[Outcome]:
    """The outcome of each line, in any order, with a KV cache of `capacity` tokens."""
    at_once, lines = model.decode.lines_at_once, sorted(lines, key=lambda line: -len(line.source))
    # A step's operations are too small for XLA to spread over the cores, so each core gets a batch.
    cores = (os.cpu_count() or 1) if on_one_cpu() else 1
    workers = max(1, min(cores, min(at_once, len(lines)) // _LEAST_ROWS))
    size = _batch_size(len(lines) // workers, at_once // workers)
    if model.is_costly and size >= 2 * _LEAST_ROWS and len(lines) < 2 * workers * size:
        size //= 2  # With no line waiting, every row would run for as long as the slowest.
    searcher = Searcher.of(model, translation_constraints(model), capacity)
    width, start_id = padded_length(len(lines[0].source)), model.tokenizer.start_id
    # The longest lines go first, so that only short ones are left while a batch drains.
    waiting = collections.deque(lines[first : first + size] for first in range(0, len(lines), size))

    def work() -> list[Outcome]:
        parts = iter(functools.partial(_take, waiting), [])
        started = ((_start(searcher, each, start_id, size, width), len(each)) for each in parts)
        if model.decode.stop:
            return [x for each in started for x in _until_stop_strings(model, searcher, *each)]
        return _work_through(searcher, started)

    with concurrent.futures.ThreadPoolExecutor(workers) as threads:
        try:
            others = [threads.submit(work) for _ in range(workers - 1)]
            return work() + [outcome for other in others for outcome in other.result()]
        finally:
            waiting.clear()  # After Ctrl-C, the other threads stop too.


def _batch_size(count: int, batch_size: int) -> int:
    """`batch_size`, divided by four as often as needed for `count` lines to nearly fill it.

    Each step reads all the weights, so a batch that is too small costs more than some idle rows.
    """
    while batch_size > max(1, count * 4 // 3):
        batch_size = max(1, batch_size // 4)
    return batch_size


def _work_through(searcher: Searcher, started: Iterator[tuple[Batch, int]]) -> list[Outcome]:
    """Feeds each `started` batch into one that keeps running, and returns all outcomes.

    Each batch comes with the count of its rows that are lines and not padding.
    """
    found, running = list[Outcome](), None

    def run(running: list, waiting: Batch, count: int) -> list:
        *running, outcomes = searcher.run(*running, waiting, count)
        numbers, best, outgrown = jax.device_get(outcomes)
        for row in np.flatnonzero(numbers[: count or None] >= 0).tolist():
            found.append(Outcome(int(numbers[row]), None if outgrown[row] else n_best(best, row)))
        return running

    for waiting, count in started:
        running = run(running or [_idle(waiting), searcher.prefill(waiting.inputs)], waiting, count)
    if running:
        run(running, waiting, 0)  # Adds no lines, and lets the last rows end.
    return found


def _until_stop_strings(
    model: "Model", searcher: Searcher, batch: Batch, count: int
) -> list[Outcome]:
    """Runs one batch to its end, step by step, because only the host can find stop strings."""

    def should_stop(row: int, ids: list[int]) -> bool:
        return has_stop(model.tokenizer.decode(ids), model.decode.stop)

    numbers = jax.device_get(batch.numbers)[:count].tolist()
    [rows] = collections.deque(searcher.run_on_host(batch, should_stop), 1)
    outgrown = unfinished(searcher.search, rows)
    return [
        Outcome(x, None if outgrown[at] else n_best(rows.best, at)) for at, x in enumerate(numbers)
    ]


def _start(searcher: Searcher, lines: list[Line], start_id: int, size: int, width: int) -> Batch:
    """Encodes the lines as a new batch, at the least of ½, ¾ and all of `width` that holds them."""
    lengths = (width * quarters // 4 for quarters in (2, 3, 4))
    length = next(each for each in lengths if each >= len(lines[0].source))
    batch = lay_out(([Encoded([], [], line.source)] for line in lines), size, (length, 0))
    source = Tokens(batch["source"], batch["source_segment_ids"])  # type: ignore[arg-type]
    numbers, limits, written = np.zeros((3, size), np.int32)
    key_indices, filled = np.zeros((size, 3), np.uint32), slice(len(lines))
    numbers[filled], _, limits[filled], key_indices[filled] = zip(*lines, strict=True)
    prompts = Prompts(np.full((size, 1), start_id, np.int32), written, limits)  # type: ignore[arg-type]
    return searcher.start(prompts, numbers, limits, key_indices, source, width=width)


@on_mesh_of_first_argument
@jax.jit
def _idle(like: Batch) -> Batch:
    """A batch of empty rows, which have the number -1 and are free because their limit is 0."""
    zeros = jax.tree.map(jnp.zeros_like, like)
    return dataclasses.replace(zeros, numbers=zeros.numbers - 1)


def _take(waiting: collections.deque) -> list[Line]:
    """The next group of waiting lines, or none. Several threads may call this at once."""
    with contextlib.suppress(IndexError):
        return waiting.popleft()
    return []
