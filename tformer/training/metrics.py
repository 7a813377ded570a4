"""From each step's metrics to the rows in `metrics.jsonl`, TensorBoard, the log and a callback."""

import contextlib
import datetime
import logging
import math
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from rich import console, file_proxy, progress

from tformer.config.ranking import Ranking
from tformer.devices.features import compute_dtype, peak_flops
from tformer.devices.processes import is_first
from tformer.errors import ConfigError, RunError
from tformer.runs.folder import Metrics
from tformer.runs.tensorboard import Board
from tformer.training.job import Job

_PROFILED_STEPS = 3  # How many steps the profiler records after `train.profile_after`.
_FOR_EVER = 1e9  # Seconds. A run with this many left is meant to be stopped by hand.
_log = logging.getLogger(__name__)


class NotFiniteError(RunError):
    """A metric of `split` is NaN or infinite at `step`. The message names those that are."""

    def __init__(self, split: str, step: int, symptoms: str) -> None:
        super().__init__(symptoms)
        self.split, self.step = split, step


class TrainingLog:
    """Follows a job's steps and logs their metrics. `tokens` counts those trained on so far.

    Only the first process has a `folder` to write in. An exception of the experiment's callback is
    kept as `failure`, so that the loop can save before raising it. So is the error for a
    `train.select` whose metric validation lacks.
    """

    def __init__(self, job: Job, tokens: int, folder: Path | None, bar: progress.Progress) -> None:
        self.tokens = tokens
        self.failure: Exception | None = None
        self.profiler = contextlib.ExitStack()
        self._job, self._bar = job, bar
        self._board = folder and Board(folder / "tensorboard", job.start + 1)
        self._pending: dict[int, Any] = {}
        self._latest: Metrics = {}
        self._last_row = time.monotonic(), tokens

    def add(self, step: int, metrics: Metrics) -> None:
        """Notes a step that the device may not have finished yet."""
        self._pending[step], taken = metrics, step - self._job.start
        # The first step compiles. The speed leaves it out, unless a row has no other step.
        if taken == 1 and not self._job.is_due("log", step):
            self.catch_up()
            self._last_row = time.monotonic(), self.tokens
        self._bar.advance(self._bar.task_ids[0])
        after = self._job.experiment.train.profile_after
        if self._board and after and taken in (after, after + _PROFILED_STEPS):
            jax.block_until_ready(metrics)
            self.profiler.close()
            if taken == after:
                self.profiler.enter_context(jax.profiler.trace(self._board.folder))

    def catch_up(self) -> None:
        """Waits for the steps so far. Raises `NotFiniteError` at the first that is not finite."""
        for step, metrics in jax.device_get(self._pending).items():
            self._latest = _finite("train", step, metrics)
            self.tokens += round(self._latest.pop("weight"))
        self._pending = {}

    def write_training(self, step: int, learning_rate: float, diagnostics: Metrics) -> None:
        """Writes a `train` row, with the speed since the one before.

        A diagnostic that is not finite is left out: it must neither end the run nor break the JSON.
        """
        self.catch_up()
        (then, tokens), now, task = self._last_row, time.monotonic(), self._job.task
        speed = (self.tokens - tokens) / (now - then)
        self._last_row = now, self.tokens
        row = {"learning_rate": learning_rate, "tokens": self.tokens, "tokens_per_second": speed}
        peak = peak_flops(compute_dtype(self._job.experiment.train))
        if peak and task.flops_per_token:
            row["flops_utilization"] = speed * task.flops_per_token / (peak * jax.device_count())
        row |= task.progress(step)
        row |= {name: x for name, value in diagnostics.items() if math.isfinite(x := float(value))}
        self.write("train", step, self._latest | row)

    def write(self, split: str, step: int, metrics: Metrics) -> None:
        """Checks that a row is finite. The first process logs it and calls `on_metrics`."""
        values: Metrics = {"loss": None, **_finite(split, step, metrics)}  # The loss comes first.
        experiment = self._job.experiment
        if not self._board:
            return
        self._job.run.append_metrics(row := {"split": split, "step": step} | values)
        self._board.add(step, {f"{split}/{name}": x for name, x in values.items()})
        self._print(split, step, values)
        try:
            if split == "valid":
                _check_selected(experiment.train.select, metrics)
            if experiment.on_metrics and not self.failure:
                experiment.on_metrics(row)
        except Exception as error:
            self.failure = error

    def _print(self, split: str, step: int, values: Metrics) -> None:
        (shown, groups), label = _grouped(values), self._job.label
        if split == "train" and 0 < (left := self._bar.tasks[0].time_remaining or 0) < _FOR_EVER:
            shown.append(f"{datetime.timedelta(seconds=left)} left")
        steps = self._job.experiment.train.steps
        _log.info("%s%s %d/%d: %s", label, split, step, steps, ", ".join(shown))
        for name, members in groups.items():
            _log.info("%s  %s: %s", label, name, ", ".join(_shown(members)))


@contextlib.contextmanager
def open_log(job: Job, tokens: int) -> Iterator[TrainingLog]:
    """The log of a job that has trained on so many `tokens`. Rows after its start are dropped."""
    writing = job.run.writing_logs(job.start) if is_first() else contextlib.nullcontext()
    with writing as folder, _progress_bar(job) as bar:
        log = TrainingLog(job, tokens, folder, bar)
        with log.profiler:
            yield log


@contextlib.contextmanager
def _progress_bar(job: Job) -> Iterator[progress.Progress]:
    """A bar that estimates the time left. A terminal shows it, for one job at a time."""
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        speed_estimate_period=300,
    )
    bar.add_task("", total=job.experiment.train.steps, completed=job.start)
    # A visible bar replaces stderr by a proxy, so a proxy means that another job has one.
    if is_first() and bar.console.is_terminal and not isinstance(sys.stderr, file_proxy.FileProxy):
        bar.start()
    try:
        yield bar
    finally:
        with contextlib.suppress(OSError):  # The terminal may have been closed.
            bar.live.stop()


def _finite(split: str, step: int, metrics: Metrics) -> Metrics:
    metrics = {name: x if isinstance(x, int) else float(x) for name, x in metrics.items()}
    if broken := [f"{name} is {x}" for name, x in metrics.items() if not math.isfinite(x)]:
        raise NotFiniteError(split, step, ", ".join(broken))
    return metrics


def _check_selected(select: str, metrics: Metrics) -> None:
    if select not in ("", "last") and Ranking(select).name not in metrics:
        raise ConfigError(
            f"train.select={select} names no metric of validation, which has {', '.join(metrics)}: "
            "the run is saved, and goes on once that is corrected"
        )


def _grouped(values: Metrics) -> tuple[list[str], dict[str, Metrics]]:
    """The texts for a row's main log line, and metrics such as news/loss grouped by prefix."""
    own, groups = Metrics(), dict[str, Metrics]()
    for name, x in values.items():
        group, _, member = name.partition("/")
        if member and not member.isdecimal():
            groups.setdefault(group, {})[member] = x
        else:
            own[name] = x
    return _shown(own), groups


def _shown(values: Metrics) -> list[str]:
    """Each metric as "name value". Numbered ones, such as those per expert, share one list."""
    shown, numbered = [], dict[str, dict[int, str]]()
    for name, x in values.items():
        if match := re.fullmatch(r"(.+?)/(\d+)(/.+)?", name):
            numbered.setdefault(match[1] + (match[3] or ""), {})[int(match[2])] = f"{x:.2g}"
        else:
            shown.append(f"{name} {x:,.0f}" if x >= 1000 else f"{name} {x:.4g}")
    lists = {name: " ".join(each[at] for at in sorted(each)) for name, each in numbered.items()}
    return shown + [f"{name} [{text}]" for name, text in lists.items()]
