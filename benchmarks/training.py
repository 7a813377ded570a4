"""Training speed and peak memory: tformer's two paths beside PyTorch, on the default device.

    python -m benchmarks.training [--sizes tiny base gpt2] [--rounds 3]

Each contender is a process of its own, for the sake of its allocator and its peak memory. They
take turns, on random tokens without padding; a row shows the median over the rounds for the
contender's faster batch shape. An accelerator adds GPT-2 small, and `torch.compile`. Nothing else
should be running.
"""

import argparse
import functools
import os
import statistics
import time
from collections.abc import Callable

from benchmarks.contenders import (
    SIZES,
    Contender,
    Machine,
    Shape,
    describe_machine,
    pytorch,
    tformer,
)
from benchmarks.turns import SPAWN, TUNED_MALLOC, taking_turns
from tformer.models.costs import flops_per_token


def timer(contender: Contender, size: str) -> Callable[[Shape], tuple[float, int]]:
    """Answers a shape with tokens a second, over about a second, and the peak memory."""
    build, setting = contender
    config, shapes = SIZES[size]
    steps, peak_bytes = build(config, max(length for _, length in shapes), setting)
    for shape in shapes:
        steps(shape, 1)
    count = 1

    def timed(shape: Shape) -> tuple[float, int]:
        nonlocal count
        elapsed = 0.0
        while elapsed < 0.5:
            start = time.perf_counter()
            steps(shape, count)
            elapsed = time.perf_counter() - start
            speed, count = count * shape[0] * shape[1] / elapsed, max(1, round(count / elapsed))
        return speed, peak_bytes()

    return timed


def measure(size: str, rounds: int, machine: Machine) -> None:
    """Prints one size's table."""
    config, shapes = SIZES[size]
    settings = ["float32", "bfloat16"] if machine.bfloat16 else ["float32"]
    if not machine.is_cpu:
        settings = [settings[-1], f"{settings[-1]}, compiled"]
    entrants: dict[str, tuple[Contender, dict[str, str]]] = {
        "tformer, tuned": ((tformer, "auto"), {}),
        "tformer, plain": ((tformer, "plain"), {}),
        **{f"PyTorch, tuned, {each}": ((pytorch, each), TUNED_MALLOC) for each in settings},
        "PyTorch, as installed": ((pytorch, "float32"), {}),
    }
    if size == "gpt2":  # All share one device, and these two hold every logit in float32.
        del entrants["tformer, plain"], entrants["PyTorch, as installed"]
    speeds: dict[str, dict[tuple, list[float]]] = {name: {} for name in entrants}
    builders = {
        name: (functools.partial(timer, contender, size), environment)
        for name, (contender, environment) in entrants.items()
    }
    peaks = {}
    with taking_turns(builders) as contenders:
        for shape in shapes * rounds:
            for name, timed in contenders.items():
                speed, peaks[name] = timed(shape)
                speeds[name].setdefault(shape, []).append(speed)

    best = {
        name: max((statistics.median(found), shape) for shape, found in by_shape.items())
        for name, by_shape in speeds.items()
    }
    peer = max(speed for name, (speed, _) in best.items() if name.startswith("PyTorch"))
    print(f"\n{size:<36}    batch   tokens/s  × best PyTorch  of peak  peak MB")
    for name, (speed, (rows, length)) in best.items():
        share = speed * (flops_per_token(config, length) or 0) / machine.peak
        figures = f"{speed:>11,.0f}{speed / peer:>16.2f}{share:>9.0%}{peaks[name] / 1e6:>9,.0f}"
        print(f"{name:<36}{f'{rows} × {length}':>9}{figures}", flush=True)


def main() -> None:
    """Prints the machine, then a table for each size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share one GPU.
    with SPAWN.Pool(1) as pool:
        machine = pool.apply(describe_machine)
    print(machine.description)
    for size in arguments.sizes or (["tiny", "base"] if machine.is_cpu else SIZES):
        measure(size, arguments.rounds, machine)


if __name__ == "__main__":
    main()
