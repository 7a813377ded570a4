"""Each of tformer's interfaces against its usual peer, on the same weights in float32.

    python -m benchmarks.interfaces SENTENCES TEXT [--only embed score]

SENTENCES is a file of 1,000 short English sentences, and TEXT one of running text. Each ratio is
the peer's time over tformer's, so above 1 is faster. An untimed process fills the caches first.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import describe_machine
from benchmarks.interfaces.jobs import Job, all_jobs
from benchmarks.turns import SPAWN, TUNED_MALLOC, timed_rounds


def agreement(ours: Any, theirs: Any) -> str:
    """How many texts are the same, or the largest difference of numbers, relative to their size."""
    if ours is None:
        return ""
    if isinstance(ours[0], str):
        return f"{sum(x == y for x, y in zip(ours, theirs, strict=True))} of {len(ours)}"
    return f"{np.abs(np.subtract(ours, theirs)).max() / np.abs(theirs).max():.0e}"


def command_ratio(job: Job) -> str:
    """Compares whole processes, with their imports and loading: the peer's, and the command."""
    argv = [sys.executable, "launch.py", *job.command]
    for _ in range(2):
        start = time.perf_counter()
        subprocess.run(argv, check=True, capture_output=True)
    middle = time.perf_counter()
    timed_rounds({"peer": (job.builders[1], TUNED_MALLOC)}, 1, *job.arguments)
    return f"{(time.perf_counter() - middle) / (middle - start):.2f}"


def measure(name: str, job: Job, rounds: int, commands: bool) -> float:
    """Prints the job's row, and returns its ratio when warm."""
    entrants = {"tformer": (job.builders[0], {}), "peer": (job.builders[1], TUNED_MALLOC)}
    timed_rounds({"tformer": entrants["tformer"]}, 1, *job.arguments)
    outputs, seconds = timed_rounds(entrants, 1 + rounds, *job.arguments)
    ours, theirs = (statistics.median(each[1:]) for each in seconds.values())
    cells = [
        name,
        f"{ours:.2f}",
        f"{theirs / ours:.2f}",
        f"{seconds['peer'][0] / seconds['tformer'][0]:.2f}",
    ]
    cells += [command_ratio(job) if job.command and commands else "", agreement(*outputs.values())]
    print(f"| {' | '.join(cells)} |", flush=True)
    return theirs / ours


def main() -> None:
    """Prints the machine, and a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences")
    parser.add_argument("text")
    parser.add_argument("--only", nargs="+", default=[""], help="how the jobs' names begin")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--commands", action=argparse.BooleanOptionalAction, default=True)
    given = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with SPAWN.Pool(1) as pool:
        print(pool.apply(describe_machine).description)
    print("| Job | Seconds | Warm | First call | Command | Agreement |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        ratios = [
            measure(name, job, given.rounds, given.commands)
            for name, job in all_jobs(given.sentences, given.text, Path(folder)).items()
            if name.startswith(tuple(given.only))
        ]
    print(f"The geometric mean when warm is {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
