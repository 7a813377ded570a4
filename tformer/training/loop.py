"""The training loop: next batch, step, log, evaluate, save."""

import contextlib
import logging
import time
from collections.abc import Callable, Generator
from typing import Any

import jax

from tformer.devices.processes import in_any
from tformer.errors import RunError
from tformer.runs import checkpoints
from tformer.training.feeding import Feeder
from tformer.training.finetuning import starting_params
from tformer.training.job import Job
from tformer.training.monitor import Monitor
from tformer.training.optimizers import learning_rate_at
from tformer.training.signals import deferred_signals
from tformer.training.step import TrainState
from tformer.training.task import evaluate

# Yields the arguments of each step, and is sent what the step returns.
Loop = Generator[tuple, Any, None]

_log = logging.getLogger(__name__)


def fit(job: Job) -> None:
    """Runs one job's loop."""
    with (
        deferred_signals(job.start) as should_stop,
        contextlib.closing(loop(job, should_stop)) as steps,
        contextlib.suppress(StopIteration),
    ):
        arguments = next(steps)
        while True:
            arguments = steps.send(job.programs.step(*arguments))


def loop(job: Job, should_stop: Callable[[int], bool]) -> Loop:
    """Trains from the checkpoint of step `job.start`, or from 0, to `train.steps`.

    The caller computes each step, so that it can compute those of several jobs at once. The
    host waits for a device only at the first step, and at those that log, evaluate or save.
    """
    train, optimizer, task, run = job.experiment.train, job.experiment.optimizer, job.task, job.run
    if job.start == train.steps:
        return
    init_key, dropout_key = jax.random.split(jax.random.key(train.seed))
    decay = optimizer.weight_decay
    state, tokens = _starting_state(job, init_key)
    feed, saved_at = Feeder(task.batch, job.mesh, job.start + 1), time.monotonic()

    with Monitor(job, tokens) as monitor:
        for step in range(job.start + 1, (job.until or train.steps) + 1):
            rate = learning_rate_at(optimizer, step, train.steps)
            state, metrics = yield state, feed(step), dropout_key, step, rate, decay
            monitor.advance(step, metrics)

            last, is_best = step == train.steps, False
            if logs := last or step % train.log_every == 0:
                monitor.log_training(step, rate)
            if validates := last or step % train.eval_every == 0:
                monitor.catch_up()
                monitor.log("valid", step, evaluate(task, state.weights, "valid", final=False))
                is_best = checkpoints.is_best(run, step)

            overdue = failed = False
            if logs or validates or jax.process_count() == 1:  # To agree, processes must wait.
                is_late = time.monotonic() - saved_at > 60 * train.checkpoint_minutes
                overdue, failed = in_any(is_late, monitor.failure is not None)
            stops = should_stop(step)
            is_due = overdue or step % train.checkpoint_every == 0 or step == job.until
            if last or stops or failed or is_best or is_due:
                monitor.flush()
                checkpoints.save(run, step, _items(state, monitor.tokens), train.keep_checkpoints)
                saved_at = time.monotonic()
            if failed:
                raise monitor.failure or RunError("the first process's on_metrics failed")
            if stops:
                _log.info("%sSaved step %d and stopped; the same command resumes", job.label, step)
                return


def _starting_state(job: Job, key: jax.Array) -> tuple[TrainState, int]:
    """The state, and the count of tokens trained on so far."""
    shapes, mesh = job.programs.shapes, job.mesh
    layout = " × ".join(f"{name} {count}" for name, count in mesh.shape.items())
    devices = f"{mesh.size} × {mesh.devices.flat[0].device_kind}"
    _log.info("%sTraining %s parameters on %s (%s)", job.label, f"{shapes.size:,}", devices, layout)
    if not job.start:
        return job.programs.init(key, starting_params(job.experiment, mesh)), 0
    _log.info("%sResuming from step %d", job.label, job.start)
    items = checkpoints.restore(job.run, job.start, _items(shapes, 0), mesh)
    weights, rest = items["params"], items["training"]
    average = None if shapes.average is None else weights
    return TrainState(rest.get("params", weights), rest["optimizer"], average), rest["tokens"]


def _items(state: TrainState, tokens: int) -> dict[str, Any]:
    """A checkpoint: `params` is all that using the model needs, `training` the rest of a resume."""
    raw = {} if state.average is None else {"params": state.params}
    return {
        "params": state.weights,
        "training": {"optimizer": state.optimizer, "tokens": tokens, **raw},
    }
