"""Validation loss against minutes: `multi30k_tokenized`, then the published recipe in PyTorch.

    python -m benchmarks.time_to_quality WORKDIR [--data FOLDER]

The first is one whole launch into WORKDIR/run, from an empty cache. PyTorch gets as long, with the
tuned allocator, and its text tokenized for it. Vocabularies differ, so the loss is per word, with
a line's end counted as one. Keeps the curves in WORKDIR, and draws docs/time_to_quality.svg.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from matplotlib.figure import Figure

import tformer
from benchmarks.examples import examples_of, trained_tokenizer
from benchmarks.first_step import timed_log
from benchmarks.plots import COLOURS, save_svg
from benchmarks.turns import SPAWN, TUNED_MALLOC
from tformer.config.record import resolve
from tformer.data.mixture import open_split
from tformer.data.tokenizer import Tokenizer
from tformer.runs.folder import RunFolder

Curve = list[tuple[float, float]]  # Minutes, and nats per word.

_POINTS = 15


def ours(overrides: dict[str, Any], run: RunFolder) -> tuple[Curve, float]:
    """The curve, and the launch's seconds."""
    flags = [f"--{name}={value}" for name, value in overrides.items()]
    with tempfile.TemporaryDirectory() as cache:
        log = list(
            timed_log(["--experiment=multi30k_tokenized", f"--workdir={run.path}", *flags], cache)
        )
    experiment = tformer.load_experiment(run.config_file)
    valid = examples_of(experiment, "valid", Tokenizer(run.tokenizer_file))
    per_word = sum(len(each.targets) for each in valid) / _words(experiment)
    losses = [row["loss"] * per_word for row in run.metrics() if row["split"] == "valid"]
    minutes = [seconds / 60 for seconds, line in log if line.startswith("valid ")]
    return list(zip(minutes, losses, strict=True)), log[-1][0]


def published(overrides: dict[str, Any], seconds: float) -> Curve:
    """In a process of its own."""
    experiment = tformer.load_experiment("multi30k_published", overrides)
    tokenizer, steps = trained_tokenizer(experiment), experiment.train.steps
    splits = [examples_of(experiment, split, tokenizer) for split in ("train", "valid")]
    start = time.time()
    times = [start + seconds * (point + 1) / _POINTS for point in range(_POINTS)]
    with mock.patch.dict(os.environ, TUNED_MALLOC), SPAWN.Pool(1) as pool:
        found = pool.apply(_peer, (resolve(experiment, tokenizer.vocab_size), *splits, times))
    print(f"PyTorch took {found[-1][1]:,} of the recipe's {steps:,} steps")
    words = _words(experiment)
    return [((at - start) / 60, loss / words) for at, _, loss in found]


def draw(curves: dict[str, Curve], path: Path) -> None:
    """Each line ends in its last value."""
    axes = Figure((7, 3.2), layout="constrained").subplots()
    for (name, curve), colour in zip(curves.items(), COLOURS, strict=False):
        axes.plot(*zip(*curve, strict=True), ".-", color=colour, label=name)
        axes.annotate(f"{curve[-1][1]:.2f}", curve[-1], (6, -3), textcoords="offset points")
    axes.set(xlabel="minutes since the launch", ylabel="validation loss, nats per word")
    axes.set_xlim(left=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    save_svg(axes.figure, path)


def main() -> None:
    """Prints the run's results and time, and both last losses."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--data", help="a folder with tok/, in place of the download")
    arguments = parser.parse_args()
    overrides = {"data.dir": arguments.data} if arguments.data else {}
    if arguments.workdir.exists():
        parser.error(f"{arguments.workdir} exists: the clock needs a run from its start")
    curve, seconds = ours(overrides, RunFolder(arguments.workdir / "run"))
    print(f"The launch took {seconds / 60:.1f} minutes", flush=True)
    curves, kept = {"tformer's recipe": curve}, arguments.workdir / "curves.json"
    kept.write_text(json.dumps(curves))  # In case PyTorch's half fails.
    curves["The published recipe in PyTorch"] = published(overrides, seconds)
    kept.write_text(json.dumps(curves))
    for name, curve in curves.items():
        print(f"{name}: {curve[-1][1]:.3f} nats per word after {curve[-1][0]:.1f} minutes")
    draw(curves, Path(__file__).parents[1] / "docs/time_to_quality.svg")


def _peer(*arguments: Any) -> list[tuple[float, int, float]]:
    from benchmarks.pytorch_recipe import validation_losses

    return validation_losses(*arguments)


def _words(experiment: tformer.Experiment) -> int:
    return sum(
        len(target.split()) + 1
        for _, target in open_split(experiment, "valid")[""].corpus.examples()
    )


if __name__ == "__main__":
    main()
