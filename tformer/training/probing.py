"""Probes a run's training, to find out whether its code still computes what it did.

A run records probes when it starts: of its model (`runs/probes.py`), of its first batch, and of two
training steps. Its logged learning rates and validation losses serve as probes too. A later launch
takes them again if a file of tformer has changed, or if the run has code of the user's own, which
may read anything.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tformer.config.experiment import Experiment, flatten, has_role, own_parts, with_values
from tformer.config.fields import Role
from tformer.config.record import deciding, given_values
from tformer.config.schedules import learning_rate
from tformer.data.cache import cached_json, fingerprint
from tformer.devices.features import compute_dtype
from tformer.devices.processes import by_first
from tformer.kernels.mesh import replicated
from tformer.runs.code import edited_files, other_code_error, recorded_code
from tformer.runs.folder import Metrics, RunFolder, saved_steps
from tformer.runs.probes import as_probe, blamed, distance, model_probe, model_symptom
from tformer.runs.provenance import installation, is_upgraded
from tformer.runs.resuming import changes
from tformer.tasks.task import evaluate
from tformer.training.job import Job, make_job
from tformer.training.state import saved_weights
from tformer.training.step import Frozen, TrainState

Probes = dict[str, Any]

# How far rounding may move a probe of training: in each precision on devices like the run's own,
# and on any others.
_TOLERANCES, _TOLERANCE_ELSEWHERE = {"float32": 1e-4, "bfloat16": 1e-3, "float16": 1e-3}, 3e-2
_SYMPTOMS = {
    "batch": "the task's first batch is another",
    "steps": "the first training steps give other numbers",
}
_DECAY_PER_STEP = 0.05
_log = logging.getLogger(__name__)


def check_code(run: RunFolder, experiment: Experiment, job: Callable[[], Job]) -> bool:
    """Whether a run's code computes otherwise now. That is refused, unless it is allowed.

    It is allowed if the user accepts it, or if only training has changed in an upgrade, which may
    change the numbers that a seed gives. `job` is called only if training must be probed.
    """
    record, job = run.record(), functools.cache(job)
    known, edited = recorded_code(record).get("probes", {}), edited_files(record, experiment)
    has_own = own_parts(experiment).keys() & {"task", "optimizer", "eval_params"}
    symptom = in_model = by_first(lambda: model_symptom(record, experiment))
    if "steps" in known and (edited or (has_own and not experiment.origin.is_built_in)):
        symptom = symptom or _schedule_symptom(run, experiment) or _training_symptom(known, job())
        symptom = symptom or _validation_symptom(job(), _tolerance(known, job()))
    if not symptom:
        if known and edited:
            _log.info("%s has changed, and computes the same for %s", edited, run.path)
        return False
    if not (experiment.origin.accepts_code_change or (is_upgraded(record) and not in_model)):
        raise other_code_error(run, blamed(symptom, edited))
    _log.warning("%s goes on with other code: %s", run.path, blamed(symptom, edited))
    return True


def check_by_validation(job: Job) -> None:
    """Refuses to train on with a run that has no probes, if its weights validate otherwise now.

    That can be told only if the task reads the same rows as it did.
    """
    record, experiment = job.run.record(), job.experiment
    has_same_rows = job.task.rows_digest == record.get("inputs", {}).get("rows")
    is_settled = recorded_code(record).get("probes") or experiment.origin.accepts_code_change
    if has_same_rows and not (is_settled or job.is_trained):
        # Such a run may have validated in float32, whatever its steps computed in.
        tolerance = 1e-3 if _arithmetic(job)[0] == "float32" else 1e-2
        if symptom := _validation_symptom(job, tolerance):
            raise other_code_error(job.run, symptom)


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


def _training_symptom(known: Probes, job: Job) -> str:
    """A phrase on how the first batch or steps differ from the `known` ones, or "" if not."""
    symptom = _unreproduced(known, job)
    # A task may read a field that a resume is free to change, such as train.steps.
    changed = changes(job.run.record(), job.experiment).items()
    before = {name: was for name, (was, _) in changed if has_role(name, Role.OF_TRAINING)}
    if symptom and before and own_parts(job.experiment):
        return _unreproduced(known, make_job(with_values(job.experiment, before), job.run))
    return symptom


def _unreproduced(known: Probes, job: Job) -> str:
    """Which of the `known` probes of training the job does not reproduce, or "" if it does.

    A task that draws unseeded numbers reproduces none. So a difference counts only if it is far
    larger than that between two tries.
    """
    found = _training_probes(job)
    tolerances = {"batch": _TOLERANCES["float32"], "steps": _tolerance(known, job)}
    apart = {name: distance(known[name], found[name]) for name in _SYMPTOMS}
    if differing := [name for name in _SYMPTOMS if apart[name] > tolerances[name]]:
        job.feed.cache_clear()
        again = _training_probes(job)
        if again["batch"] == found["batch"]:
            noise = {name: distance(found[name], again[name]) for name in differing}
            return next((_SYMPTOMS[x] for x in differing if apart[x] > 10 * noise[x]), "")
    return ""


def _training_probes(job: Job) -> Probes:
    """Sums over the first batch, and the metrics and the state after two steps on it.

    The steps start from random weights. They have the peak learning rate and a strong weight decay,
    because warm-up and a slight decay would hide a change of the optimizer.
    """
    rate, metrics = job.experiment.optimizer.learning_rate, list[Any]()
    with jax.set_mesh(job.mesh):
        with job.loading_step():
            state, base = job.programs.init(job.keys[0], None)
        frozen = Frozen(job.task.frozen, base)
        inputs = job.inputs(1)._replace(learning_rate=rate)
        if inputs.weight_decay and rate:
            inputs = inputs._replace(weight_decay=_DECAY_PER_STEP / rate)
        for step in (1, 2):
            state, stats = job.programs.step(state, frozen, *inputs._replace(step=step))
            metrics += [stats[name] for name in ("loss", "gradient_norm", "parameter_norm")]
        metrics += _state_norms(state)
        arrays = jax.tree.leaves(inputs.batch.arrays)
        arrays = jax.jit(replicated)(arrays) if jax.process_count() > 1 else arrays
    sums = [_weighted_sum(np.asarray(each)[: inputs.batch.rows]) for each in arrays]
    return {"arithmetic": _arithmetic(job), "batch": as_probe(sums), "steps": as_probe(metrics)}


@functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
def _state_norms(state: TrainState) -> list[jax.Array]:
    """The norm of each part of the optimizer's state, such as a moment, and of the EMA's lag."""
    parts = jax.tree.leaves(state.optimizer, is_leaf=lambda x: isinstance(x, dict))
    parts += [] if state.average is None else [optax.tree.sub(state.average, state.params)]
    floats = (
        [x.ravel() for x in jax.tree.leaves(part) if jnp.issubdtype(x.dtype, jnp.floating)]
        for part in parts
    )
    return replicated([optax.tree.norm(each) for each in floats if each])


def _weighted_sum(x: np.ndarray) -> float:
    """A sum that depends on each element's sign and place, and in which nothing cancels."""
    x = x.ravel().astype(np.complex128).real
    return float((abs(x) + x / 2) @ (2 + np.sin(np.arange(x.size))))


def _arithmetic(job: Job) -> list[str]:
    """All that decides how a step is rounded, its precision first."""
    train, device = job.experiment.train, job.mesh.devices.flat[0].device_kind
    others = train.implementation, train.micro_batches, train.remat, job.mesh.axis_sizes, device
    return [compute_dtype(train).name, *map(str, others)]


def _tolerance(known: Probes, job: Job) -> float:
    """How far rounding may move what the job computes from the `known` probes' numbers."""
    arithmetic = _arithmetic(job)
    return _TOLERANCES[arithmetic[0]] if known["arithmetic"] == arithmetic else _TOLERANCE_ELSEWHERE


def _schedule_symptom(run: RunFolder, experiment: Experiment) -> str:
    """A phrase if the built-in schedule gives other rates than the run logged, or else ""."""
    before = with_values(experiment, {"train.steps": given_values(run.record())["train.steps"]})
    rows = [] if experiment.schedule else _rows_of_last_stage(run, "train")
    now = [learning_rate(before, row["step"]) for row in rows]
    differs = distance([row["learning_rate"] for row in rows], now) > 1e-9
    return "the schedule gives other rates" if differs else ""


def _validation_symptom(job: Job, tolerance: float) -> str:
    """A phrase if the latest step that is validated and saved has another loss now, or else "".

    As in `_unreproduced`, a loss that differs between two tries proves nothing.
    """
    saved = by_first(lambda: saved_steps(job.run))
    if not (rows := [x for x in _rows_of_last_stage(job.run, "valid") if x["step"] in saved]):
        return ""
    step, was = rows[-1]["step"], rows[-1]["loss"]
    with jax.set_mesh(job.mesh):
        validate = functools.partial(evaluate, job.task, saved_weights(job, step), "valid")
        now = validate(final=False)["loss"]
        if math.isclose(was, now, rel_tol=2 * tolerance, abs_tol=tolerance):
            return ""
        if not math.isclose(now, validate(final=False)["loss"], rel_tol=1e-6):
            return ""
    return f"the validation loss of step {step} was {was:.5g} and is {now:.5g}"


def _rows_of_last_stage(run: RunFolder, split: str) -> list[Metrics]:
    """The rows of metrics that the run's recorded code and values have logged."""
    start = run.record()["stages"][-1]["start"]
    return [row for row in run.metrics() if row["split"] == split and row["step"] > start]
