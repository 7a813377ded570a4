"""Finds out whether the code that trains a run still computes what it did.

A run records probes when it starts: of its model (`runs/probes.py`), of its first batch, and of two
training steps. A later launch takes them again if a file of tformer has changed, or if the run has
code of the user's own, which may read anything.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tformer.config.experiment import Experiment, flatten, has_role, own_parts, with_values
from tformer.config.fields import Role
from tformer.config.record import Record, deciding, given_values
from tformer.config.schedules import learning_rate
from tformer.data.cache import cached_json, fingerprint
from tformer.devices.features import compute_dtype
from tformer.devices.processes import by_first
from tformer.kernels.mesh import replicated
from tformer.runs.code import edited_files, other_code_error, recorded_code
from tformer.runs.folder import RunFolder, saved_steps
from tformer.runs.probes import as_probe, blamed, distance, model_change, model_probe
from tformer.runs.provenance import installation, is_upgraded
from tformer.runs.resuming import changes
from tformer.training.job import Job, make_job
from tformer.training.state import state_after

Probes = dict[str, Any]

# How far rounding may move a probe of training: in each precision on devices like the run's own,
# and on any others.
_TOLERANCES, _TOLERANCE_ELSEWHERE = {"float32": 1e-4, "bfloat16": 1e-3}, 3e-2
_SYMPTOMS = {
    "batch": "the task's first batch is another",
    "steps": "the first training steps give other numbers",
}


def check_code(run: RunFolder, experiment: Experiment, job: Callable[[], Job]) -> bool:
    """Refuses to go on with a saved run whose code computes otherwise now.

    Returns whether it does, where that is allowed: if the user accepts it, or if only training has
    changed in an upgrade, which may change the numbers that a seed gives. `job` is called only if
    training must be probed.
    """
    record = run.record()
    in_model = by_first(lambda: model_change(record, experiment))
    change = in_model or _rate_change(run, experiment) or _training_change(record, experiment, job)
    is_allowed = experiment.origin.accepts_code_change or (is_upgraded(record) and not in_model)
    if change and not is_allowed:
        raise other_code_error(run, change)
    return bool(change)


def check_by_validation(job: Job) -> None:
    """Refuses to train on with a run that has no probes, if its weights validate otherwise now.

    That can be told only if the task reads the same rows as it did, and a checkpoint was validated.
    """
    run, record = job.run, job.run.record()
    has_same_rows = job.task.rows_digest == record.get("inputs", {}).get("rows")
    if recorded_code(record).get("probes") or job.is_trained or not has_same_rows:
        return
    saved = by_first(lambda: saved_steps(run))
    rows = [row for row in run.metrics() if row["split"] == "valid" and row["step"] in saved]
    if rows and not job.experiment.origin.accepts_code_change:
        with jax.set_mesh(job.mesh):
            was, now = rows[-1], job.validate(state_after(job, rows[-1]["step"])[0])
        if not math.isclose(was["loss"], now["loss"], rel_tol=0.02, abs_tol=0.02):
            losses = f"{was['loss']:.4g} and is {now['loss']:.4g}"
            raise other_code_error(run, f"the validation loss of step {was['step']} was {losses}")


def take_probes(job: Job) -> Probes:
    """What the job's code computes, for its record. For built-in code, that is cached."""
    experiment, found = job.experiment, Probes()
    if jax.config.values["jax_disable_jit"] or jax.config.values["jax_debug_nans"]:
        return found  # Whoever is debugging must see the run's own steps only.
    if job.task.tokenizer or not own_parts(experiment):  # Else `Model` cannot run its parameters.
        with contextlib.suppress(Exception):  # A layer may need an input that only its task gives.
            found["model"] = model_probe(experiment)
    if own_parts(experiment) or jax.process_count() > 1:
        return found | _training_probes(job)
    values = [x for x in deciding(flatten(experiment)).items() if not has_role(x[0], Role.BUDGET)]
    code = experiment.origin.package, installation()["versions"]
    key = fingerprint(repr(values), job.task.rows_digest, code, _arithmetic(job))
    return found | cached_json("probes", key, functools.partial(_training_probes, job))


def record_probes(job: Job) -> None:
    """Adds its probes to the record of a run that has not saved yet. Any other has them already."""
    if not by_first(lambda: saved_steps(job.run)):
        probes = take_probes(job)

        def write() -> None:
            recorded_code(record := job.run.record())["probes"] = probes
            job.run.write_record(record)

        by_first(write)


def _training_change(record: Record, experiment: Experiment, job: Callable[[], Job]) -> str:
    """A phrase on how training computes otherwise than it did, or "" if it does not."""
    code = recorded_code(record)
    known, edited = code.get("probes", {}), edited_files(record, experiment)
    has_own = own_parts(experiment).keys() & {"task", "optimizer"}
    may_differ = edited or (has_own and not experiment.origin.is_built_in)
    if "steps" not in known or not may_differ:
        return ""
    symptom = _symptom(known, built := job())
    # A task may read a field that a resume is free to change, such as train.steps.
    changed = changes(record, built.experiment).items()
    before = {name: was for name, (was, _) in changed if has_role(name, Role.OF_TRAINING)}
    if symptom and before:
        symptom = _symptom(known, make_job(with_values(experiment, before), built.run))
    return symptom and blamed(symptom, edited)


def _symptom(known: Probes, job: Job) -> str:
    """Which of the `known` probes of training the job does not reproduce, or "" if it does.

    A task that draws unseeded numbers reproduces none. So a difference counts only if it is far
    larger than that between two tries.
    """
    found, arithmetic = _training_probes(job), _arithmetic(job)
    is_alike = known["arithmetic"] == arithmetic
    of_steps = _TOLERANCES[arithmetic[0]] if is_alike else _TOLERANCE_ELSEWHERE
    tolerances = {"batch": _TOLERANCES["float32"], "steps": of_steps}
    apart = {name: distance(known[name], found[name]) for name in _SYMPTOMS}
    if differing := [name for name in _SYMPTOMS if apart[name] > tolerances[name]]:
        job.feed.cache_clear()
        again = _training_probes(job)
        if again["batch"] == found["batch"]:
            noise = {name: distance(found[name], again[name]) for name in differing}
            return next((_SYMPTOMS[x] for x in differing if apart[x] > 10 * noise[x]), "")
    return ""


def _training_probes(job: Job) -> Probes:
    """Sums over the first batch, and the metrics of two steps on it, from random weights.

    The steps have the peak learning rate, because warm-up would hide a change of the optimizer.
    """
    with jax.set_mesh(job.mesh):
        with job.loading_step():
            state = job.programs.init(job.keys[0], None)
        inputs = job.inputs(1)._replace(learning_rate=job.experiment.optimizer.learning_rate)
        metrics = []
        for step in (1, 2):
            state, stats = job.programs.step(state, *inputs._replace(step=step))
            metrics += [stats[name] for name in ("loss", "gradient_norm", "parameter_norm")]
        arrays = jax.tree.leaves(inputs.batch.arrays)
        arrays = jax.jit(replicated)(arrays) if jax.process_count() > 1 else arrays
    sums = [_weighted_sum(np.asarray(each)[: inputs.batch.rows]) for each in arrays]
    return {"arithmetic": _arithmetic(job), "batch": as_probe(sums), "steps": as_probe(metrics)}


def _weighted_sum(x: np.ndarray) -> float:
    """A sum that depends on each element's sign and place, and in which nothing cancels."""
    x = x.ravel().astype(np.complex128).real
    return float((abs(x) + x / 2) @ (2 + np.sin(np.arange(x.size))))


def _arithmetic(job: Job) -> list[str]:
    """All that decides how a step is rounded, its precision first."""
    train, device = job.experiment.train, job.mesh.devices.flat[0].device_kind
    others = train.implementation, train.micro_batches, train.remat, job.mesh.axis_sizes, device
    return [compute_dtype(train.precision).name, *map(str, others)]


def _rate_change(run: RunFolder, experiment: Experiment) -> str:
    """A phrase on how the built-in schedule gives other rates than the run logged, or else ""."""
    record = run.record()
    edited = edited_files(record, experiment)
    if not edited or experiment.schedule:
        return ""
    before = with_values(experiment, {"train.steps": given_values(record)["train.steps"]})
    start = record["stages"][-1]["start"]
    rows = [row for row in run.metrics() if row["split"] == "train" and row["step"] > start]
    logged, now = (
        [x["learning_rate"] for x in rows],
        [learning_rate(before, x["step"]) for x in rows],
    )
    return blamed("the schedule gives other rates", edited) if distance(logged, now) > 1e-9 else ""
