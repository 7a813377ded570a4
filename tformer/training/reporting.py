"""Where rows of metrics go: `metrics.jsonl`, TensorBoard, the log and the progress bar."""

import contextlib
import datetime
import logging

from rich import console, progress

from tformer.runs.folder import Metrics, RunFolder

_log = logging.getLogger(__name__)


class Reporter(contextlib.ExitStack):
    """Reports on the steps after `start`, of `steps`. The bar shows if there is a terminal."""

    def __init__(self, run: RunFolder, start: int, steps: int) -> None:
        import tensorboardX

        super().__init__()
        self._run, self._steps = run, steps
        self.board_folder = str(self.enter_context(run.writing_logs(start)) / "tensorboard")
        self._board = self.enter_context(
            tensorboardX.SummaryWriter(self.board_folder, purge_step=start + 1, flush_secs=10)
        )
        self._bar = progress.Progress(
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
        self._task = self._bar.add_task("", total=steps, completed=start)
        if self._bar.console.is_terminal:
            self.enter_context(self._bar)

    def advance(self) -> None:
        """Counts one step."""
        self._bar.advance(self._task)

    def write(self, row: Metrics) -> None:
        """Writes a row that has a `split` and a `step`."""
        self._run.append_metrics(row)
        split, step, shown = row["split"], row["step"], []
        for name, value in row.items():
            if name not in ("split", "step"):
                self._board.add_scalar(f"{split}/{name}", value, step)
                shown.append(f"{name} {value:,.0f}" if value >= 1000 else f"{name} {value:.4g}")
        if split == "train" and (left := self._bar.tasks[0].time_remaining):
            shown.append(f"{datetime.timedelta(seconds=left)} left")
        _log.info("%s %d/%d: %s", split, step, self._steps, ", ".join(shown))

    def flush(self) -> None:
        """Returns when the rows so far are in the run folder."""
        self._board.flush()
        self._run.upload_logs()
