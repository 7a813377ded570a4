"""A run's Orbax checkpoints: `checkpoints/STEP/ITEM`, each step written whole or not at all.

Orbax checks no array's bytes, and gives every container back as a dict or a list. So each step has
notes in its custom metadata: the `digests` of its items, the `tree` of its parameters, and whether
it is a `milestone`. Under LoRA a step holds only what is trained, and `checkpoints/base` the rest.
"""

import ast
import concurrent.futures
import contextlib
import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tformer.config.sections import TrainConfig
from tformer.devices.failures import is_out_of_memory
from tformer.devices.processes import by_first, in_any
from tformer.devices.sharding import with_shardings
from tformer.errors import RunError, TformerError
from tformer.runs import checksums
from tformer.runs.folder import RunFolder, StoragePath, saved_steps

BASE = "base"
_PATIENCE_SECONDS = 0.05  # A save that is summed within this time starts before the next step.
_log = logging.getLogger(__name__)


class _Save(NamedTuple):
    """A checkpoint that waits to be written. A thread works out the `sums` of its items."""

    step: int
    items: dict[str, Any]
    sums: concurrent.futures.Future
    is_milestone: bool


class CheckpointWriter:
    """Saves a run's checkpoints in the background, one at a time and in the order of their steps.

    Use it as a context manager, which waits for the last one. All processes make the same calls.
    """

    def __init__(self, run: RunFolder, train: TrainConfig) -> None:
        self._run, self._keep = run, train.keep_checkpoints
        self._steps: list[int] = by_first(lambda: saved_steps(run))
        self._has_base = bool(self._steps)
        self._best: dict[int, dict[str, Any]] = {}  # At most one step, with its items.
        self._waiting: list[_Save] = []
        self._checkpointer: Any = None  # Orbax's, while it writes.
        self._ending = contextlib.ExitStack()  # Closing it waits for that write.
        self._thread = concurrent.futures.ThreadPoolExecutor(1)

    def is_best(self, step: int) -> bool:
        """Whether `train.select` prefers this validated step to each one that is kept so far."""
        return by_first(lambda: self._run.best_step([*self._steps, *self._best, step]) == step)

    def keep_best(self, step: int, items: dict[str, Any]) -> None:
        """Holds a copy of the best step so far in the host's memory, until the next save.

        A run that is killed before then resumes from an earlier step, and finds this one again.
        """
        self._best.clear()  # It is freed before its successor is made.
        self._best[step] = self._copy(items)

    def save(self, step: int, items: dict[str, Any], is_milestone: bool = False) -> None:
        """Starts to write this step, after any best one. It waits only for an earlier save."""
        self.wait()
        if step not in self._best and self._best and self.is_best(step):
            self._best.clear()
        copies, self._best = self._best | {step: self._best.get(step) or self._copy(items)}, {}
        for number, copy in copies.items():
            sums = self._thread.submit(jax.tree.map, checksums.checksum, copy)
            self._waiting.append(_Save(number, copy, sums, is_milestone and number == step))
            self._steps.append(number)
        concurrent.futures.wait([self._waiting[0].sums], _PATIENCE_SECONDS)
        self.poll()

    def poll(self) -> None:
        """Raises if a write has failed, and starts the next if it is ready. It does not wait."""
        if self._checkpointer or self._waiting:
            is_writing = bool(self._checkpointer) and self._checkpointer.is_saving_in_progress()
            if not any(in_any(is_writing, not all(x.sums.done() for x in self._waiting[:1]))):
                self._write_next()

    def wait(self) -> None:
        """Returns when each step that was given to `save` is written."""
        while self._checkpointer or self._waiting:
            self._write_next()

    def __enter__(self) -> "CheckpointWriter":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Finishes the writes. After an error, the best step that is held is saved too."""
        with self._thread:
            if not error:
                self.wait()
            # Any other error may be of this process alone, and the others would never join in.
            elif jax.process_count() == 1 or isinstance(error, TformerError):
                try:
                    for step, items in list(self._best.items()):
                        self.save(step, items)
                    self.wait()
                except RunError as failure:  # It must not hide the first error.
                    _log.warning("%s", failure)

    def _copy(self, items: dict[str, Any]) -> dict[str, Any]:
        """Copies the items to the host, because the next training step overwrites their arrays.

        The item `BASE` never changes, so it is written here, once, and not copied.
        """
        if BASE in items and not self._has_base:
            _save_base(self._run, items[BASE])
            self._has_base = True
        return {name: jax.tree.map(_on_host, x) for name, x in items.items() if name != BASE}

    def _write_next(self) -> None:
        """Waits for the write in progress, and starts the next one if there is any.

        After a failure nothing more is written, as a later step would hide that the best is lost.
        """
        waiting, best = self._waiting, self._best
        self._waiting, self._best, self._checkpointer = [], {}, None
        self._ending.close()
        if waiting:
            self._start(waiting[0])
        self._waiting, self._best = waiting[1:], best

    def _start(self, save: _Save) -> None:
        """Hands a step to Orbax, which deletes old steps only once the new one is whole.

        The latest `train.keep_checkpoints` stay, with the best, the one in `results.json`, and
        each milestone. A milestone is marked in its own notes, so that no later launch deletes it.
        """
        from orbax.checkpoint import v1 as ocp

        run, step = self._run, save.step

        def lasting() -> list[int | None]:
            run.upload_logs()  # No row up to a saved step may be lost.
            steps = saved_steps(run)
            milestones = [each for each in steps if _is_milestone(run, each)]
            return [*milestones, run.best_step(sorted({*steps, step})), run.scored_step()]

        policies = ocp.training.preservation_policies
        noted = _notes_on(save.items, save.sums.result()) | {"milestone": save.is_milestone}
        with contextlib.ExitStack() as ending:
            folder = ending.enter_context(_saving(run, f"step {step}"))
            kept = [policies.LatestN(self._keep), policies.CustomSteps(by_first(lasting))]
            checkpointer = ocp.training.Checkpointer(
                folder,
                preservation_policy=policies.AnyPreservationPolicy(kept),
                cleanup_tmp_directories=True,
            )
            ending.callback(checkpointer.close)
            response = checkpointer.save_checkpointables_async(
                step, save.items, force=True, custom_metadata=noted
            )
            ending.callback(response.result)  # type: ignore[union-attr]
            self._checkpointer, self._ending = checkpointer, ending.pop_all()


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
            checksum, digest_of = checksums.CHECKSUMS[noted.get("checksum", "crc32")]
            items, sums = _load(folder / str(step), wanted, dtype, checksum)
        for name, digest in noted.get("digests", {}).items():
            found = jax.tree.leaves(sums.get(name))
            if found and digest_of(found) != digest:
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
        noted = _notes_on(items, jax.tree.map(checksums.checksum, items))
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
    digests = {name: checksums.digest(jax.tree.leaves(x)) for name, x in sums.items()}
    return {"checksum": "sums", "digests": digests, "tree": _tree_literal(items["params"])}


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
