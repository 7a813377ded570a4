"""A run's Orbax checkpoints: `checkpoints/STEP/ITEM`, each step written whole or not at all.

Orbax checks no array's bytes, and gives every container back as a dict or a list. So each step has
notes in its custom metadata: the `digests` of its items, the `tree` of its parameters, and whether
it is a `milestone`. Under LoRA a step holds only what is trained, and `checkpoints/base` the rest.
"""

import ast
import contextlib
import json
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from tformer.data.cache import fingerprint
from tformer.devices.failures import is_out_of_memory
from tformer.devices.processes import by_first
from tformer.devices.sharding import with_shardings
from tformer.errors import RunError
from tformer.runs.folder import RunFolder, saved_steps
from tformer.runs.storage import StoragePath

BASE = "base"


def is_best(run: RunFolder, step: int) -> bool:
    """Whether `train.select` prefers this step to every saved step."""
    return by_first(lambda: run.best_step([*saved_steps(run), step]) == step)


def choose_step(run: RunFolder, step: int | str | None) -> int:
    """The saved step that "best", "latest" or a number means.

    None means the step of `results.json`, or else the best.
    """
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


def restore(
    run: RunFolder,
    step: int | str,
    shapes: dict[str, Any],
    mesh: Mesh,
    dtype: jnp.dtype | None = None,
) -> dict[str, Any]:
    """Loads the items named in `shapes` onto the mesh, whichever mesh they were saved from.

    An item whose shapes are None is loaded as it was saved. With a `dtype`, floats are cast to it.
    """
    from orbax.checkpoint import v1 as ocp

    path = run.path / "checkpoints" / str(step)
    try:
        with _glob_safe_folder(run) as folder:
            if unknown := [name for name, item in shapes.items() if item is None]:
                saved = ocp.checkpointables_metadata(folder / str(step)).metadata
                shapes = shapes | {name: saved[name] for name in unknown}
            items, sums = _load(folder / str(step), with_shardings(shapes, mesh), dtype)
        for name, digest in notes(run, step).get("digests", {}).items():
            if name in items and _digest(jax.tree.leaves(sums[name])) != digest:
                raise RunError(f"the arrays of {name} are not those that were saved")
        return items
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        if is_out_of_memory(error):
            raise RunError(f"{path} does not fit in memory: split it with --mesh.fsdp") from error
        cure = "load another --step, or move this one away to resume from the one before"
        raise RunError(
            f"{path} is damaged, or does not fit config.json ({_root_cause(error)}); "
            + ("every step of this LoRA run needs it" if step == BASE else cure)
        ) from error


def _load(path: StoragePath, wanted: dict[str, Any], dtype: jnp.dtype | None) -> tuple[Any, Any]:
    """The items, and the checksum of each array as it was saved.

    Arrays that change their dtype are read one at a time, the largest first, so that no copy of
    the whole is made.
    """
    from orbax.checkpoint import v1 as ocp

    def changes(leaf: Any) -> bool:
        is_float = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
        return is_float and dtype is not None and leaf.dtype != dtype

    leaves, tree = jax.tree.flatten(wanted)
    changing = [at for at, leaf in enumerate(leaves) if changes(leaf)]
    changing.sort(key=lambda at: -leaves[at].size)
    arrays, sums = [*leaves], [0] * len(leaves)
    for group in filter(None, [*([at] for at in changing), {*range(len(leaves))} - {*changing}]):
        asked = [x if at in group else ocp.PLACEHOLDER for at, x in enumerate(leaves)]
        loaded = jax.tree.leaves(ocp.load_checkpointables(path, jax.tree.unflatten(tree, asked)))
        for at in group:
            sums[at] = _checksum(loaded[at])
            arrays[at] = loaded[at].astype(dtype) if at in changing else loaded[at]
        del loaded
    return jax.tree.unflatten(tree, arrays), jax.tree.unflatten(tree, sums)


def notes(run: RunFolder, step: int | str) -> dict[str, Any]:
    """A checkpoint's custom metadata, which is empty in format 1.

    The file is read directly, because Orbax would first open every array.
    """
    file = run.path / "checkpoints" / str(step) / "_CHECKPOINT_METADATA"
    try:
        return json.loads(file.read_bytes())["custom_metadata"] or {}
    except (OSError, ValueError, KeyError) as error:
        raise RunError(f"{file} is damaged: {error}") from None


def as_tree(loaded: Any, literal: str) -> Any:
    """`restructured`, with the containers that the `tree` in a checkpoint's notes spells out."""
    return restructured(loaded, ast.literal_eval(literal))


def restructured(loaded: Any, like: Any) -> Any:
    """The arrays that Orbax gave back in dicts and lists, in the containers of `like`, by path."""

    def keys(path: tuple) -> tuple[str, ...]:
        return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)

    leaves = {keys(path): leaf for path, leaf in jax.tree.leaves_with_path(loaded)}
    return jax.tree.map_with_path(lambda path, _: leaves[keys(path)], like)


def save(
    run: RunFolder, step: int, items: dict[str, Any], keep: int, is_milestone: bool = False
) -> None:
    """Writes a checkpoint, and only once it is on the disk deletes those no longer needed.

    The latest `keep` stay, with the best, the one in `results.json`, and every milestone. A
    milestone is marked in its own notes, so that no later launch with other flags can delete it.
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
    with (
        _saving(run, f"step {step}") as folder,
        ocp.training.Checkpointer(
            folder, preservation_policy=policy, cleanup_tmp_directories=True
        ) as checkpointer,
    ):
        metadata = _notes_on(items) | {"milestone": is_milestone}
        checkpointer.save_checkpointables(step, items, force=True, custom_metadata=metadata)


def save_base(run: RunFolder, params: Any) -> None:
    """Writes the frozen weights of a LoRA run, unless a saved step already goes with them."""
    from orbax.checkpoint import v1 as ocp

    if not by_first(lambda: saved_steps(run)):
        with _saving(run, "the frozen weights") as folder:
            items = {"params": params}
            metadata = _notes_on(items)
            ocp.save_checkpointables(folder / BASE, items, overwrite=True, custom_metadata=metadata)


@contextlib.contextmanager
def _saving(run: RunFolder, what: str) -> Iterator[StoragePath]:
    """Yields the checkpoints' folder, and turns a failure to write `what` into a `RunError`."""
    try:
        with _glob_safe_folder(run) as folder:
            yield folder
    except Exception as error:
        raise RunError(
            f"cannot save {what} in {run.path}; earlier checkpoints are intact, and the same "
            f"command resumes: {_root_cause(error)}"
        ) from error


def _notes_on(items: dict[str, Any]) -> dict[str, Any]:
    digests = {name: _digest(map(_checksum, jax.tree.leaves(x))) for name, x in items.items()}
    return {"digests": digests, "tree": _tree_literal(items["params"])}


def _digest(checksums: Iterable[int]) -> str:
    """The fingerprint of an item's arrays, which does not depend on their order or containers."""
    return fingerprint(sorted(checksums))


def _checksum(leaf: Any) -> int:
    """The CRC-32 of an array's bytes, on any mesh. No copy of the array stays on the host."""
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


def _tree_literal(tree: Any) -> str | None:
    """The tree's containers as a Python literal, or None if some are of custom classes."""
    text = repr(jax.tree.map(lambda _: 0, tree))
    with contextlib.suppress(ValueError, SyntaxError):
        if len({jax.tree.structure(each) for each in (ast.literal_eval(text), tree)}) == 1:
            return text
    return None


@contextlib.contextmanager
def _glob_safe_folder(run: RunFolder) -> Iterator[StoragePath]:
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
    """The message of the innermost exception that caused this one."""
    while error.__cause__:
        error = error.__cause__
    return str(error).split(" [")[0]  # TensorStore appends its whole spec in brackets.
