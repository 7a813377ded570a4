"""An experiment from start to finish: its task, the run folder, the loop, the results."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable
from pathlib import Path

import jax
from jax.sharding import Mesh

from tformer.config.experiment import Experiment, flatten, override
from tformer.config.loading import load_experiment
from tformer.data.cache import fingerprint
from tformer.data.locate import absolute
from tformer.devices.failures import explained_failures
from tformer.devices.mesh import make_mesh
from tformer.devices.processes import by_first, in_any, is_first
from tformer.errors import ConfigError, RunError
from tformer.runs import checkpoints
from tformer.runs.folder import Metrics, RunFolder
from tformer.runs.loading import load
from tformer.runs.model import Model
from tformer.training.loop import fit
from tformer.training.task import Task, evaluate
from tformer.training.text import text_task

_PATHS = ("data.dir", "tokenizer.file")
_TO_SAVE_MEMORY = (
    "more --train.micro_batches, --train.remat, --train.implementation=blockwise for long rows, "
    "a larger --mesh.fsdp or a smaller --decode.batch_size; `plan` estimates the need"
)
_log = logging.getLogger(__name__)


def train(
    experiment: Experiment | str | Path,
    workdir: str | Path,
    *,
    on_metrics: Callable[[Metrics], object] | None = None,
) -> Model:
    """Trains an experiment, or resumes it, as the command does, and returns the model.

    `on_metrics` is called after the experiment's own callback, with the same rows: each one of
    `metrics.jsonl`, and at the end each split's results, marked `"final": True`. If it raises,
    the run is saved first.
    """
    experiment = load_experiment(experiment)
    callbacks = [callback for callback in (experiment.on_metrics, on_metrics) if callback]
    watched = dataclasses.replace(
        experiment, on_metrics=lambda row: [callback(dict(row)) for callback in callbacks]
    )
    run_experiment(watched, workdir)
    return load(workdir, experiment=experiment, mesh=experiment.mesh)


def run_experiment(experiment: Experiment, workdir: str | Path) -> dict[str, Metrics]:
    """Trains or resumes, and returns the results. Bad input is refused before the folder exists."""
    run, own, mesh = RunFolder(workdir), experiment.tokenizer.file, make_mesh(experiment.mesh)
    paths = {"data.dir": absolute(experiment.data.dir), "tokenizer.file": own and absolute(own)}
    experiment, steps = override(experiment, paths), experiment.train.steps
    by_first(lambda: run.check_usable(experiment, None))  # Reading the data takes its time.
    task = build_task(experiment, run)
    _check_processes_agree(experiment, task, run)

    with contextlib.ExitStack() as held, explained_failures(_TO_SAVE_MEMORY):
        start = by_first(lambda: _claim(run, experiment, task, held))
        if start is None:
            return by_first(run.results)
        if in_any(not run.config_file.exists())[0]:
            raise RunError(f"not every process sees {run.path}: give a --workdir on shared storage")
        with jax.set_mesh(mesh):
            if start < steps:
                fit(experiment, task, run, start, mesh)
            results = _score_best(task, run, steps, mesh)
        by_first(lambda: run.write_results(results))
    _log.info("The run is in %s", run.path)
    for split, metrics in results.items() if experiment.on_metrics and is_first() else ():
        experiment.on_metrics({"split": split, **metrics, "final": True})  # type: ignore[misc]
    return results


def _claim(
    run: RunFolder, experiment: Experiment, task: Task, held: contextlib.ExitStack
) -> int | None:
    """Locks the folder and sets it up. Returns the step to go on from, or None if none is left."""
    held.enter_context(run.locked())
    run.check_usable(experiment, task.fingerprints)
    start, steps = max(checkpoints.saved_steps(run), default=0), experiment.train.steps
    results = run.results()
    if results and not start:
        raise RunError(f"{run.path} has results but no checkpoint: choose another --workdir")
    if start > steps:
        raise RunError(f"{run.path} is at step {start} already, past train.steps={steps}")
    if {results.get(split, {}).get("trained_steps") for split in task.splits} == {steps}:
        _log.warning(
            "%s is finished, and these are its earlier results. Raise --train.steps to train "
            "on, or use `evaluate` to try another search",
            run.path,
        )
        return None
    run.write_setup(experiment, task.tokenizer, task.fingerprints)
    return start


def _check_processes_agree(experiment: Experiment, task: Task, run: RunFolder) -> None:
    """Processes that differ would hang, or train on nonsense. Only their data may lie apart."""
    values = {name: repr(x) for name, x in flatten(experiment).items() if name not in _PATHS}
    values["--workdir"] = str(run.path)
    values["the data"] = repr(task.fingerprints)
    values["the tokenizer"] = fingerprint(task.tokenizer and task.tokenizer.to_json())
    first = by_first(lambda: values)
    differs = in_any(*(values.get(name) != value for name, value in first.items()))
    if any(differs):
        names = ", ".join(itertools.compress(first, differs))
        raise ConfigError(f"the processes differ in {names}: give all the same flags and files")


def build_task(experiment: Experiment, run: RunFolder) -> Task:
    """A run that has begun keeps its tokenizer: the task finds it as `tokenizer.file`."""
    if run.has_begun() and run.tokenizer_file.exists():
        experiment = override(experiment, {"tokenizer.file": str(run.tokenizer_file)})
    task = (experiment.task or text_task)(experiment)
    if not isinstance(task, Task):
        raise ConfigError(f"an experiment's task must return a tformer.Task, not {task!r}")
    return task


def _score_best(task: Task, run: RunFolder, steps: int, mesh: Mesh) -> dict[str, Metrics]:
    step = by_first(lambda: checkpoints.choose_step(run, "best"))
    _log.info("Scoring the weights of step %d", step)
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    params = checkpoints.restore(run, step, {"params": shapes}, mesh)["params"]
    origin = {"step": step, "trained_steps": steps}
    return {split: evaluate(task, params, split, final=True) | origin for split in task.splits}
