"""Training speed and peak memory: tformer's two paths beside PyTorch, on the default device.

    python -m benchmarks.training [--sizes tiny base] [--rounds 3]

Each contender is a process of its own, for the sake of its allocator and its peak memory. They
take turns, on 4,096 random target tokens without padding, in two batch shapes; a row shows the
median over the rounds for the contender's faster shape. Nothing else should be running.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import time
from multiprocessing.connection import Connection
from unittest import mock

from benchmarks.contenders import SIZES, Contender, describe_machine, pytorch, tformer

SHAPES = ((256, 16), (64, 64))
TUNED_MALLOC = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
    "MALLOC_ARENA_MAX": "1",
}
SPAWN = multiprocessing.get_context("spawn")


def serve(pipe: Connection, contender: Contender, size: str) -> None:
    """Answers each shape with tokens a second, over at least a second, and the peak memory."""
    build, setting = contender
    steps, peak_bytes = build(SIZES[size], setting)
    for shape in SHAPES:
        steps(shape, 1)
    count = 1
    pipe.send("ready")
    while shape := pipe.recv():
        elapsed = 0.0
        while elapsed < 0.5:
            start = time.perf_counter()
            steps(shape, count)
            elapsed = time.perf_counter() - start
            speed, count = count * shape[0] * shape[1] / elapsed, max(1, round(count / elapsed))
        pipe.send((speed, peak_bytes()))


def measure(size: str, rounds: int, bfloat16: bool) -> None:
    """Prints one size's table."""
    precisions = ["float32", "bfloat16"] if bfloat16 else ["float32"]
    entrants: dict[str, tuple[Contender, dict[str, str]]] = {
        "tformer, tuned": ((tformer, "tuned"), {}),
        "tformer, plain": ((tformer, "plain"), {}),
        **{f"PyTorch, tuned, {each}": ((pytorch, each), TUNED_MALLOC) for each in precisions},
        "PyTorch, as installed": ((pytorch, "float32"), {}),
    }
    speeds: dict[str, dict[tuple, list[float]]] = {name: {} for name in entrants}
    pipes, peaks = {}, {}
    with contextlib.ExitStack() as cleanup:
        for name, (contender, environment) in entrants.items():
            pipes[name], far_end = SPAWN.Pipe()
            process = SPAWN.Process(target=serve, args=(far_end, contender, size))
            with mock.patch.dict(os.environ, environment):
                process.start()
            cleanup.callback(process.kill)
            far_end.close()
            pipes[name].recv()
        for shape in SHAPES * rounds:
            for name, pipe in pipes.items():
                pipe.send(shape)
                speed, peaks[name] = pipe.recv()
                speeds[name].setdefault(shape, []).append(speed)

    best = {
        name: max((statistics.median(found), shape) for shape, found in by_shape.items())
        for name, by_shape in speeds.items()
    }
    peer = max(speed for name, (speed, _) in best.items() if name.startswith("PyTorch"))
    print(f"\n{size:<26}{'batch':>9}{'tokens/s':>11}{'× best PyTorch':>16}{'peak MB':>9}")
    for name, (speed, (rows, length)) in best.items():
        figures = f"{speed:>11,.0f}{speed / peer:>16.2f}{peaks[name] / 1e6:>9,.0f}"
        print(f"{name:<26}{f'{rows} × {length}':>9}{figures}", flush=True)


def main() -> None:
    """Prints the machine, then a table for each size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share one GPU.
    with SPAWN.Pool(1) as pool:
        description, bfloat16 = pool.apply(describe_machine)
    print(description)
    for size in arguments.sizes:
        measure(size, arguments.rounds, bfloat16)


if __name__ == "__main__":
    main()
