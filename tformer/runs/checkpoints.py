"""A run's Orbax checkpoints: `checkpoints/STEP/ITEM`, each step written whole or not at all."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from tformer.devices.failures import is_out_of_memory
from tformer.devices.processes import by_first
from tformer.devices.sharding import placed
from tformer.errors import RunError
from tformer.runs.folder import RunFolder
from tformer.runs.storage import Place

_COMMITTED = "commit_success.txt"


def saved_steps(run: RunFolder) -> list[int]:
    """In rising order. Orbax marks a whole one by its name on a disk, and by a file elsewhere."""
    folder = run.path / "checkpoints"
    paths = [path for path in folder.iterdir() if path.name.isdecimal()] if folder.exists() else []
    whole = (each for each in paths if isinstance(each, Path) or (each / _COMMITTED).exists())
    return sorted(int(path.name) for path in whole)


def is_best(run: RunFolder, step: int) -> bool:
    """Whether no saved step has a lower validation loss."""
    return by_first(lambda: run.best_step([*saved_steps(run), step]) == step)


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


def restore(run: RunFolder, step: int, shapes: dict[str, Any], mesh: Mesh) -> dict[str, Any]:
    """Loads the items named in `shapes` onto the mesh, whichever one they were saved from.

    An item whose shapes are None is loaded as it was saved.
    """
    from orbax.checkpoint import v1 as ocp

    path = run.path / "checkpoints" / str(step)
    try:
        with _plain_name(run) as folder:
            if unknown := [name for name, item in shapes.items() if item is None]:
                saved = ocp.checkpointables_metadata(folder / str(step)).metadata
                shapes = shapes | {name: saved[name] for name in unknown}
            return ocp.load_checkpointables(folder / str(step), placed(shapes, mesh))
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        if is_out_of_memory(error):
            raise RunError(f"{path} does not fit in memory: split it with --mesh.fsdp") from error
        raise RunError(
            f"{path} is damaged, or does not fit config.json ({_root_cause(error)}); load another "
            "--step, or move this one away to resume from the one before"
        ) from error


def save(run: RunFolder, step: int, items: dict[str, Any], keep: int) -> None:
    """Returns once the step is on the disk, and only then deletes those that it makes needless.

    The latest `keep` stay, with the best and the one in `results.json`.
    """
    from orbax.checkpoint import v1 as ocp

    def kept() -> list[int | None]:
        steps = sorted({*saved_steps(run), step})
        return [*steps[-keep:], run.best_step(steps), run.scored_step()]

    policy = _Keep(by_first(kept))
    try:
        with (
            _plain_name(run) as folder,
            ocp.training.Checkpointer(
                folder, preservation_policy=policy, cleanup_tmp_directories=True
            ) as checkpointer,
        ):
            checkpointer.save_checkpointables(step, items, force=True)
    except Exception as error:
        raise RunError(
            f"cannot save step {step} in {run.path}; earlier checkpoints are intact, and the same "
            f"command resumes: {_root_cause(error)}"
        ) from error


@contextlib.contextmanager
def _plain_name(run: RunFolder) -> Iterator[Place]:
    """The checkpoints' folder, through a link if Orbax would misread its path.

    Orbax takes the path for a glob pattern and under `runs/[a]` silently saves an unreadable step.
    """
    if not set("[*?\\") & set(run.path.as_posix()):
        yield run.path / "checkpoints"
        return
    if not isinstance(run.path, Path):
        raise RunError("a folder in object storage cannot have [, *, ? or \\ in its name")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run").symlink_to(run.path)
        yield Path(folder, "run", "checkpoints")


@dataclasses.dataclass
class _Keep:
    """Orbax's preservation policy."""

    steps: list[int]

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        return [checkpoint.step in self.steps for checkpoint in checkpoints]


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).split(" [")[0]  # TensorStore appends its whole spec in brackets.
