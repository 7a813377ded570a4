"""Trains the `numbers` recipe with a break in it, compares it with an unbroken run, and decodes."""

import contextlib
import sys
import tempfile
from pathlib import Path

import jax

import tformer
from tformer.data.number_words import dutch, english
from tformer.devices.allocator import keep_freed_memory

BREAK, COMPARED = 50, 100  # Steps.
NUMBERS = range(73, 1_000_000, 9973)
_LEARNED = 0.9  # The share of those that a sound run gets right, at the least.


class _Stop(Exception):
    """Ends a launch, which saves its run first."""


def losses_until(last: int | None, workdir: Path) -> dict[int, float]:
    """Trains or resumes to that step, or to the end, and returns each step's loss."""
    losses = {}

    def note(row: dict) -> None:
        if row["split"] == "train":
            losses[row["step"]] = row["loss"]
            if row["step"] == last:
                raise _Stop

    with contextlib.suppress(_Stop):
        experiment = tformer.load_experiment("numbers", {"train.log_every": 1})
        tformer.train(experiment, workdir, on_metrics=note)
    return losses


def resumes_soundly(unbroken: dict[int, float], broken: dict[int, float]) -> bool:
    """Says whether the resume was exact. It is not at fault if the runs differed before it."""
    gaps = {step: abs(broken[step] - loss) for step, loss in unbroken.items()}
    first = min((step for step, gap in gaps.items() if gap), default=None)
    if first is None:
        print(f"The resume after step {BREAK} was exact: {len(gaps)} losses agree bit for bit")
        return True
    print(f"The resume was not exact: from step {first}, losses differ by {max(gaps.values()):.0e}")
    if first <= BREAK:
        print("That is before the break, so this device does not repeat its own arithmetic.")
        print("On a GPU, set XLA_FLAGS=--xla_gpu_deterministic_ops=true for exact runs.")
    return first <= BREAK


def main() -> int:
    """Fails if the break changed the run, or if the model has not learned."""
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
        unbroken = losses_until(COMPARED, folder / "unbroken")
        before, after = (losses_until(last, folder / "broken") for last in (BREAK, None))
        assert min(after) == BREAK + 1, "the second launch did not go on from the break"
        print(
            f"In {max(after)} steps the loss fell from {before[1]:.2f} to {after[max(after)]:.2f}"
        )
        is_sound = resumes_soundly(unbroken, before | after)
        outputs = tformer.load(folder / "broken").translate(map(english, NUMBERS))
    right = sum(output == dutch(n) for n, output in zip(NUMBERS, outputs, strict=True))
    print(f"{right} of {len(NUMBERS)} translations are right; {english(NUMBERS[0])}: {outputs[0]}")
    return int(not is_sound or right < _LEARNED * len(NUMBERS))


if __name__ == "__main__":
    sys.exit(main())
