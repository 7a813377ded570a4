"""An experiment from start to finish: its task, the run folder, the loop, the results."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable
from pathlib import Path

import jax
from jax.sharding import Mesh

from tformer.config.experiment import Experiment, flatten, has_role, with_origin, with_values
from tformer.config.loading import load_experiment
from tformer.config.record import Record, to_record
from tformer.config.roles import Role
from tformer.config.schedules import learning_rate
from tformer.data.cache import fingerprint
from tformer.data.lengths import Lengths
from tformer.data.mixture import text_digests
from tformer.devices.allocator import keeping_freed_memory
from tformer.devices.compilation_cache import compilation_cache
from tformer.devices.failures import explained_failures
from tformer.devices.mesh import make_mesh
from tformer.devices.processes import by_first, in_any, is_first
from tformer.errors import ConfigError, RunError, one_line
from tformer.inference.model import Model
from tformer.models.costs import inactive_parameters
from tformer.runs import checkpoints
from tformer.runs.folder import Metrics, RunFolder, saved_steps
from tformer.runs.loading import load
from tformer.runs.log import RunLog, recording_log
from tformer.runs.provenance import launched
from tformer.runs.resuming import check_usable, repeated_tokenizer, state_of, tokenizer_digest
from tformer.runs.stages import has_other_rates, write_setup
from tformer.tasks.finetuning import starting_digest, starting_pooling, will_have_head
from tformer.tasks.overfitting import tell_of_overfitting
from tformer.tasks.task import Task, evaluate
from tformer.tasks.text_task import text_task
from tformer.training.adapting import Base
from tformer.training.branching import check_branch, parent_digest, settling_run
from tformer.training.changed_batches import tell_of_changed_batches
from tformer.training.job import Job, Programs, make_programs
from tformer.training.loop import fit
from tformer.training.preparing import check_patterns, pinned, prepared, with_task_steps
from tformer.training.repeating import check_repeat, stages_of
from tformer.training.starting import saved_base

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
    accept_code_change: bool = False,
) -> Model:
    """Trains an experiment, or resumes it, as the command does, and returns the model.

    `on_metrics` is called after the experiment's own callback, with the same rows: each one of
    `metrics.jsonl`, and at the end each split's results, marked `"final": True`. If it raises,
    the run is saved first. A run whose own layers, task or optimizer were edited since is refused,
    unless you `accept_code_change`.

    >>> experiment = tformer.load_experiment("grokking", {"train.steps": 10})
    >>> tformer.train(experiment, "runs/brief").results["valid"]["step"]
    10
    """
    experiment = with_origin(load_experiment(experiment), accepts_code_change=accept_code_change)
    callbacks = [callback for callback in (experiment.on_metrics, on_metrics) if callback]
    watched = dataclasses.replace(
        experiment, on_metrics=lambda row: [callback(dict(row)) for callback in callbacks]
    )
    with keeping_freed_memory(), compilation_cache():
        run_experiment(watched, workdir)
    return load(workdir, experiment=experiment, mesh=experiment.mesh, accept_code_change=True)


def run_experiment(experiment: Experiment, workdir: str | Path) -> dict[str, Metrics]:
    """Trains or resumes, and returns the results. Bad input is refused before the folder exists."""
    run = RunFolder(workdir)
    with recording_log() as log:
        experiment = prepared(launched(experiment), run)
        mesh = make_mesh(experiment.mesh)
        jobs = [_launch(*stage, run, mesh, log) for stage in stages_of(pinned(experiment), run)]
        if not jobs[-1]:
            return by_first(run.results)
        _log.info("The run is in %s", run.path)
        return report_results(jobs[-1])


def config_of(experiment: Experiment, workdir: str | Path) -> Record:
    """The config that `run_experiment` would record, unless it would refuse it on any data."""
    experiment = prepared(launched(experiment), run := RunFolder(workdir))
    if experiment.train.epochs:  # Only the data can tell how many steps those are.
        experiment = with_task_steps(experiment, build_task(experiment, run))
    return to_record(experiment)


def _launch(
    experiment: Experiment, until: int | None, run: RunFolder, mesh: Mesh, log: RunLog
) -> Job | None:
    """Trains up to step `until`, or else to the end and scores. None if nothing was left to do."""
    by_first(lambda: check_usable(run, experiment, None))  # Before the slow reading of data.
    task = build_task(experiment, run)
    experiment = with_task_steps(experiment, task)
    _check_processes_agree(experiment, task, run)
    with jax.set_mesh(mesh):
        programs = make_programs(experiment, task, mesh)

    with contextlib.ExitStack() as held:
        start = by_first(lambda: claim(run, experiment, task, programs, held, log))
        if start is None:
            return None
        if in_any(not run.config_file.exists())[0]:
            raise RunError(f"not every process sees {run.path}: give a --workdir on shared storage")
        job = Job(experiment, task, programs, run, mesh, start, until=until)
        try:
            with explained_failures(TO_SAVE_MEMORY), jax.set_mesh(mesh):
                base = fit(job)
                if until is None:
                    score(job, base)
        except Exception as error:
            if is_first():
                with contextlib.suppress(OSError):  # The disk may be what failed.
                    run.write_stopped("failed", one_line(error))
            raise
    return job


def claim(
    run: RunFolder,
    experiment: Experiment,
    task: Task,
    programs: Programs,
    held: contextlib.ExitStack,
    log: RunLog,
) -> int | None:
    """Locks the folder and sets it up. Returns the step to go on from, or None if none is left."""
    check_patterns(experiment, programs.shapes.params)
    if saved_steps(run):
        inputs = run.record().get("inputs", {})
    else:
        check_branch(experiment, run, task.fingerprints)
        inputs = {"tokenizer.file": tokenizer_digest(experiment)}
        if experiment.origin.branch:
            inputs["train.branch_from"] = parent_digest(experiment)
        else:
            inputs["train.init_from"] = starting_digest(experiment)
        inputs |= text_digests(experiment) if task.fingerprints else {}
        check_repeat(experiment, task.fingerprints, inputs)
    held.enter_context(run.locked())
    check_usable(run, experiment, task.fingerprints)
    saved, steps = saved_steps(run), experiment.train.steps
    start = max(saved, default=experiment.origin.start)
    if run.results() and not saved:
        raise RunError(f"{run.path} has results but no checkpoint: choose another --workdir")
    if state_of(run, experiment, task.splits) == "finished":
        length = experiment.train.budget or "train.steps"
        _log.info("%s is finished, and these are its results. More --%s go on", run.path, length)
        return None
    if start < steps <= (warmup := experiment.optimizer.warmup_steps):
        _log.warning(
            "all %d steps are warm-up, in which the learning rate only rises: set "
            "--optimizer.warmup_steps, now %d, well below --train.steps",
            *(steps, warmup),
        )
    if saved and has_other_rates(run.record(), start, steps):
        _tell_of_new_rate(run, experiment, start)
    if saved and not experiment.task:
        tell_of_changed_batches(run, task, start)
    write_setup(
        *(run, experiment, task.tokenizer, start),
        fingerprints=task.fingerprints,
        inputs=inputs | {"rows": task.rows_digest or None},
        costs={
            "parameters": programs.shapes.size,
            "active_parameters": programs.shapes.size - inactive_parameters(experiment.model),
            "flops_per_token": task.flops_per_token,
            "row_length": task.row_length,
            "rows_per_epoch": task.rows_per_epoch,
        },
        lengths=dataclasses.asdict(task.lengths) if task.lengths != Lengths() else {},
        pooling=starting_pooling(experiment, settling_run(experiment, run)),
        has_head=will_have_head(experiment, settling_run(experiment, run)),
    )
    log.keep_in(run, experiment.origin.launch["command"])
    return start


def _tell_of_new_rate(run: RunFolder, experiment: Experiment, start: int) -> None:
    """Warns that another length moves the learning rate of a run whose decay has begun."""
    before = with_values(experiment, {"train.steps": run.record()["train"]["steps"]})
    _log.warning(
        "the schedule now spans %d steps and not %d, so after step %d the learning rate goes from "
        "%.3g to %.3g. To avoid that, branch from a step before the decay: "
        "--train.branch_from=%s@STEP --optimizer.schedule=wsd --train.steps=%d",
        *(experiment.train.steps, before.train.steps, start, learning_rate(before, start)),
        *(learning_rate(experiment, start + 1), run.path, experiment.train.steps),
    )


def _check_processes_agree(experiment: Experiment, task: Task, run: RunFolder) -> None:
    """Refuses processes whose settings or data differ, which would hang or train on nonsense.

    Only local settings, such as where the data lies, may differ.
    """
    values = {
        name: repr(x) for name, x in flatten(experiment).items() if not has_role(name, Role.LOCAL)
    }
    values["--workdir"] = str(run.path)
    values["the data"] = repr(task.fingerprints)
    values["the tokenizer"] = fingerprint(task.tokenizer and task.tokenizer.files())
    first = by_first(lambda: values)
    differs = in_any(*(values.get(name) != value for name, value in first.items()))
    if any(differs):
        names = ", ".join(itertools.compress(first, differs))
        raise ConfigError(f"the processes differ in {names}: give all the same flags and files")


def build_task(experiment: Experiment, run: RunFolder) -> Task:
    """Builds the experiment's task.

    A resumed run, a branch or a repeat gets its saved tokenizer as `tokenizer.file`.
    """
    run = settling_run(experiment, run)
    has_own = run.has_begun() and run.tokenizer_file.exists()
    if kept := str(run.tokenizer_file) if has_own else repeated_tokenizer(experiment):
        experiment = with_values(experiment, {"tokenizer.file": kept})
    task = (experiment.task or text_task)(experiment)
    if not isinstance(task, Task):
        raise ConfigError(f"an experiment's task must return a tformer.Task, not {task!r}")
    return task


def score(job: Job, base: Base | None = None) -> None:
    """Evaluates the best checkpoint on each split, and writes `results.json`."""
    task, run = job.task, job.run
    if is_first() and not job.experiment.task:
        tell_of_overfitting(run.metrics(), job.label)
    step = by_first(lambda: checkpoints.choose_step(run, "best"))
    _log.info("%sScoring the weights of step %d", job.label, step)
    shapes = {"params": job.programs.shapes.params}
    params = checkpoints.restore(run, step, shapes, job.mesh)["params"]
    base = base or saved_base(job, run)
    params = dataclasses.replace(job.programs.shapes, base=base).whole(params)
    origin = {"step": step, "trained_steps": job.experiment.train.steps}
    results = {split: evaluate(task, params, split, final=True) | origin for split in task.splits}
    by_first(lambda: run.write_results(results))
    _log.info("%sThe validation loss is %.4g", job.label, results["valid"]["loss"])


def report_results(job: Job) -> dict[str, Metrics]:
    """Passes the final results to the experiment's `on_metrics`, and returns them."""
    results, callback = by_first(job.run.results), job.experiment.on_metrics
    if callback and is_first():
        for split, metrics in results.items():
            callback({"split": split, **metrics, "final": True})
    return results
