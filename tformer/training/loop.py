"""The training loop: next batch, step, log, evaluate, save."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any

import jax

from tformer.devices.processes import in_any
from tformer.errors import RunError
from tformer.runs import checkpoints
from tformer.runs.folder import Metrics
from tformer.training.feeding import Feeder
from tformer.training.finetuning import starting_params
from tformer.training.job import Job
from tformer.training.monitor import Monitor
from tformer.training.optimizers import learning_rate_at
from tformer.training.signals import deferred_signals
from tformer.training.step import TrainState
from tformer.training.task import evaluate

_log = logging.getLogger(__name__)


def fit(job: Job) -> None:
    """Runs a job's loop. A signal to stop takes effect once the step in hand is saved."""
    with deferred_signals(job.start) as should_stop:
        loop(job, should_stop)


def loop(job: Job, should_stop: Callable[[int], bool]) -> None:
    """Trains from the checkpoint of step `job.start`, or from 0, to `train.steps`.

    The host waits for a device only at the first step, and at those that log, evaluate or save.
    """
    if job.is_trained:
        return
    with Trainer(job, should_stop) as trainer:
        while not trainer.is_done:
            inputs = trainer.next_inputs()
            trainer.state, metrics = job.programs.step(trainer.state, *inputs)
            trainer.log(metrics)
            is_best = trainer.evaluate_if_due()
            trainer.save_if_due(is_best)


class Trainer(contextlib.ExitStack):
    """A job in training: its state, its latest step, and what the loop does around each step.

    It holds the run's logs open until it is closed.
    """

    def __init__(self, job: Job, should_stop: Callable[[int], bool]) -> None:
        super().__init__()
        self.job, self.step = job, job.start
        self._train, self._should_stop, self._has_stopped = job.experiment.train, should_stop, False
        init_key, self._dropout_key = jax.random.split(jax.random.key(self._train.seed))
        self.state, tokens = _starting_state(job, init_key)
        self._feed = Feeder(job.task.batch, job.mesh, job.start + 1)
        self._saved_at = time.monotonic()
        self._monitor = self.enter_context(Monitor(job, tokens))

    @property
    def is_done(self) -> bool:
        """Whether the job has taken its last step, or was asked to stop and is saved."""
        return self._has_stopped or self.step >= (self.job.until or self._train.steps)

    def next_inputs(self) -> tuple:
        """Moves on one step, and returns its batch, key, number, learning rate and weight decay."""
        self.step += 1
        batch, decay = self._feed(self.step), self.job.experiment.optimizer.weight_decay
        return batch, self._dropout_key, self.step, self._learning_rate(), decay

    def log(self, metrics: Metrics) -> None:
        """Notes the step's metrics, and writes a row every `train.log_every` steps."""
        self._monitor.advance(self.step, metrics)
        if self._is_due(self._train.log_every):
            self._monitor.log_training(self.step, self._learning_rate())

    def evaluate_if_due(self) -> bool:
        """Validates every `train.eval_every` steps. Returns whether that found a new best step."""
        if not self._is_due(self._train.eval_every):
            return False
        self._monitor.catch_up()
        metrics = evaluate(self.job.task, self.state.weights, "valid", final=False)
        self._monitor.log("valid", self.step, metrics)
        return checkpoints.is_best(self.job.run, self.step)

    def save_if_due(self, is_best: bool) -> None:
        """Saves on schedule, at a new best step, and before a signal or a callback ends the run."""
        job, train, monitor, step = self.job, self._train, self._monitor, self.step
        overdue = failed = False
        # To agree, processes must wait for each other, so they ask only at steps that wait anyway.
        has_waited = self._is_due(train.log_every) or self._is_due(train.eval_every)
        if has_waited or jax.process_count() == 1:
            is_late = time.monotonic() - self._saved_at > 60 * train.checkpoint_minutes
            overdue, failed = in_any(is_late, monitor.failure is not None)
        self._has_stopped = self._should_stop(step)
        if self._is_due(train.checkpoint_every) or overdue or is_best or failed or self.is_done:
            monitor.flush()
            items = _items(self.state, monitor.tokens)
            checkpoints.save(job.run, step, items, train.keep_checkpoints)
            self._saved_at = time.monotonic()
        if failed:
            raise monitor.failure or RunError("the first process's on_metrics failed")
        if self._has_stopped:
            _log.info("%sSaved step %d and stopped; the same command resumes", job.label, step)

    def _learning_rate(self) -> float:
        return learning_rate_at(self.job.experiment.optimizer, self.step, self._train.steps)

    def _is_due(self, every: int) -> bool:
        """Whether this step is a multiple of `every`. At the run's last step everything is due."""
        return self.step % every == 0 or self.step == self._train.steps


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
