"""An experiment from start to finish: its task, the run folder, the loop, the results."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable
from pathlib import Path

import jax

from tformer.config.experiment import Experiment, flatten, override
from tformer.config.loading import load_experiment
from tformer.data.cache import fingerprint
from tformer.data.locate import absolute
from tformer.devices.failures import explained_failures
from tformer.devices.mesh import make_mesh
from tformer.devices.processes import by_first, in_any, is_first
from tformer.errors import ConfigError, RunError, one_line
from tformer.inference.model import Model
from tformer.runs import checkpoints
from tformer.runs.folder import Metrics, RunFolder
from tformer.runs.loading import load
from tformer.training.finetuning import with_starting_model
from tformer.training.job import Job, Programs, make_programs
from tformer.training.loop import fit
from tformer.training.task import Task, evaluate
from tformer.training.text import text_task

_PATHS = ("data.dir", "tokenizer.file", "train.init_from")
TO_SAVE_MEMORY = (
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
    run, mesh = RunFolder(workdir), make_mesh(experiment.mesh)
    experiment = settled(experiment, run)
    by_first(lambda: run.check_usable(experiment, None))  # Reading the data takes its time.
    task = build_task(experiment, run)
    _check_processes_agree(experiment, task, run)
    with jax.set_mesh(mesh):
        programs = make_programs(experiment, task, mesh)

    with contextlib.ExitStack() as held:
        start = by_first(lambda: claim(run, experiment, task, programs, held))
        if start is None:
            return by_first(run.results)
        if in_any(not run.config_file.exists())[0]:
            raise RunError(f"not every process sees {run.path}: give a --workdir on shared storage")
        job = Job(experiment, task, programs, run, mesh, start)
        try:
            with explained_failures(TO_SAVE_MEMORY), jax.set_mesh(mesh):
                fit(job)
                score(job)
        except Exception as error:
            if is_first():
                with contextlib.suppress(OSError):  # The disk may be what failed.
                    run.write_stopped("failed", one_line(error))
            raise
    _log.info("The run is in %s", run.path)
    return announce(job)


def settled(experiment: Experiment, run: RunFolder) -> Experiment:
    """With the architecture of `train.init_from`, and paths that hold from any directory."""
    own = experiment.tokenizer.file
    paths = {"data.dir": absolute(experiment.data.dir), "tokenizer.file": own and absolute(own)}
    return with_starting_model(override(experiment, paths), run)


def claim(
    run: RunFolder,
    experiment: Experiment,
    task: Task,
    programs: Programs,
    held: contextlib.ExitStack,
) -> int | None:
    """Locks the folder and sets it up. Returns the step to go on from, or None if none is left."""
    held.enter_context(run.locked())
    run.check_usable(experiment, task.fingerprints)
    start, steps = max(checkpoints.saved_steps(run), default=0), experiment.train.steps
    if run.results() and not start:
        raise RunError(f"{run.path} has results but no checkpoint: choose another --workdir")
    if start > steps:
        raise RunError(f"{run.path} is at step {start} already, past train.steps={steps}")
    if run.is_finished(steps, task.splits):
        _log.warning(
            "%s is finished, and these are its earlier results. Raise --train.steps to train "
            "on, or use `evaluate` to try another search",
            run.path,
        )
        return None
    if steps <= (warmup := experiment.optimizer.warmup_steps):
        _log.warning(
            "all %d steps are warm-up, in which the learning rate only rises: set "
            "--optimizer.warmup_steps, now %d, well below --train.steps",
            *(steps, warmup),
        )
    costs = {"parameters": programs.shapes.size, "flops_per_token": task.flops_per_token}
    run.write_setup(experiment, task.tokenizer, fingerprints=task.fingerprints, costs=costs)
    return start


def _check_processes_agree(experiment: Experiment, task: Task, run: RunFolder) -> None:
    """Processes that differ would hang, or train on nonsense. Only their data may lie apart."""
    values = {name: repr(x) for name, x in flatten(experiment).items() if name not in _PATHS}
    values["--workdir"] = str(run.path)
    values["the data"] = repr(task.fingerprints)
    values["the tokenizer"] = fingerprint(task.tokenizer and task.tokenizer.files())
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


def score(job: Job) -> None:
    """Writes the results of the best checkpoint."""
    task, run = job.task, job.run
    step = by_first(lambda: checkpoints.choose_step(run, "best"))
    _log.info("%sScoring the weights of step %d", job.label, step)
    shapes = {"params": job.programs.shapes.params}
    params = checkpoints.restore(run, step, shapes, job.mesh)["params"]
    origin = {"step": step, "trained_steps": job.experiment.train.steps}
    results = {split: evaluate(task, params, split, final=True) | origin for split in task.splits}
    by_first(lambda: run.write_results(results))


def announce(job: Job) -> dict[str, Metrics]:
    """Returns the results, once the experiment's callback has had them."""
    results, callback = by_first(job.run.results), job.experiment.on_metrics
    if callback and is_first():
        for split, metrics in results.items():
            callback({"split": split, **metrics, "final": True})
    return results
