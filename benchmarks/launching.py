"""Whole launches of `translate`: one line with a cold and a warm cache, then more and more lines.

python -m benchmarks.launching RUN SOURCES
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tformer.data.readers.files import read_lines


def launch(run: str, lines: list[str], folder: str) -> tuple[float, float]:
    """Seconds until it exits, and its peak memory in MB. `folder` holds the cache."""
    (path := Path(folder, "lines")).write_text("\n".join(lines), "utf-8")
    argv = [sys.executable, "launch.py", "translate", f"--checkpoint={run}", f"--input={path}"]
    start, environment = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": folder}
    process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("translate failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1e3


def importing_jax() -> float:
    """The seconds of a process that does nothing else."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import jax"], check=True)
    return time.perf_counter() - start


def main() -> None:
    """Prints a line for each size."""
    run, sources = sys.argv[1:]
    lines = list(read_lines(sources, "utf-8"))
    print(f"Importing JAX takes {statistics.median(importing_jax() for _ in range(5)):.2f} seconds")
    print("   lines  first launch  warm seconds  peak MB")
    with tempfile.TemporaryDirectory() as folder:
        for some, repeats in (lines[:1], 5), (lines, 1), (lines * 10, 1):
            first, *warm = (launch(run, some, folder) for _ in range(1 + repeats))
            seconds, memory = map(statistics.median, zip(*warm, strict=True))
            print(f"{len(some):>8,}{first[0]:>14.1f}{seconds:>14.2f}{memory:>9,.0f}", flush=True)


if __name__ == "__main__":
    main()
