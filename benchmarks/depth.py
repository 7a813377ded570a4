"""Seconds and peak memory of a launch up to its first step, for a shallow and a deep model.

python -m benchmarks.depth [FLAGS OF THE LAUNCH]
"""

import contextlib
import resource
import sys
import tempfile

from benchmarks.first_step import timed_log
from benchmarks.turns import SPAWN

_FLAGS = ["--model.d_model=32", "--model.d_ff=64", "--train.log_every=1"]


def first_step(layers: int, flags: list[str]) -> tuple[float, float]:
    """Seconds and MB, from an empty cache. The memory is the most of any child of this process."""
    with tempfile.TemporaryDirectory() as folder:
        depths = [f"--model.{stack}_layers={layers}" for stack in ("encoder", "decoder")]
        log = timed_log([*_FLAGS, *depths, *flags, f"--workdir={folder}/run"], folder)
        with contextlib.closing(log):
            seconds = next(seconds for seconds, line in log if line.startswith("train 1/"))
    return seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3


def main() -> None:
    """Prints a row for each depth, with its ratios to the first."""
    found = {}
    for layers in (6, 12, 48):
        with SPAWN.Pool(1) as pool:
            found[layers] = pool.apply(first_step, (layers, sys.argv[1:]))
    for layers, (seconds, memory) in found.items():
        ratios = f"{seconds / found[6][0]:.2f}× the time, {memory / found[6][1]:.2f}× the memory"
        print(f"{layers} + {layers} layers: {seconds:.1f} s, {memory:.0f} MB; {ratios}")


if __name__ == "__main__":
    main()
