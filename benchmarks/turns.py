"""Contenders that take turns, each in a process of its own, with its own allocator and threads."""

import contextlib
import functools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

SPAWN = multiprocessing.get_context("spawn")
TUNED_MALLOC = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
    "MALLOC_ARENA_MAX": "1",
}

Entrant = tuple[Callable[[], Callable], Mapping[str, str]]  # Its builder, and its environment.


@contextlib.contextmanager
def taking_turns(entrants: Mapping[str, Entrant]) -> Iterator[dict[str, Callable]]:
    """By name, the function that each builder returns, once all are built."""
    pipes = {}
    with contextlib.ExitStack() as cleanup:
        for name, (build, environment) in entrants.items():
            pipes[name], far_end = SPAWN.Pipe()
            process = SPAWN.Process(target=_serve, args=(far_end, build))
            with mock.patch.dict(os.environ, environment):
                process.start()
            cleanup.callback(process.kill)
            far_end.close()
        for pipe in pipes.values():
            pipe.recv()
        yield {name: functools.partial(_ask, pipe) for name, pipe in pipes.items()}


def timed_rounds(
    entrants: Mapping[str, Entrant], rounds: int, *arguments: Any
) -> tuple[dict[str, Any], dict[str, list[float]]]:
    """By name, each one's last answer to `arguments`, and the seconds of all its rounds."""
    outputs, seconds = {}, {name: list[float]() for name in entrants}
    with taking_turns(entrants) as contenders:
        for name, function in [*contenders.items()] * rounds:
            start = time.perf_counter()
            outputs[name] = function(*arguments)
            seconds[name].append(time.perf_counter() - start)
    return outputs, seconds


def _serve(pipe: Connection, build: Callable[[], Callable]) -> None:
    function = build()
    pipe.send("ready")
    while True:
        pipe.send(function(*pipe.recv()))


def _ask(pipe: Connection, *arguments: Any) -> Any:
    pipe.send(arguments)
    return pipe.recv()
