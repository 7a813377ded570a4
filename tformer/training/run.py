"""An experiment from start to finish: its task, the run folder, the loop, the results."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path

import jax

from tformer.config.experiment import Experiment, override
from tformer.config.loading import load_experiment
from tformer.data.locate import absolute
from tformer.errors import ConfigError, RunError
from tformer.runs import checkpoints
from tformer.runs.folder import Metrics, RunFolder
from tformer.runs.loading import load
from tformer.runs.model import Model
from tformer.training.loop import fit
from tformer.training.task import Task, evaluate
from tformer.training.text import text_task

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
    return load(workdir, experiment=experiment)


def run_experiment(experiment: Experiment, workdir: str | Path) -> dict[str, Metrics]:
    """Trains or resumes, and returns the results. Bad input is refused before the folder exists."""
    run, own = RunFolder(workdir), experiment.tokenizer.file
    paths = {"data.dir": absolute(experiment.data.dir), "tokenizer.file": own and absolute(own)}
    experiment = override(experiment, paths)
    run.check_usable(experiment, None)  # Before the task takes its time to read the data.
    task = build_task(experiment, run)

    with run.locked():
        run.check_usable(experiment, task.fingerprints)
        start, steps = max(checkpoints.saved_steps(run), default=0), experiment.train.steps
        if run.results() and not start:
            raise RunError(f"{run.path} has results but no checkpoint: choose another --workdir")
        if start > steps:
            raise RunError(f"{run.path} is at step {start} already, past train.steps={steps}")
        if {run.results().get(split, {}).get("trained_steps") for split in task.splits} == {steps}:
            _log.warning(
                "%s is finished, and these are its earlier results. Raise --train.steps to train "
                "on, or use `evaluate` to try another search",
                run.path,
            )
            return run.results()
        run.write_setup(experiment, task.tokenizer, task.fingerprints)
        if start < steps:
            fit(experiment, task, run, start)
        run.write_results(_score_best(task, run, steps))
    _log.info("The run is in %s", run.path)
    for split, metrics in run.results().items() if experiment.on_metrics else ():
        experiment.on_metrics({"split": split, **metrics, "final": True})  # type: ignore[misc]
    return run.results()


def build_task(experiment: Experiment, run: RunFolder) -> Task:
    """A run that has begun keeps its tokenizer: the task finds it as `tokenizer.file`."""
    if run.has_begun() and run.tokenizer_file.exists():
        experiment = override(experiment, {"tokenizer.file": str(run.tokenizer_file)})
    task = (experiment.task or text_task)(experiment)
    if not isinstance(task, Task):
        raise ConfigError(f"an experiment's task must return a tformer.Task, not {task!r}")
    return task


def _score_best(task: Task, run: RunFolder, steps: int) -> dict[str, Metrics]:
    step = checkpoints.choose_step(run, "best")
    _log.info("Scoring the weights of step %d", step)
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    params = checkpoints.restore(run, step, {"params": shapes})["params"]
    origin = {"step": step, "trained_steps": steps}
    return {split: evaluate(task, params, split, final=True) | origin for split in task.splits}
