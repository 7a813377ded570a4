"""Time and peak memory to build the token cache and to open it again; and the cost of a batch.

    python -m benchmarks.token_cache [--megabytes 100 1000] [--experiments language_model …]

The text is generated: words from a large vocabulary with Zipf's frequencies, as running text or
as tab-separated pairs. Each launch is a process of its own that does all that `train` does before
its first step: it splits the corpus, learns a tokenizer, tokenizes and packs.
"""

import argparse
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import tformer
from benchmarks.contenders import peak_resident

EXPERIMENTS = ("language_model", "translation", "cloze")


def write_text(path: Path, megabytes: int, pairs: bool) -> None:
    """Writes made-up sentences of about fifteen words."""
    random = np.random.default_rng(0)
    letters = random.integers(97, 123, (200_000, 12), np.uint8)
    lengths = 2 + np.log2(np.arange(1, len(letters) + 1)).astype(int) // 2
    words = np.array([bytes(row[:n]) + b" " for row, n in zip(letters, lengths, strict=True)], "O")
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            ends = random.integers(6, 26, 10_000).cumsum()
            text = words[(len(words) ** random.random(ends[-1])).astype(int) - 1]
            text[ends - 1] = b".\n"
            text[ends[::2] - 1] = b".\t" if pairs else b".\n"
            file.write(b"".join(text))


def launch(name: str, path: Path, with_steps: bool) -> tuple[float, int, float | None]:
    """Seconds to the first batch, the peak memory, and a batch's time as a share of a step's."""
    import jax

    from tformer.devices.allocator import keep_freed_memory
    from tformer.devices.mesh import make_mesh
    from tformer.training.feeding import Feeder
    from tformer.training.optimizers import optimizer_for
    from tformer.training.step import Frozen, compile_step, init_state

    keep_freed_memory()
    logging.disable()
    experiment, text_task = (
        tformer.load_experiment(name, {"data.train": str(path)}),
        tformer.text_task,
    )
    start = time.perf_counter()
    task = text_task(experiment)
    task.batch(1)
    seconds, peak = time.perf_counter() - start, peak_resident()
    if not with_steps:
        return seconds, peak, None
    optimizer, key, shares = optimizer_for(experiment), jax.random.key(0), []
    feed = Feeder(task.batch, mesh := make_mesh(experiment.mesh), 1)
    jax.set_mesh(mesh)
    state = jax.jit(lambda: init_state(task.init(key), optimizer, experiment.train))()
    step = compile_step(task.loss, optimizer, experiment.train)
    for number in range(1, 12):
        start = time.perf_counter()
        batch = jax.block_until_ready(feed(number))
        ready = time.perf_counter()
        state, _ = jax.block_until_ready(step(state, Frozen(), batch, key, number, 1e-4))
        shares.append((ready - start) / (time.perf_counter() - ready))
    return seconds, peak, statistics.median(shares)


def main() -> None:
    """Prints a row for each experiment and size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", nargs="+", type=int, default=[100, 1000])
    parser.add_argument("--experiments", nargs="+", choices=EXPERIMENTS, default=EXPERIMENTS[:2])
    arguments = parser.parse_args()
    print(f"{'':<16}{'MB':>6}{'build s':>9}{'s/GB':>7}{'peak MB':>9}{'reopen s':>10}  batch/step")
    for name in arguments.experiments:
        for megabytes in arguments.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["XDG_CACHE_HOME"], path = folder, Path(folder, "corpus.txt")
                write_text(path, megabytes, pairs=name == "translation")
                with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
                    build, peak, _ = pool.apply(launch, (name, path, False))
                    reopen, _, share = pool.apply(launch, (name, path, True))
            figures = f"{build:>9.0f}{1000 * build / megabytes:>7.0f}{peak / 1e6:>9,.0f}"
            print(f"{name:<16}{megabytes:>6}{figures}{reopen:>10.1f}{share:>12.1%}", flush=True)


if __name__ == "__main__":
    main()
