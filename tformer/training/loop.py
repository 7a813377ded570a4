"""The training loop: next batch, step, log, evaluate, save."""

import contextlib
import logging
import time
from collections.abc import Callable

import jax

from tformer.devices.processes import in_any
from tformer.errors import RunError
from tformer.runs import checkpoints
from tformer.runs.folder import Metrics
from tformer.tasks.task import evaluate
from tformer.training.adapting import Base
from tformer.training.divergence import DivergedError, with_layer
from tformer.training.job import Inputs, Job, StepInputs, loading_step
from tformer.training.monitor import Monitor
from tformer.training.signals import deferred_signals
from tformer.training.starting import checkpoint_items, log_start, state_after

_log = logging.getLogger(__name__)


def fit(job: Job) -> Base | None:
    """Runs a job's loop. A signal to stop takes effect once the current step is saved."""
    with deferred_signals(job.start) as should_stop:
        return loop(job, should_stop)


def loop(job: Job, should_stop: Callable[[int], bool]) -> Base | None:
    """Trains from the checkpoint of step `job.start`, or from 0, to `train.steps`.

    The host waits for a device only at the first step, and at those that log, evaluate or save.
    Under LoRA it returns the frozen weights, so that scoring need not load them again.
    """
    if job.is_trained:
        return None
    with Trainer(job, should_stop) as trainer:
        while not trainer.is_done:
            inputs = trainer.next_inputs()
            trainer.state, metrics = job.programs.step(trainer.state, *inputs)
            trainer.log(metrics)
            is_best = trainer.evaluate_if_due()
            trainer.save_if_due(is_best)
    return trainer.state.base


class Trainer(contextlib.ExitStack):
    """A job in training: its state, its latest step, and what the loop does around each step.

    It holds the run's logs open until it is closed.
    """

    def __init__(self, job: Job, should_stop: Callable[[int], bool]) -> None:
        super().__init__()
        self.job, self.step = job, job.start
        self._train, self._should_stop, self._has_stopped = job.experiment.train, should_stop, False
        log_start(job)
        self._inputs, self._rate, self._diagnostics = StepInputs(job), 0.0, Metrics()
        with loading_step(job, self._inputs):
            self.state, tokens = state_after(job, job.start)
        self._saved_at = time.monotonic()
        self.push(self._name_diverged_layer)
        self._monitor = self.enter_context(Monitor(job, tokens))

    @property
    def is_done(self) -> bool:
        """Whether the job has taken its last step, or was asked to stop and is saved."""
        return self._has_stopped or self.step >= (self.job.until or self._train.steps)

    def next_inputs(self) -> Inputs:
        """Advances to the next step, and returns its inputs.

        Diagnostics that are due run here, because the step itself donates the state.
        """
        self.step += 1
        inputs, job, by_layer = self._inputs(self.step), self.job, self._train.diagnostics
        self._rate = inputs.learning_rate
        if (by_layer or job.experiment.measure) and self._is_due(self._train.log_every):
            self._diagnostics = job.programs.diagnose(self.state, *inputs, by_layer=by_layer)
        return inputs

    def log(self, metrics: Metrics) -> None:
        """Notes the step's metrics, and writes a row every `train.log_every` steps."""
        self._monitor.advance(self.step, metrics)
        if self._is_due(self._train.log_every):
            self._monitor.log_training(self.step, self._rate, self._diagnostics)

    def evaluate_if_due(self) -> bool:
        """Validates if a validation is due. Returns whether that found a new best step."""
        if not self._is_due(self._train.eval_interval):
            return False
        self._monitor.catch_up()
        weights = self.state.whole(self.state.weights)
        metrics = evaluate(self.job.task, weights, "valid", final=False)
        self._monitor.log("valid", self.step, metrics)
        return checkpoints.is_best(self.job.run, self.step)

    def save_if_due(self, is_best: bool) -> None:
        """Saves on schedule, at a new best step, and before a signal or a callback ends the run."""
        job, train, monitor, step = self.job, self._train, self._monitor, self.step
        overdue = failed = False
        # To agree, processes must wait for each other, so they ask only at steps that wait anyway.
        has_waited = self._is_due(train.log_every) or self._is_due(train.eval_interval)
        if has_waited or jax.process_count() == 1:
            is_late = time.monotonic() - self._saved_at > 60 * train.checkpoint_minutes
            overdue, failed = in_any(is_late, monitor.failure is not None)
        self._has_stopped = self._should_stop(step)
        is_milestone = bool(train.keep_every and step % train.keep_every == 0)
        is_due = self._is_due(train.checkpoint_every) or is_milestone or overdue
        if is_due or is_best or failed or self.is_done:
            monitor.flush()
            if base := self.state.base:
                checkpoints.save_base(job.run, base.params)
            items = checkpoint_items(self.state, monitor.tokens)
            checkpoints.save(job.run, step, items, train.keep_checkpoints, is_milestone)
            self._saved_at = time.monotonic()
        if failed:
            raise monitor.failure or RunError("the first process's on_metrics failed")
        if self._has_stopped:
            _log.info("%sSaved step %d and stopped; the same command resumes", job.label, step)

    def _name_diverged_layer(
        self, kind: object, error: BaseException | None, trace: object
    ) -> None:
        """An exit callback that adds the first non-finite layer to a `DivergedError`."""
        if isinstance(error, DivergedError) and error.split == "train":
            del self.state  # Finding the layer needs its memory.
            raise with_layer(error, self.job, self._should_stop) from None

    def _is_due(self, every: int) -> bool:
        """Whether this step is a multiple of `every`. At the run's last step everything is due."""
        return self.step % every == 0 or self.step == self._train.steps
