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
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tformer.config.sections import TrainConfig
from tformer.data.cache import fingerprint
from tformer.devices.failures import is_out_of_memory
from tformer.devices.mesh import on_mesh_of_first_argument
from tformer.devices.processes import by_first, in_any
from tformer.devices.sharding import with_shardings
from tformer.errors import RunError, TformerError
from tformer.kernels.mesh import replicated
from tformer.runs.folder import RunFolder, saved_steps
from tformer.runs.storage import StoragePath

BASE = "base"


class _Save(NamedTuple):
    """A checkpoint that waits to be written: its `items`, and their checksums in a like tree."""

    step: int
    items: dict[str, Any]
    sums: dict[str, Any]
    is_milestone: bool = False


class CheckpointWriter:
    """Saves a run's checkpoints in the background, one at a time and in the order of their steps.

    Use it as a context manager, which waits for the last one. All processes make the same calls.
    """

    def __init__(self, run: RunFolder, train: TrainConfig) -> None:
        self._run, self._keep = run, train.keep_checkpoints
        self._steps: list[int] = by_first(lambda: saved_steps(run))
        self._has_base = bool(self._steps)
        self._best: _Save | None = None
        self._waiting: list[_Save] = []
        self._writing: tuple[Any, contextlib.ExitStack] | None = None

    def is_best(self, step: int) -> bool:
        """Whether `train.select` prefers this validated step to each one that is kept so far."""
        held = [self._best.step] if self._best else []
        return by_first(lambda: self._run.best_step([*self._steps, *held, step]) == step)

    def keep_best(self, step: int, items: dict[str, Any]) -> None:
        """Holds a copy of the best step so far in the host's memory, until the next save.

        A run that is killed before then resumes from an earlier step, and finds this one again.
        """
        self._best = None  # It is freed before its successor is made.
        self._best = self._copy(step, items)

    def save(self, step: int, items: dict[str, Any], is_milestone: bool = False) -> None:
        """Starts to write this step, after any best one. It waits only for an earlier save."""
        self.wait()
        best = self._best
        latest = best if best and best.step == step else self._copy(step, items)
        self._waiting = [best] if best and best is not latest and not self.is_best(step) else []
        self._waiting.append(latest._replace(is_milestone=is_milestone))
        self._best = None
        self._write_next()

    def poll(self) -> None:
        """Raises if a write has failed, and starts the next if one has ended. It does not wait."""
        if self._writing and not in_any(self._writing[0].is_saving_in_progress())[0]:
            self._write_next()

    def wait(self) -> None:
        """Returns when each step that was given to `save` is written."""
        while self._writing:
            self._write_next()

    def __enter__(self) -> "CheckpointWriter":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Finishes the writes. After an error, the best step that is held is saved too."""
        if not error:
            self.wait()
        # Any other error may be of this process alone, and the others would never join in.
        elif jax.process_count() == 1 or isinstance(error, TformerError):
            with contextlib.suppress(RunError):  # It must not hide the first error.
                self.wait()
                if self._best:
                    self.save(self._best.step, self._best.items)
                    self.wait()

    def _copy(self, step: int, items: dict[str, Any]) -> _Save:
        """Copies the items to the host, because the next training step overwrites their arrays.

        The item `BASE` never changes, so it is written here, once, and not copied.
        """
        if base := items.get(BASE):
            items = {name: x for name, x in items.items() if name != BASE}
            if not self._has_base:
                _save_base(self._run, base)
                self._has_base = True
        return _Save(step, jax.tree.map(_on_host, items), jax.tree.map(_checksum, items))

    def _write_next(self) -> None:
        """Waits for the write in progress, and starts the next one if there is any.

        Orbax deletes old steps only once the new one is whole. The latest `train.keep_checkpoints`
        stay, with the best, the one in `results.json`, and every milestone. A milestone is marked
        in its own notes, so that no later launch with other flags can delete it.
        """
        from orbax.checkpoint import v1 as ocp

        ended, self._writing = self._writing, None
        if ended:
            ended[1].close()
        if not self._waiting:
            return
        run, (step, items, sums, is_milestone) = self._run, self._waiting.pop(0)

        def lasting() -> list[int | None]:
            run.upload_logs()  # No row up to a saved step may be lost.
            steps = saved_steps(run)
            milestones = [each for each in steps if _is_milestone(run, each)]
            return [*milestones, run.best_step(sorted({*steps, step})), run.scored_step()]

        policies = ocp.training.preservation_policies
        kept = [policies.LatestN(self._keep), policies.CustomSteps(by_first(lasting))]
        with contextlib.ExitStack() as writing:
            checkpointer = ocp.training.Checkpointer(
                writing.enter_context(_saving(run, f"step {step}")),
                preservation_policy=policies.AnyPreservationPolicy(kept),
                cleanup_tmp_directories=True,
            )
            writing.callback(checkpointer.close)
            noted = _notes_on(items, sums) | {"milestone": is_milestone}
            response = checkpointer.save_checkpointables_async(
                step, items, force=True, custom_metadata=noted
            )
            writing.callback(response.result)  # type: ignore[union-attr]
            self._writing = checkpointer, writing.pop_all()
        self._steps.append(step)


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
            noted, wanted = notes(run, step), with_shardings(shapes, mesh)
            checksum = _checksum if noted.get("checksum") == "sums" else _crc32
            items, sums = _load(folder / str(step), wanted, dtype, checksum)
        for name, digest in noted.get("digests", {}).items():
            found = jax.tree.leaves(sums.get(name))
            if found and _digest(found) != digest:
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


def _load(
    path: StoragePath, wanted: dict[str, Any], dtype: jnp.dtype | None, checksum: Callable
) -> tuple[Any, Any]:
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
            sums[at] = checksum(loaded[at])
            arrays[at] = loaded[at].astype(dtype) if at in changing else loaded[at]
        del loaded
    return jax.tree.unflatten(tree, arrays), jax.tree.unflatten(tree, sums)


def notes(run: RunFolder, step: int | str) -> dict[str, Any]:
    """A checkpoint's custom metadata, which the earliest runs lack.

    The file is read directly, because Orbax would first open every array.
    """
    file = run.path / "checkpoints" / str(step) / "_CHECKPOINT_METADATA"
    try:
        return json.loads(file.read_bytes())["custom_metadata"] or {}
    except (OSError, ValueError, KeyError) as error:
        raise RunError(f"{file} is damaged: {error}") from None


def in_saved_containers(params: Any, noted: dict[str, Any]) -> Any:
    """Loaded parameters in the containers that a checkpoint's notes spell out, if they do."""
    return restructured(params, ast.literal_eval(noted["tree"])) if noted.get("tree") else params


def restructured(loaded: Any, like: Any) -> Any:
    """The arrays that Orbax gave back in dicts and lists, in the containers of `like`, by path."""

    def keys(path: tuple) -> tuple[str, ...]:
        return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)

    leaves = {keys(path): leaf for path, leaf in jax.tree.leaves_with_path(loaded)}
    return jax.tree.map_with_path(lambda path, _: leaves[keys(path)], like)


def _save_base(run: RunFolder, params: Any) -> None:
    from orbax.checkpoint import v1 as ocp

    with _saving(run, "the frozen weights") as folder:
        items = {"params": params}
        noted = _notes_on(items, jax.tree.map(_checksum, items))
        ocp.save_checkpointables(folder / BASE, items, overwrite=True, custom_metadata=noted)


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


def _on_host(leaf: Any) -> Any:
    """A copy of an array in the host's memory, sharded as it was. The transfer is asynchronous."""
    if not isinstance(leaf, jax.Array):
        return leaf
    return jax.device_put(leaf, leaf.sharding.with_memory_kind("pinned_host"), may_alias=False)


def _notes_on(items: dict[str, Any], sums: dict[str, Any]) -> dict[str, Any]:
    digests = {name: _digest(jax.tree.leaves(x)) for name, x in sums.items()}
    return {"checksum": "sums", "digests": digests, "tree": _tree_literal(items["params"])}


def _digest(checksums: Iterable[Any]) -> str:
    """The fingerprint of an item's arrays, which does not depend on their order or containers."""
    return fingerprint(sorted(np.asarray(each).tolist() for each in checksums))


def _checksum(leaf: Any) -> Any:
    """For each axis of an array, a sum of its bits that weights each index of that axis otherwise.

    Sums of integers do not depend on their order, so each device adds up its own shard, and any
    mesh gives the same result. On a single CPU, NumPy does it, which needs no compilation.
    """
    leaf = _as_numbers(leaf)
    if isinstance(leaf, jax.Array) and [each.platform for each in leaf.devices()] != ["cpu"]:
        return _weighted_sums_on_devices(leaf)
    return _weighted_sums(np.asarray(leaf), np)


def _weighted_sums(x: Any, xp: Any = jnp) -> Any:
    words = xp.atleast_1d(x).view(f"uint{8 * min(x.dtype.itemsize, 4)}")
    totals = []
    for axis, size in enumerate(words.shape):
        sums = words.sum(tuple({*range(words.ndim)} - {axis}), dtype=xp.uint32)
        odd = (2 * xp.arange(size, dtype=xp.uint32) + 1) * xp.uint32(2654435761)
        totals.append((sums * odd).sum(dtype=xp.uint32))
    return xp.stack(totals)


_weighted_sums_on_devices = on_mesh_of_first_argument(
    jax.jit(lambda x: replicated(_weighted_sums(x)))
)


def _crc32(leaf: Any) -> int | None:
    """The checksum of checkpoints whose notes name none. A cluster cannot take it by shard."""
    if jax.process_count() > 1:
        return None
    return zlib.crc32(np.ascontiguousarray(_as_numbers(leaf)).reshape(-1).view(np.uint8).data)


def _as_numbers(leaf: Any) -> Any:
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else leaf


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
