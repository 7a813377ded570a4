"""Where rows of metrics go: `metrics.jsonl`, TensorBoard, the log and the progress bar."""

import contextlib
import datetime
import logging
import re
import sys

from rich import console, file_proxy, progress

from tformer.runs.folder import Metrics
from tformer.training.board import Board
from tformer.training.job import Job

_FOR_EVER = 1e9  # Seconds. A run with this many left is meant to be stopped by hand.
_log = logging.getLogger(__name__)


class Reporter(contextlib.ExitStack):
    """Writes a job's rows of metrics to each destination, and shows a terminal's progress bar.

    Of jobs that train together, only the first shows a bar.
    """

    def __init__(self, job: Job) -> None:
        super().__init__()
        run, start, steps = job.run, job.start, job.experiment.train.steps
        self._run, self._steps, self._label = run, steps, job.label
        self.board_folder = self.enter_context(run.writing_logs(start)) / "tensorboard"
        self._board = Board(self.board_folder, start + 1)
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
        # A visible bar replaces stderr by a proxy, so a proxy means that another job has one.
        if self._bar.console.is_terminal and not isinstance(sys.stderr, file_proxy.FileProxy):
            self._bar.start()
            self.callback(self._hide_bar)

    def advance(self) -> None:
        """Moves the progress bar on by one step."""
        self._bar.advance(self._task)

    def write(self, row: Metrics) -> None:
        """Writes a row that has a `split` and a `step`."""
        self._run.append_metrics(row)
        split, step = row["split"], row["step"]
        values = {name: x for name, x in row.items() if name not in ("split", "step")}
        self._board.add(step, {f"{split}/{name}": x for name, x in values.items()})
        shown, groups = _grouped(values)
        if split == "train" and 0 < (left := self._bar.tasks[0].time_remaining or 0) < _FOR_EVER:
            shown.append(f"{datetime.timedelta(seconds=left)} left")
        _log.info("%s%s %d/%d: %s", self._label, split, step, self._steps, ", ".join(shown))
        for name, members in groups.items():
            _log.info("%s  %s: %s", self._label, name, ", ".join(_shown(members)))

    def _hide_bar(self) -> None:
        with contextlib.suppress(OSError):  # The terminal may have been closed.
            self._bar.stop()

    def flush(self) -> None:
        """Returns when the rows so far are in the run folder."""
        self._run.upload_logs()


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
