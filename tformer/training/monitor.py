"""Collects each step's metrics from the device, checks them, and turns them into rows."""

import contextlib
import math
import time
from typing import Any

import jax

from tformer.config.ranking import Ranking
from tformer.devices.features import compute_dtype, peak_flops
from tformer.devices.processes import is_first
from tformer.errors import ConfigError
from tformer.runs.folder import Metrics
from tformer.training.divergence import DivergedError
from tformer.training.job import Job
from tformer.training.reporter import Reporter

_TRACED_STEPS = 3  # How many steps the profiler records after `train.profile_after`.


class Monitor(contextlib.ExitStack):
    """Follows a job's steps and logs their metrics. `tokens` counts those trained on so far.

    An exception of the experiment's callback is kept as `failure`, so that the loop can save before
    raising it. So is the error for a `train.select` whose metric validation lacks.
    """

    def __init__(self, job: Job, tokens: int) -> None:
        super().__init__()
        experiment, flops = job.experiment, job.task.flops_per_token
        self.tokens = tokens
        self.failure: Exception | None = None
        self._experiment, self._job = experiment, job
        self._pending: dict[int, Any] = {}
        self._latest: Metrics = {}
        self._first_step, self._last_row = job.start + 1, (time.monotonic(), tokens)
        self._reporter = None
        if is_first():
            self._reporter = self.enter_context(Reporter(job))
        self._trace = self.enter_context(contextlib.ExitStack())
        self._trace_after = (after := experiment.train.profile_after) and job.start + after
        peak = peak_flops(compute_dtype(experiment.train.precision))
        self._peak_speed = peak and flops and peak * jax.device_count() / flops

    def advance(self, step: int, metrics: Metrics) -> None:
        """Notes a step that the device may not have finished yet."""
        self._pending[step], train = metrics, self._experiment.train
        # The first step compiles. The speed leaves it out, unless a row has no other step.
        if step == self._first_step < train.steps and step % train.log_every:
            self.catch_up()
            self._last_row = time.monotonic(), self.tokens
        if self._reporter:
            self._reporter.advance()
        after = self._trace_after
        if self._reporter and after and step in (after, after + _TRACED_STEPS):
            jax.block_until_ready(metrics)
            self._trace.close()
            if step == after:
                self._trace.enter_context(jax.profiler.trace(self._reporter.board_folder))

    def catch_up(self) -> None:
        """Waits for the steps so far. Raises `DivergedError` at the first that is not finite."""
        for step, metrics in jax.device_get(self._pending).items():
            self._latest = self._finite("train", step, metrics)
            self.tokens += round(self._latest.pop("weight"))
        self._pending = {}

    def flush(self) -> None:
        """Checks the steps so far and stores their rows, as must be done before a checkpoint.

        No diverged state may be saved, and no row up to a saved step may be lost.
        """
        self.catch_up()
        if self._reporter:
            self._reporter.flush()

    def log_training(self, step: int, learning_rate: float, diagnostics: Metrics) -> None:
        """Writes a `train` row, with the speed since the one before.

        A diagnostic that is not finite is left out: it must neither end the run nor break the JSON.
        """
        self.catch_up()
        (then, tokens), now = self._last_row, time.monotonic()
        speed = (self.tokens - tokens) / (now - then)
        self._last_row = now, self.tokens
        row = {"learning_rate": learning_rate, "tokens": self.tokens, "tokens_per_second": speed}
        if self._peak_speed:
            row["flops_utilization"] = speed / self._peak_speed
        row |= self._job.task.progress(step)
        row |= {name: x for name, value in diagnostics.items() if math.isfinite(x := float(value))}
        self.log("train", step, self._latest | row)

    def log(self, split: str, step: int, metrics: Metrics) -> None:
        """Checks that a row is finite. The first process logs it and calls `on_metrics`."""
        row = {"split": split, "step": step, "loss": None} | self._finite(split, step, metrics)
        if not self._reporter:
            return
        self._reporter.write(row)
        try:
            if split == "valid":
                _check_selected(self._experiment.train.select, metrics)
            if self._experiment.on_metrics and not self.failure:
                self._experiment.on_metrics(row)
        except Exception as error:
            self.failure = error

    def _finite(self, split: str, step: int, metrics: Metrics) -> Metrics:
        metrics = {name: x if isinstance(x, int) else float(x) for name, x in metrics.items()}
        if broken := [f"{name} is {x}" for name, x in metrics.items() if not math.isfinite(x)]:
            raise DivergedError(self._job, split, step, ", ".join(broken))
        return metrics


def _check_selected(select: str, metrics: Metrics) -> None:
    if select not in ("", "last") and Ranking(select).name not in metrics:
        raise ConfigError(
            f"train.select={select} names no metric of validation, which has {', '.join(metrics)}: "
            "the run is saved, and goes on once that is corrected"
        )
