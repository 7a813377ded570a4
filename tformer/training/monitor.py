"""Where metrics go: `metrics.jsonl`, TensorBoard, the log, the progress bar and the callback."""

import contextlib
import datetime
import logging
import time
from collections.abc import Iterator

from rich import console, progress

from tformer.config.experiment import Experiment
from tformer.runs.folder import Metrics, RunFolder

_log = logging.getLogger(__name__)


class Monitor:
    """Reports on the steps after `start`, at which `tokens` had been trained on.

    What the experiment's callback raises is kept as `failure`, so that the loop can save first.
    """

    def __init__(self, experiment: Experiment, run: RunFolder, start: int, tokens: int) -> None:
        import tensorboardX

        run.rewind_metrics(start)
        self.tokens = tokens
        self.failure: Exception | None = None
        self._run, self._steps, self._callback = run, experiment.train.steps, experiment.on_metrics
        self._last_row = time.monotonic(), tokens
        self._board = tensorboardX.SummaryWriter(
            str(run.path / "tensorboard"), purge_step=start + 1, flush_secs=10
        )
        terminal = console.Console(stderr=True)
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=terminal,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            speed_estimate_period=300,
        )
        self._task = self._bar.add_task("", total=self._steps, completed=start)

    @contextlib.contextmanager
    def running(self) -> Iterator["Monitor"]:
        """Shows the bar, if there is a terminal, and closes the TensorBoard file at the end."""
        with self._board, self._bar if self._bar.console.is_terminal else contextlib.nullcontext():
            yield self

    def advance(self, tokens: int) -> None:
        """Counts one finished step."""
        self.tokens += tokens
        self._bar.advance(self._task)

    def log_training(self, step: int, metrics: Metrics) -> None:
        """Writes a `train` row, with the speed since the one before."""
        (then, tokens), now = self._last_row, time.monotonic()
        speed = (self.tokens - tokens) / (now - then)
        self._last_row = now, self.tokens
        self.log("train", step, metrics | {"tokens": self.tokens, "tokens_per_second": speed})

    def log(self, split: str, step: int, metrics: Metrics) -> None:
        """Writes one row everywhere."""
        row = {"split": split, "step": step, **metrics}
        self._run.append_metrics(row)
        for name, value in metrics.items():
            self._board.add_scalar(f"{split}/{name}", value, step)
        shown = [
            f"{name} {value:,.0f}" if value >= 1000 else f"{name} {value:.4g}"
            for name, value in metrics.items()
        ]
        if split == "train" and (left := self._bar.tasks[0].time_remaining):
            shown.append(f"{datetime.timedelta(seconds=left)} left")
        _log.info("%s %d/%d: %s", split, step, self._steps, ", ".join(shown))
        try:
            if self._callback and not self.failure:
                self._callback(row)
        except Exception as error:
            self.failure = error
