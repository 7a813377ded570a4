"""What diagnostics cost, what mixing costs, and whether token ids train as their text does.

    python -m benchmarks.controls FOLDER [diagnostics] [mixing] [ids]

FOLDER holds Tiny Shakespeare's `input.txt`.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

_LAUNCH = [sys.executable, str(Path(__file__).parents[1] / "launch.py")]


def diagnostics(text: Path, scratch: Path) -> None:
    """Times a step of `architectures` and the diagnostics of that step, in turns."""
    import jax

    import tformer
    from tformer.devices.allocator import keep_freed_memory
    from tformer.devices.mesh import make_mesh
    from tformer.runs.folder import RunFolder
    from tformer.training.job import Job, make_programs
    from tformer.training.step import Frozen

    keep_freed_memory()
    experiment = tformer.load_experiment("architectures", {"data.dir": str(text.parent)})
    task, seconds = tformer.text_task(experiment), []
    with jax.set_mesh(mesh := make_mesh(experiment.mesh)):
        programs = make_programs(experiment, task, mesh)
        job = Job(experiment, task, programs, RunFolder(scratch), mesh)
        state, _ = programs.init(job.keys[0])
        for arguments in map(job.inputs, range(1, 31)):
            start = time.perf_counter()
            jax.block_until_ready(programs.diagnose(state, Frozen(), *arguments, by_layer=True))
            between = time.perf_counter()
            state, _ = jax.block_until_ready(programs.step(state, Frozen(), *arguments))
            seconds.append((between - start, time.perf_counter() - between))
    diagnosis, step = map(statistics.median, zip(*seconds[1:], strict=True))
    print(f"A step takes {step:.3f} s, and its diagnosis {diagnosis / step:.2f} times as long")
    print(f"Their first calls, which compile: {seconds[0][1]:.1f} s and {seconds[0][0]:.1f} s")


def mixing(text: Path, scratch: Path) -> None:
    """The peak memory of a warm launch on 20 million ids, on 60 million, and on both at 3:1."""
    for name, size in (("a", 20_000_000), ("b", 60_000_000)):
        with (scratch / f"{name}.bin").open("wb") as file:
            for part in range(size // 1_000_000):  # A child's peak is at least its parent's.
                np.random.default_rng([size, part]).integers(65, size=1_000_000, dtype="u2").tofile(
                    file
                )
    flags = ["--experiment=language_model", f"--data.dir={scratch}", "--model.vocab_size=65"]
    flags += ["--model.d_model=16", "--model.decoder_layers=1", "--train.steps=200"]
    flags += ["--data.held_out=0.001"]
    for data in (["a.bin"], ["b.bin"], ["a.bin,b.bin", "--data.weights=3,1"]):
        for _ in range(2):
            workdir = tempfile.mkdtemp(dir=scratch)
            peak = _launch(*flags, f"--workdir={workdir}", f"--data.train={data[0]}", *data[1:])
        print(f"{' '.join(data)}: {peak:,.0f} MB", flush=True)


def ids(text: Path, scratch: Path) -> None:
    """The validation loss of `architectures` by seed: on the text, and on two `.bin` files of it.

    These hold the ids of the text's own tokenizer, or nanoGPT's, of just the 65 characters.
    """
    from tformer import Tokenizer

    def sweep(name: str, *flags: str) -> None:
        seeds = "sweep", "--experiment=architectures", "--vary=train.seed=0,1,2"
        _launch(*seeds, *flags, f"--workdir={scratch / name}")
        files = sorted(scratch.glob(f"{name}/trials/*/results.json"))
        losses = [json.loads(file.read_bytes())["valid"]["loss"] for file in files]
        each = " ".join(f"{loss:.4f}" for loss in losses)
        print(f"{name}: {each}; mean {statistics.mean(losses):.4f}", flush=True)

    sweep("text", f"--data.dir={text.parent}")
    tokenizer = Tokenizer(scratch / "text/trials/train.seed=0/tokenizer.json")
    own = np.array(tokenizer.encode(text.read_text("utf-8")))
    dense = np.unique(own, return_inverse=True)[1]
    for found, size in ((own, tokenizer.vocab_size), (dense, dense.max() + 1)):
        for name, part in zip(
            ("train", "val"), np.split(found, [int(0.9 * len(found))]), strict=True
        ):
            part.astype(np.uint16).tofile(scratch / f"{name}.bin")
        files = f"--data.dir={scratch}", "--data.train=train.bin", "--data.valid=val.bin"
        sweep(f"ids of {size}", *files, f"--model.vocab_size={size}")


def _launch(*argv: str) -> float:
    """Runs a launch, and returns its peak memory in MB."""
    quiet = subprocess.DEVNULL
    _, status, usage = os.wait4(
        subprocess.Popen([*_LAUNCH, *argv], stdout=quiet, stderr=quiet).pid, 0
    )
    if status:
        raise SystemExit(f"tformer {' '.join(argv)} failed")
    return usage.ru_maxrss / 1e3


def main() -> None:
    """Runs the parts that are named, or all."""
    folder, *names = sys.argv[1:]
    for part in (mixing, ids, diagnostics):
        if part.__name__ in names or not names:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(folder, "input.txt").resolve(), Path(scratch))


if __name__ == "__main__":
    main()
