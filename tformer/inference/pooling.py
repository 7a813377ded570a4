"""Feeds lines to pools of searches, one for each core of a CPU, and collects what leaves them."""

import collections
import concurrent.futures
import contextlib
import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from tformer.data.batches import Encoded, lay_out
from tformer.decoding.pool import Jobs
from tformer.inference.bundle import ModelBundle
from tformer.inference.constraints import translation_constraints as constraints_of
from tformer.inference.searching import Searcher, blocks_of, search_of
from tformer.inference.shapes import padded_length, pool_size
from tformer.models.tokens import Tokens

_LEAST_ROWS = 16


class Line(NamedTuple):
    """`limit` is the most tokens that its translation may have.

    Its draws depend on its `place`: the index of its line in the input, and of this piece of it.
    """

    number: int
    source: list[int]
    limit: int
    place: tuple[int, int] = (0, 0)


class Outcome(NamedTuple):
    """`ids` are None if they outgrew their room. `ended` is False if the limit cut them."""

    number: int
    ids: list[int] | None
    ended: bool


def search_in_pools(model: ModelBundle, lines: list[Line], room: int) -> list[Outcome]:
    """In any order, with `room` for that many tokens."""
    decode, lines = model.decode, sorted(lines, key=lambda line: -len(line.source))
    # A step's operations are too small for XLA to spread well over the cores.
    on_one_cpu = jax.default_backend() == "cpu" and jax.device_count() == 1
    cores = (os.cpu_count() or 1) if on_one_cpu else 1
    pools = max(1, min(cores, min(decode.lines_at_once, len(lines)) // _LEAST_ROWS))
    size = pool_size(len(lines) // pools, decode.lines_at_once // pools)
    searcher = Searcher(
        model.params,
        blocks_of(model.params),
        constraints_of(model),
        model.tokenizer.start_id,
        decode.seed,
        config=model.config,
        search=search_of(decode, tuple(model.tokenizer.roles.ends)),
        width=padded_length(len(lines[0].source)),
        room=room,
    )
    # The longest go first, so that a pool runs empty on short ones.
    waiting = collections.deque(lines[first : first + size] for first in range(0, len(lines), size))
    work = functools.partial(_run_pool, searcher, waiting, size)
    with concurrent.futures.ThreadPoolExecutor(pools) as threads:
        try:
            others = [threads.submit(work) for _ in range(pools - 1)]
            return work() + [outcome for other in others for outcome in other.result()]
        finally:
            waiting.clear()  # After Ctrl-C, the other threads stop too.


def _run_pool(searcher: Searcher, waiting: collections.deque, size: int) -> list[Outcome]:
    found, state = list[Outcome](), None
    for jobs, count in _encoded(searcher, waiting, size):
        state, left = searcher.work(state or searcher.empty_pool(jobs), jobs, count)
        numbers, best, outgrown = jax.device_get(left)
        for row in np.flatnonzero(numbers[: count or size] >= 0):
            ids = None if outgrown[row] else best.tokens[row, : best.lengths[row]].tolist()
            found.append(Outcome(int(numbers[row]), ids, bool(best.ended[row])))
    return found


def _encoded(
    searcher: Searcher, waiting: collections.deque, size: int
) -> Iterator[tuple[Jobs, int]]:
    """Batches with their counts of lines, and last a count of 0, which empties the pool."""
    jobs = None
    while lines := _take(waiting):
        lengths = (searcher.width * quarters // 4 for quarters in (2, 3, 4))
        length = next(each for each in lengths if each >= len(lines[0].source))
        batch = lay_out(([Encoded([], [], line.source)] for line in lines), size, (length, 0))
        (numbers, limits), places = np.zeros((2, size), np.int32), np.zeros((size, 2), np.uint32)
        filled = slice(len(lines))
        numbers[filled], _, limits[filled], places[filled] = zip(*lines, strict=True)
        source = Tokens(batch["source"], batch["source_segment_ids"])  # type: ignore[arg-type]
        yield (jobs := searcher.encode(source, numbers, limits, places)), len(lines)
    if jobs:
        yield jobs, 0


def _take(waiting: collections.deque) -> list[Line]:
    with contextlib.suppress(IndexError):
        return waiting.popleft()
    return []
