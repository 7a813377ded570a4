"""A run from start to finish: resolve its config, open its folder, train, and score."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from tformer.config.experiment import Experiment, flatten, with_origin
from tformer.config.loading import load_experiment
from tformer.config.record import Record, to_record
from tformer.data.cache import fingerprint
from tformer.data.lengths import Lengths
from tformer.data.mixture import text_digests
from tformer.devices.allocator import keeping_freed_memory
from tformer.devices.compilation_cache import compilation_cache
from tformer.devices.failures import explained_failures
from tformer.devices.processes import by_first, in_any, is_first
from tformer.errors import ConfigError, RunError, one_line
from tformer.inference.model import Model
from tformer.interop.exporting import announce_if_unexportable
from tformer.models.costs import inactive_parameters
from tformer.runs import checkpoints
from tformer.runs.code import edited_files, recorded_code
from tformer.runs.folder import Metrics, RunFolder, saved_steps
from tformer.runs.loading import load
from tformer.runs.log import RunLog, recording_log
from tformer.runs.naming import split_step
from tformer.runs.provenance import is_upgraded, with_provenance
from tformer.runs.repeating import check_repeat, stages_of
from tformer.runs.resuming import check_usable, recorded_run, state_of, tokenizer_digest
from tformer.runs.stages import (
    has_other_rates,
    warn_of_changed_batches,
    warn_of_new_rate,
    write_setup,
)
from tformer.tasks.finetuning import Base, starting_digest, starting_pooling, will_have_head
from tformer.tasks.selection import build_task
from tformer.tasks.task import evaluate
from tformer.training.checks import (
    check_branch,
    check_config,
    check_patterns,
    check_processes_agree,
)
from tformer.training.job import Job, make_job
from tformer.training.loop import train_alone
from tformer.training.probing import Probes, check_by_validation, check_code, take_probes
from tformer.training.resolve import count_steps, pin_hub_commits, resolve
from tformer.training.signals import deferred_signals
from tformer.training.state import saved_weights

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
    restart: bool = False,
) -> Model:
    """Trains an experiment, or resumes it, as the command does, and returns the model.

    `on_metrics` is called after the experiment's own callback, with the same rows: each one of
    `metrics.jsonl`, and at the end each split's results, marked `"final": True`. If it raises,
    the run is saved first. A run whose code was edited since, yours or tformer's, is refused,
    unless you `accept_code_change`, or `restart`, which moves the old run aside.

    >>> experiment = tformer.load_experiment("grokking", {"train.steps": 10})
    >>> tformer.train(experiment, "runs/brief").results["valid"]["step"]
    10
    """
    experiment = with_origin(load_experiment(experiment), accepts_code_change=accept_code_change)
    callbacks = [callback for callback in (experiment.on_metrics, on_metrics) if callback]
    watched = dataclasses.replace(
        experiment, on_metrics=lambda row: [callback(dict(row)) for callback in callbacks]
    )
    with tuned_process():
        launch(watched, workdir, restart)
    return load(workdir, experiment=experiment, mesh=experiment.mesh, accept_code_change=True)


def launch(
    experiment: Experiment, workdir: str | Path, restart: bool = False
) -> dict[str, Metrics]:
    """Trains or resumes, and returns the results. Bad input is refused before the folder exists."""
    run = RunFolder(workdir)
    with recording_log() as log:
        experiment = pin_hub_commits(checked_config(with_provenance(experiment), run, restart))
        experiment = with_origin(experiment, package=by_first(lambda: experiment.origin.package))
        if restart:
            build_task(experiment, run.aside())  # Bad data is refused before anything is moved.
            by_first(run.move_aside)
        # There is one stage, unless this repeats a run that had several.
        for stage, until in stages_of(experiment, run):
            by_first(functools.partial(check_usable, run, stage, None))  # Before the data is read.
            job = dataclasses.replace(make_job(stage, run), until=until)
            with contextlib.ExitStack() as held:
                if opened := open_folder(job, held, log):
                    _train_and_score(opened)
        if opened:
            _log.info("The run is in %s", run.path)
            report_results(opened)
        return by_first(run.results)


def checked_config(experiment: Experiment, run: RunFolder, restart: bool) -> Experiment:
    """The experiment as `run` would train it, unless it has a fault that shows without data."""
    if restart:
        check_restart(experiment, run)
        run = run.aside()  # No folder is there yet, so nothing of the old run is taken over.
    experiment = resolve(experiment, run)
    check_config(experiment, run)
    return experiment


def check_restart(experiment: Experiment, folder: RunFolder) -> None:
    """Refuses to move a folder aside if the new run reads its weights or tokenizer from there."""
    values = flatten(experiment)
    for field in ("train.init_from", "train.branch_from", "tokenizer.file"):
        is_local = (name := values[field]) and "://" not in name
        if is_local and RunFolder(split_step(name)[0]).path.is_relative_to(folder.path):
            raise ConfigError(f"--restart would move {field} away: choose another --workdir")


def config_of(experiment: Experiment, workdir: str | Path, restart: bool = False) -> Record:
    """The config that `launch` would record, unless it would refuse it on any data."""
    run = RunFolder(workdir)
    experiment = checked_config(with_provenance(experiment), run, restart)
    if experiment.train.epochs:  # Only the data can tell how many steps those are.
        task = build_task(experiment, run.aside() if restart else run)
        experiment = count_steps(experiment, task)
    return to_record(experiment)


@contextlib.contextmanager
def tuned_process() -> Iterator[None]:
    """Lends a user's program the command's allocator and compilation cache."""
    with keeping_freed_memory(), compilation_cache():
        yield


def open_folder(job: Job, held: contextlib.ExitStack, log: RunLog) -> Job | None:
    """Locks the job's folder until `held` closes, checks it, and records the launch.

    Returns the job with the step to go on from, or None if the run is finished.
    """
    run, experiment = job.run, job.experiment
    check_processes_agree(job)
    check_patterns(experiment, job.programs.shapes.params)
    inputs = by_first(lambda: _lock_and_check(job, held))
    saved = by_first(lambda: saved_steps(run))
    job = dataclasses.replace(job, start=max(saved, default=experiment.origin.start))
    with deferred_signals(0), explained_failures(TO_SAVE_MEMORY):  # Checking code may compile.
        computes_otherwise = bool(saved) and check_code(run, experiment, lambda: job)
        state = by_first(lambda: state_of(run, experiment, job.task.splits))
        if state == "finished" and not computes_otherwise:
            length = experiment.train.budget or "train.steps"
            _log.info(
                "%s is finished, and these are its results. More --%s go on", run.path, length
            )
            return None
        if saved:
            check_by_validation(job)
        probes = _current_probes(job, computes_otherwise) if saved else {}
    by_first(lambda: _record_launch(job, inputs, probes, computes_otherwise, log))
    if in_any(not run.config_file.exists())[0]:
        raise RunError(f"not every process sees {run.path}: give a --workdir on shared storage")
    return job


def _train_and_score(job: Job) -> None:
    """Trains a job, and scores it at the run's end. A signal stops it once its step is saved."""
    try:
        with explained_failures(TO_SAVE_MEMORY), jax.set_mesh(job.mesh):
            with deferred_signals(job.start) as should_stop:
                base = train_alone(job, should_stop)
            if job.until is None:
                score(job, base)
    except Exception as error:
        if is_first():
            with contextlib.suppress(OSError):  # The disk may be what failed.
                job.run.write_stopped("failed", one_line(error))
        raise


def score(job: Job, base: Base | None = None) -> None:
    """Evaluates the best checkpoint on each split, and writes `results.json`.

    Under LoRA it loads the frozen weights, unless they are given as `base`.
    """
    task, run = job.task, job.run
    if is_first():
        task.review(run.metrics(), job.label)
    step = by_first(lambda: checkpoints.choose_step(run, "best"))
    _log.info("%sScoring the weights of step %d", job.label, step)
    params = saved_weights(job, step, base)
    origin = {"step": step, "trained_steps": job.experiment.train.steps}
    results = {split: evaluate(task, params, split, final=True) | origin for split in task.splits}
    by_first(lambda: run.write_results(results))
    _log.info("%sThe validation loss is %.4g", job.label, results["valid"]["loss"])


def report_results(job: Job) -> None:
    """Passes the final results to the experiment's `on_metrics`."""
    if (callback := job.experiment.on_metrics) and is_first():
        for split, metrics in job.run.results().items():
            callback({"split": split, **metrics, "final": True})


def _lock_and_check(job: Job, held: contextlib.ExitStack) -> dict[str, str | None]:
    """Locks the folder, and refuses one of another run. Returns digests of what the run reads."""
    experiment, task, run = job.experiment, job.task, job.run
    if saved_steps(run):
        inputs = run.record().get("inputs", {})
    else:
        check_branch(experiment, run, task.fingerprints)
        inputs = {"tokenizer.file": tokenizer_digest(experiment)}
        if branch := experiment.origin.branch:
            noted = checkpoints.notes(RunFolder(branch.parent), branch.step)
            inputs["train.branch_from"] = fingerprint(noted.get("digests"))
        else:
            inputs["train.init_from"] = starting_digest(experiment)
        inputs |= text_digests(experiment) if task.fingerprints else {}
        check_repeat(experiment, task.fingerprints, inputs)
    held.enter_context(run.locked())
    check_usable(run, experiment, task.fingerprints)
    if run.results() and not saved_steps(run):
        raise RunError(f"{run.path} has results but no checkpoint: choose another --workdir")
    return inputs


def _current_probes(job: Job, computes_otherwise: bool) -> Probes:
    """The probes for a saved run's record. One that is only scored again needs no training step."""
    code = recorded_code(record := job.run.record())
    is_stale = computes_otherwise or edited_files(record, job.experiment) or is_upgraded(record)
    return take_probes(job) if is_stale or not job.is_trained else code.get("probes", {})


def _record_launch(
    job: Job, inputs: dict[str, Any], probes: Probes, computes_otherwise: bool, log: RunLog
) -> None:
    """Writes the run's record and starts its log, after a warning of anything unexpected."""
    experiment, task, run, start = job.experiment, job.task, job.run, job.start
    steps, size = experiment.train.steps, job.programs.size
    if start < steps <= (warmup := experiment.optimizer.warmup_steps):
        _log.warning(
            "all %d steps are warm-up, in which the learning rate only rises: set "
            "--optimizer.warmup_steps, now %d, well below --train.steps",
            *(steps, warmup),
        )
    saved, recorded = saved_steps(run), recorded_run(experiment, run)
    if saved and has_other_rates(run.record(), start, steps):
        warn_of_new_rate(run, experiment, start)
    if saved and task.rows_digest:
        warn_of_changed_batches(run, task.rows_digest, task.batch, start)
    write_setup(
        *(run, experiment, task.tokenizer, start, probes, computes_otherwise),
        fingerprints=task.fingerprints,
        inputs=inputs | {"rows": task.rows_digest or None},
        costs={
            "parameters": size,
            "active_parameters": size - inactive_parameters(experiment.model),
            "flops_per_token": task.flops_per_token,
            "row_length": task.row_length,
            "rows_per_epoch": task.rows_per_epoch,
        },
        lengths=dataclasses.asdict(task.lengths) if task.lengths != Lengths() else {},
        has_sampler=task.generate is not None,
        has_head=will_have_head(experiment, task, recorded),
        pooling=starting_pooling(experiment, recorded),
    )
    log.keep_in(run, experiment.origin.launch["command"])
    if task.tokenizer and not (saved or job.label):
        announce_if_unexportable(experiment.model, task.tokenizer)
