"""A run's Orbax checkpoints: `checkpoints/STEP/ITEM`, each step written whole or not at all.

Orbax checks no array's bytes, and gives every container back as a dict or a list. So each step has
notes in its custom metadata: the `digests` of its items, the `tree` of its parameters, and whether
it is a `milestone`.
"""

import ast
import contextlib
import json
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from tformer.data.cache import fingerprint
from tformer.devices.failures import is_out_of_memory
from tformer.devices.processes import by_first
from tformer.devices.sharding import placed
from tformer.errors import RunError
from tformer.runs.folder import RunFolder, saved_steps
from tformer.runs.storage import Place


def is_best(run: RunFolder, step: int) -> bool:
    """Whether `train.select` prefers it to every saved step."""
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
        raise RunError(
            f"{run.path} has no step {step}: choose best, latest, {kept}. A run keeps more with "
            "--train.keep_every"
        )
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
            items = ocp.load_checkpointables(folder / str(step), placed(shapes, mesh))
        for name, digest in notes(run, step).get("digests", {}).items():
            if name in items and _digest(items[name]) != digest:
                raise RunError(f"the arrays of {name} are not those that were saved")
        return items
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        if is_out_of_memory(error):
            raise RunError(f"{path} does not fit in memory: split it with --mesh.fsdp") from error
        raise RunError(
            f"{path} is damaged, or does not fit config.json ({_root_cause(error)}); load another "
            "--step, or move this one away to resume from the one before"
        ) from error


def notes(run: RunFolder, step: int) -> dict[str, Any]:
    """Format 1 has none. The file is read as it is, for Orbax would first open every array."""
    file = run.path / "checkpoints" / str(step) / "_CHECKPOINT_METADATA"
    try:
        return json.loads(file.read_bytes())["custom_metadata"] or {}
    except (OSError, ValueError, KeyError) as error:
        raise RunError(f"{file} is damaged: {error}") from None


def as_tree(loaded: Any, tree: str) -> Any:
    """Parameters that were loaded without their shapes, with their tuples and integer keys."""

    def keys(path: tuple) -> tuple[str, ...]:
        return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)

    leaves = {keys(path): leaf for path, leaf in jax.tree.leaves_with_path(loaded)}
    return jax.tree.map_with_path(lambda path, _: leaves[keys(path)], ast.literal_eval(tree))


def save(
    run: RunFolder, step: int, items: dict[str, Any], keep: int, is_milestone: bool = False
) -> None:
    """Returns once the step is on the disk, and only then deletes those that it makes needless.

    The latest `keep` stay, with the best, the one in `results.json`, and every milestone. A step
    is marked as that itself, so that no later launch with other flags can delete it.
    """
    from orbax.checkpoint import v1 as ocp

    def lasting() -> list[int | None]:
        steps = saved_steps(run)
        milestones = [each for each in steps if _is_milestone(run, each)]
        return [*milestones, run.best_step(sorted({*steps, step})), run.scored_step()]

    policies = ocp.training.preservation_policies
    policy = policies.AnyPreservationPolicy(
        [policies.LatestN(keep), policies.CustomSteps(by_first(lasting))]
    )
    digests = {name: _digest(item) for name, item in items.items()}
    metadata: Any = {
        "digests": digests,
        "tree": _literal(items["params"]),
        "milestone": is_milestone,
    }
    try:
        with (
            _plain_name(run) as folder,
            ocp.training.Checkpointer(
                folder, preservation_policy=policy, cleanup_tmp_directories=True
            ) as checkpointer,
        ):
            checkpointer.save_checkpointables(step, items, force=True, custom_metadata=metadata)
    except Exception as error:
        raise RunError(
            f"cannot save step {step} in {run.path}; earlier checkpoints are intact, and the same "
            f"command resumes: {_root_cause(error)}"
        ) from error


def _digest(tree: Any) -> str:
    """Of each array's bytes, whatever the mesh and the containers. One is on the host at a time."""

    def of_leaf(leaf: Any) -> int:
        if isinstance(leaf, jax.Array):
            if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                leaf = jax.random.key_data(leaf)
            if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
                with jax.set_mesh(None):
                    leaf = multihost_utils.process_allgather(leaf, tiled=True)
            elif leaf.is_fully_addressable:
                # An array keeps the host's copy of itself alive, and a new view of it does not.
                shards = [shard.data for shard in leaf.addressable_shards]
                leaf = jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, shards)
        return zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)

    return fingerprint(sorted(map(of_leaf, jax.tree.leaves(tree))))


def _literal(tree: Any) -> str | None:
    """The containers as Python writes them, or None if some are of classes that only code has."""
    text = repr(jax.tree.map(lambda _: 0, tree))
    with contextlib.suppress(ValueError, SyntaxError):
        if len({jax.tree.structure(each) for each in (ast.literal_eval(text), tree)}) == 1:
            return text
    return None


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


def _is_milestone(run: RunFolder, step: int) -> bool:
    with contextlib.suppress(RunError):
        return notes(run, step).get("milestone", False)
    return False


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).split(" [")[0]  # TensorStore appends its whole spec in brackets.
