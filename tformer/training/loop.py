"""The training loop: next batch, step, log, evaluate, save."""

import logging
import time
from typing import Any

import jax
from jax.sharding import Mesh

from tformer.config.experiment import Experiment
from tformer.devices.processes import in_any
from tformer.devices.sharding import shardings
from tformer.errors import RunError
from tformer.runs import checkpoints
from tformer.runs.folder import RunFolder
from tformer.training.feeding import Feeder
from tformer.training.monitor import Monitor
from tformer.training.optimizers import learning_rate_at, optimizer_for
from tformer.training.signals import deferred_signals
from tformer.training.step import TrainState, compile_step, init_state
from tformer.training.task import Task, evaluate

_log = logging.getLogger(__name__)


def fit(experiment: Experiment, task: Task, run: RunFolder, start: int, mesh: Mesh) -> None:
    """Trains from the checkpoint of step `start`, or from 0, to `train.steps`.

    Between the steps that log, evaluate or save, the host never waits for a device.
    """
    train = experiment.train
    init_key, dropout_key = jax.random.split(jax.random.key(train.seed))
    state, tokens = _starting_state(experiment, task, run, start, mesh, init_key)
    train_step = compile_step(task.loss, optimizer_for(experiment), train)
    feed, saved_at = Feeder(task.batch, mesh, start + 1), time.monotonic()
    monitor = Monitor(experiment, run, start, tokens, task.flops_per_weight)

    with monitor, deferred_signals(start) as should_stop:
        for step in range(start + 1, train.steps + 1):
            rate = learning_rate_at(experiment.optimizer, step, train.steps)
            state, metrics = train_step(state, feed(step), dropout_key, step, rate)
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
            stops = should_stop(step) or failed
            if last or stops or is_best or overdue or step % train.checkpoint_every == 0:
                monitor.flush()
                checkpoints.save(run, step, _items(state, monitor.tokens), train.keep_checkpoints)
                saved_at = time.monotonic()
            if stops:
                _log.info("Saved step %d and stopped; the same command resumes", step)
                break
    if failed:
        raise monitor.failure or RunError("the first process's on_metrics failed")


def _starting_state(
    experiment: Experiment, task: Task, run: RunFolder, start: int, mesh: Mesh, key: jax.Array
) -> tuple[TrainState, int]:
    """The state, and the count of tokens trained on so far. No device ever holds all of it."""

    def fresh(key: jax.Array) -> TrainState:
        return init_state(task.init(key), optimizer_for(experiment), experiment.train)

    shapes = jax.eval_shape(fresh, key)
    layout = " × ".join(f"{name} {count}" for name, count in mesh.shape.items())
    devices = f"{mesh.size} × {mesh.devices.flat[0].device_kind}"
    _log.info("Training %s parameters on %s (%s)", f"{shapes.size:,}", devices, layout)
    if not start:
        return jax.jit(fresh, out_shardings=shardings(shapes, mesh))(key), 0
    _log.info("Resuming from step %d", start)
    items = checkpoints.restore(run, start, _items(shapes, 0), mesh)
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
