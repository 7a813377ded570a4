"""The training loop: next batch, step, log, evaluate, save."""

import logging
import math
import time
from typing import Any

import jax

from tformer.config.experiment import Experiment
from tformer.errors import RunError
from tformer.runs import checkpoints
from tformer.runs.folder import Metrics, RunFolder
from tformer.training.monitor import Monitor
from tformer.training.optimizers import learning_rate_at, optimizer_for
from tformer.training.signals import deferred_signals
from tformer.training.step import TrainState, compile_step, init_state
from tformer.training.task import Task, evaluate

_log = logging.getLogger(__name__)


def fit(experiment: Experiment, task: Task, run: RunFolder, start: int) -> None:
    """Trains from the checkpoint of step `start`, or from 0, to `train.steps`."""
    train = experiment.train
    init_key, dropout_key = jax.random.split(jax.random.key(train.seed))
    state, tokens = _starting_state(experiment, task, run, start, init_key)
    train_step = compile_step(task.loss, optimizer_for(experiment), train)
    batch, saved_at = task.batch(start + 1), time.monotonic()

    with deferred_signals() as stop, Monitor(experiment, run, start, tokens).running() as monitor:
        for step in range(start + 1, train.steps + 1):
            rate = learning_rate_at(experiment.optimizer, step, train.steps)
            state, pending = train_step(state, batch, dropout_key, step, rate)
            last = step == train.steps
            batch = batch if last else task.batch(step + 1)  # Packed while the device computes.
            metrics = _finite(pending, step, run)
            monitor.advance(round(metrics.pop("weight")))

            if last or step % train.log_every == 0:
                monitor.log_training(step, metrics | {"learning_rate": rate})
            is_best = False
            if last or step % train.eval_every == 0:
                valid = evaluate(task, state.weights, "valid", final=False)
                monitor.log("valid", step, _finite(valid, step, run))
                is_best = run.best_step([*checkpoints.saved_steps(run), step]) == step
            overdue = time.monotonic() - saved_at > 60 * train.checkpoint_minutes
            stopping = stop or monitor.failure
            if last or stopping or is_best or overdue or step % train.checkpoint_every == 0:
                checkpoints.save(run, step, _items(state, monitor.tokens), train.keep_checkpoints)
                saved_at = time.monotonic()
                if stop or stopping:
                    _log.info("Saved step %d and stopped; the same command resumes", step)
                    break
    if monitor.failure:
        raise monitor.failure


def _starting_state(
    experiment: Experiment, task: Task, run: RunFolder, start: int, key: jax.Array
) -> tuple[TrainState, int]:
    """The state, and the count of tokens trained on so far."""
    # Placed as a restored state is, so that both kinds run the same compiled code.
    fresh = jax.jit(
        lambda key: init_state(task.init(key), optimizer_for(experiment), experiment.train),
        out_shardings=checkpoints.placement(),
    )
    shapes = fresh.eval_shape(key)
    size = sum(leaf.size for leaf in jax.tree.leaves(shapes.params))
    _log.info("Training %s parameters on %s", f"{size:,}", jax.local_devices()[0].device_kind)
    if not start:
        return fresh(key), 0
    _log.info("Resuming from step %d", start)
    items = checkpoints.restore(run, start, _items(shapes, 0))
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


def _finite(metrics: Metrics, step: int, run: RunFolder) -> Metrics:
    """The metrics as Python numbers. Stops the run before a broken state can be saved."""
    metrics = {name: float(value) for name, value in jax.device_get(metrics).items()}
    if broken := [f"{name} is {x}" for name, x in metrics.items() if not math.isfinite(x)]:
        saved = checkpoints.saved_steps(run)
        kept = f"the checkpoint of step {saved[-1]} is kept" if saved else "nothing was saved yet"
        raise RunError(
            f"training diverged at step {step} ({', '.join(broken)}); {kept}. Try a lower "
            "--optimizer.learning_rate in a new --workdir, or --jax_debug_nans to find the cause"
        )
    return metrics
