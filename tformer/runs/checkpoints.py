"""A run's Orbax checkpoints: `checkpoints/STEP/ITEM`, each step written whole or not at all."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from tformer.errors import RunError
from tformer.runs.folder import RunFolder


def saved_steps(run: RunFolder) -> list[int]:
    """In rising order. A save in progress has a longer name, until Orbax renames it."""
    return sorted(
        int(path.name) for path in run.path.glob("checkpoints/*") if path.name.isdecimal()
    )


def choose_step(run: RunFolder, step: int | str | None) -> int:
    """Resolves "best", "latest" or a number. None is the step of the results, else the best."""
    steps = saved_steps(run)
    if not steps:
        raise RunError(f"{run.path} has no checkpoint yet")
    step = (run.scored_step() or "best") if step is None else step
    if step == "best":
        return run.best_step(steps) or steps[-1]
    if step == "latest":
        return steps[-1]
    if str(step) not in map(str, steps):
        kept = ", ".join(map(str, steps))
        raise RunError(f"{run.path} has no step {step}: --step takes best, latest, {kept}")
    return int(str(step))


def placement() -> jax.sharding.Sharding:
    """Where parameters live: on this process's first device."""
    return jax.sharding.make_single_device_sharding(jax.local_devices()[0])


def restore(run: RunFolder, step: int, shapes: dict[str, Any]) -> dict[str, Any]:
    """Loads the items named in `shapes` onto this process's device, wherever they were saved.

    An item whose shapes are None is loaded as it was saved.
    """
    from orbax.checkpoint import v1 as ocp

    def placed(leaf: Any) -> Any:
        if hasattr(leaf, "shape"):
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=placement())
        return leaf

    path = run.path / "checkpoints" / str(step)
    try:
        with _plain_name(run) as folder:
            if unknown := [name for name, item in shapes.items() if item is None]:
                saved = ocp.checkpointables_metadata(folder / str(step)).metadata
                shapes = shapes | {name: saved[name] for name in unknown}
            return ocp.load_checkpointables(folder / str(step), jax.tree.map(placed, shapes))
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        raise RunError(
            f"{path} is damaged, or does not fit config.json ({_root_cause(error)}); load another "
            "--step, or move this one away to resume from the one before"
        ) from error


def save(run: RunFolder, step: int, items: dict[str, Any], keep: int) -> None:
    """Returns once the step is on the disk, and only then deletes those that it makes needless."""
    from orbax.checkpoint import v1 as ocp

    try:
        with (
            _plain_name(run) as folder,
            ocp.training.Checkpointer(
                folder, preservation_policy=_Keep(run, keep), cleanup_tmp_directories=True
            ) as checkpointer,
        ):
            checkpointer.save_checkpointables(step, items, force=True)
    except Exception as error:
        raise RunError(
            f"cannot save step {step} in {run.path}; earlier checkpoints are intact, and the same "
            f"command resumes: {_root_cause(error)}"
        ) from error


@contextlib.contextmanager
def _plain_name(run: RunFolder) -> Iterator[Path]:
    """The checkpoints' folder, through a link if Orbax would misread its path.

    Orbax takes the path for a glob pattern and under `runs/[a]` silently saves an unreadable step.
    """
    if not set("[*?\\") & set(run.path.as_posix()):
        yield run.path / "checkpoints"
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run").symlink_to(run.path)
        yield Path(folder, "run", "checkpoints")


@dataclasses.dataclass
class _Keep:
    """Orbax's preservation policy: the latest few, the best, and the one in `results.json`."""

    run: RunFolder
    latest: int

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        kept = {*sorted(steps)[-self.latest :], self.run.best_step(steps), self.run.scored_step()}
        return [step in kept for step in steps]


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).split(" [")[0]  # TensorStore appends its whole spec in brackets.
