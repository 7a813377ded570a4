"""The training loop: take a step, log it, validate, save."""

import contextlib
import logging
import time
import traceback
from collections.abc import Callable, Generator
from typing import Any

import jax

from tformer.devices.features import compute_dtype
from tformer.devices.processes import in_any
from tformer.errors import RunError
from tformer.runs.checkpoints import CheckpointWriter
from tformer.runs.folder import saved_steps
from tformer.tasks.finetuning import Base
from tformer.training.diagnostics import first_broken
from tformer.training.job import Job
from tformer.training.metrics import NotFiniteError, open_log
from tformer.training.probing import record_probes
from tformer.training.state import checkpoint_items, log_start, state_after

# A loop is a generator, which pauses before each step and yields that step's arguments. A sweep
# can so take the steps of several loops at once, under `vmap`, and send each its result.
Loop = Generator[tuple, Any, Base | None]

_log = logging.getLogger(__name__)


def loop(job: Job, should_stop: Callable[[int], bool]) -> Loop:
    """Trains from the checkpoint of step `job.start`, or from 0, to the job's last step.

    The host waits for a device only at the first step, and at those that log, validate or save.
    Under LoRA it returns the frozen weights, so that scoring need not load them again.
    """
    train, saved_at = job.experiment.train, time.monotonic()
    state, frozen, tokens = state_after(job, job.start)
    with open_log(job, tokens) as log, CheckpointWriter(job.run, train) as checkpoints:
        for step in range(job.start + 1, job.last_step + 1):
            inputs = job.inputs(step)
            diagnostics = job.diagnose(state, frozen, inputs) if job.is_due("log", step) else {}
            taken_together = yield state, frozen, *inputs  # None, except in a sweep under `vmap`.
            state, stats = taken_together or job.programs.step(state, frozen, *inputs)
            log.add(step, stats)

            if job.is_due("log", step):
                log.write_training(step, inputs.learning_rate, diagnostics)
            if job.is_due("validate", step):
                log.catch_up()
                log.write("valid", step, job.validate(state, frozen))
                if checkpoints.is_best(step):  # It is written with the next save.
                    checkpoints.keep_best(step, checkpoint_items(job, state, frozen, log.tokens))

            is_late = has_failed = False
            if job.is_due("poll", step):
                checkpoints.poll()
                minutes = (time.monotonic() - saved_at) / 60
                is_late, has_failed = in_any(minutes > train.checkpoint_minutes, bool(log.failure))
            stops = should_stop(step)
            if job.is_due("save", step) or is_late or has_failed or stops:
                log.catch_up()  # It raises if a step has diverged, which must not be saved.
                items = checkpoint_items(job, state, frozen, log.tokens)
                checkpoints.save(step, items, job.is_due("keep", step))  # In the background.
                saved_at = time.monotonic()
            if has_failed or stops:
                checkpoints.wait()
                break
    if has_failed:
        raise log.failure or RunError("the first process's on_metrics failed")
    if stops:
        _log.info("%sSaved step %d and stopped; the same command resumes", job.label, step)
    return frozen.base


def training(job: Job, should_stop: Callable[[int], bool]) -> Loop:
    """`loop`, after a new run has recorded its probes, and with an explanation if it diverges."""
    if job.is_trained:
        return None
    log_start(job)
    record_probes(job)
    try:
        return (yield from loop(job, should_stop))
    except NotFiniteError as error:
        traceback.clear_frames(error.__traceback__)  # Finding the layer needs the state's memory.
        layer = _diverged_layer(job, error.step, should_stop) if error.split == "train" else ""
        saved = saved_steps(job.run)
        kept = f"the checkpoint of step {saved[-1]} is kept" if saved else "nothing was saved yet"
        is_narrow = compute_dtype(job.experiment.train).name == "float16"
        overflow = ". float16 may have overflowed: try --train.precision=float32" * is_narrow
        raise RunError(
            f"training diverged at step {error.step} ({error}{layer}); {kept}. Try a lower "
            f"--optimizer.learning_rate with --restart, or --jax_debug_nans to find why{overflow}"
        ) from None


def train_alone(job: Job, should_stop: Callable[[int], bool]) -> Base | None:
    """Runs `training` to its end, and returns what that does."""
    steps = training(job, should_stop)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def _diverged_layer(job: Job, diverged: int, should_stop: Callable[[int], bool]) -> str:
    """A phrase that names the first layer that is not finite at step `diverged`, if one is found.

    By the time that the host sees a NaN, the state before it is gone. But a step depends only on
    the seed and its number, so the steps since the last checkpoint can be taken again.
    """
    start = max(saved_steps(job.run), default=job.experiment.origin.start)
    _log.info(
        "%sStep %d is not finite. Finding the layer, from step %d on", job.label, diverged, start
    )
    with contextlib.suppress(Exception):  # Whatever goes wrong here must not hide the divergence.
        state, frozen, _ = state_after(job, start)
        for step in range(start + 1, diverged):
            if jax.process_count() == 1 and should_stop(step):
                return ""
            state, _ = job.programs.step(state, frozen, *job.inputs(step))
        found = job.programs.diagnose(state, frozen, *job.inputs(diverged), by_layer=True)
        quantity, _, layer = (first_broken(jax.device_get(found)) or "").partition("/")
        if layer:
            return f"; the first layer that is not finite is {layer}, in its {quantity}"
    return ""
