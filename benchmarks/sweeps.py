"""A sweep of `numbers` beside the launches that it replaces, with two workers, and under `vmap`.

    python -m benchmarks.sweeps

All share the cache that an untimed launch has filled, so only `--together` compiles its step.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tformer

LAUNCH = [sys.executable, str(Path(__file__).parents[1] / "launch.py")]
SHORT = {"train.steps": 150, "train.log_every": 10, "data.test": ""}
AXES: dict[str, list] = {
    "optimizer.learning_rate": [0.001, 0.003, 0.01, 0.03],
    "train.seed": [0, 1],
}


def seconds(cache: Path, command: str, workdir: Path, *words: str, values: dict) -> float:
    """The seconds that one command takes, with `values` as its flags."""
    flags = [f"--{name}={value}" for name, value in values.items()]
    environment, start = os.environ | {"XDG_CACHE_HOME": str(cache)}, time.perf_counter()
    argv = [*LAUNCH, command, f"--workdir={workdir}", *words, *flags]
    subprocess.run(argv, env=environment, capture_output=True, check=True)
    return time.perf_counter() - start


def losses(run: Path) -> list[float]:
    """The training and validation losses that a run logged."""
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def name_of(trial: dict) -> str:
    """The name of a trial's folder in a sweep."""
    return ",".join(f"{name}={value}" for name, value in trial.items())


def main() -> None:
    """Prints a line for each contender."""
    varied = [f"--vary={name}={','.join(map(str, values))}" for name, values in AXES.items()]
    trials = tformer.grid_sweep(AXES)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        seconds(root / "cache", "train", root / "untimed", values=SHORT)
        launches = sum(
            seconds(root / "cache", "train", root / name_of(trial), values=SHORT | trial)
            for trial in trials
        )
        print(f"{'':<22}seconds  × launches  largest difference in a loss")
        print(f"{'8 launches':<22}{launches:>7.1f}{1:>12.2f}", flush=True)
        for words in ([], ["--workers=2"], ["--together=4"]):
            workdir = root / (label := " ".join(["sweep", *words]))
            spent = seconds(root / "cache", "sweep", workdir, *varied, *words, values=SHORT)
            difference = max(
                abs(own - swept)
                for name in map(name_of, trials)
                for own, swept in zip(
                    losses(root / name), losses(workdir / "trials" / name), strict=True
                )
            )
            print(f"{label:<22}{spent:>7.1f}{spent / launches:>12.2f}{difference:>14.1e}")


if __name__ == "__main__":
    main()
