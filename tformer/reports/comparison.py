"""Groups runs that differ only in their seed into ranked rows, with means and standard errors."""

import bisect
import dataclasses
import functools
import math
import os
import re
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from tformer.config.fields import as_text
from tformer.config.ranking import Ranking, is_number
from tformer.errors import ConfigError
from tformer.reports.settings import GROUP, settings_of
from tformer.reports.summaries import Summary, fair_ranking
from tformer.runs.folder import StoragePath

COSTS = ("parameters", "active_parameters", "tokens", "flops", "seconds")


class ChoiceError(ConfigError):
    """`--baseline`, `--best_over` or `--columns` names something that the report does not have."""


class Estimate(NamedTuple):
    """A metric's mean and standard error over so many `runs`. For one run, `error` is None."""

    mean: float
    error: float | None
    runs: int


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    """The runs of one config, over its seeds. `values` has the fields that vary between rows."""

    values: dict[str, Any]
    runs: list[Summary]

    @functools.cached_property
    def metrics(self) -> dict[str, Estimate]:
        """Each metric's mean and standard error over the row's finished runs."""
        found: dict[str, list[float]] = {}
        for run in self.runs:
            for name, value in run.results.items():
                found.setdefault(name, []).append(value)
        return {
            name: Estimate(
                statistics.fmean(each),
                statistics.stdev(each) / len(each) ** 0.5 if len(each) > 1 else None,
                len(each),
            )
            for name, each in found.items()
        }

    @property
    def group(self) -> float:
        """The number of the group within which the row is ranked. Infinite if still unknown."""
        return self.values.get(GROUP, 1) or math.inf

    @property
    def steps(self) -> list[int]:
        """The steps at which the row's finished runs were scored."""
        return [run.step for run in self.runs if run.step]

    @property
    def running(self) -> list[Summary]:
        """The row's runs that have not finished, failed or been pruned."""
        return [run for run in self.runs if run.state == "unfinished"]

    @property
    def has_failed(self) -> bool:
        """Whether all of the row's runs have failed."""
        return self.count("failed") == len(self.runs)

    @property
    def has_mostly_failed(self) -> bool:
        """Whether over half of its runs have failed, so that its mean is of the lucky ones."""
        return 2 * self.count("failed") > len(self.runs)

    def latest(self, split: str, metric: str) -> float | None:
        """The mean of the last value of a metric that each unfinished run has logged."""
        found = [x for run in self.running if (x := run.latest(split, metric)) is not None]
        return statistics.fmean(found) if found else None

    def count(self, state: str) -> int:
        """How many of the row's runs are in a state, such as "finished"."""
        return sum(run.state == state for run in self.runs)

    def cost(self, name: str) -> float | None:
        """The mean of one of `COSTS` over the finished runs, or over all if none has finished."""
        runs = [run for run in self.runs if run.state == "finished"] or self.runs
        known = [run.costs[name] for run in runs if name in run.costs]
        return statistics.mean(known) if known else None


class Comparison:
    """Runs grouped into `rows`, which are ranked by one metric and compared with a baseline.

    Within each group the best row comes first. Rows whose runs mostly failed follow, and then those
    without results, by their latest logs. With `best_over`, rows that differ only in those fields
    are one method, and only its best row is kept. `tried` has them all, by the one that is kept.
    """

    def __init__(
        self,
        runs: list[Summary],
        ranking: Ranking,
        baseline: str | None,
        best_over: Sequence[str] = (),
    ) -> None:
        self.asked, self.ranking = ranking, (ranking := fair_ranking(ranking, runs))
        self.metric, settings = f"valid.{ranking.name}", settings_of(runs, ranking)
        names = dict.fromkeys(name for each in settings for name in each if name != "train.seed")
        self.fields = [name for name in names if len({each.get(name) for each in settings}) > 1]
        groups: dict[tuple, list[Summary]] = {}
        for run, values in zip(runs, settings, strict=True):
            groups.setdefault(tuple(map(values.get, self.fields)), []).append(run)
        rows = [Row(dict(zip(self.fields, key, strict=True)), each) for key, each in groups.items()]
        self.rows = sorted(rows, key=lambda row: (row.group, self._cost(row), self.standing(row)))
        self.best_over = [field_named(name, self.fields) for name in best_over]
        self.tried = self._by_method()
        self.rows = [*self.tried]

        metrics = dict.fromkeys(name for row in self.rows for name in row.metrics)
        if valid := [name.split(".", 1)[1] for name in metrics if name.startswith("valid.")]:
            ranking.check_among(valid)
        self.other_metrics = sorted(
            (name for name in metrics if name != self.metric), key=lambda x: x[:6] != "valid."
        )
        self.baseline = self._unvaried() if baseline is None else self._chosen(baseline)
        self.baseline = self.baseline if len(self.rows) > 1 else None

    def rank(self, row: Row) -> int | None:
        """The row's rank within its group, from 1, or None without a result. Ties share a rank."""
        if self.metric not in row.metrics:
            return None
        first = bisect.bisect_left(self.rows, row.group, key=lambda each: each.group)
        place = row.group, self._cost(row)
        return (
            1 + bisect.bisect_left(self.rows, place, key=lambda x: (x.group, self._cost(x))) - first
        )

    def idle_fields(self) -> list[tuple[str, ...]]:
        """Fields without effect: runs that differ in them logged the same losses and results."""
        twins: dict[tuple, list[Row]] = {}
        for row in self.rows:
            for run in (run for run in row.runs if run.results and run.losses):
                key = run.values["train.seed"], run.losses, *run.results.items()
                twins.setdefault(key, []).append(row)
        fields = [name for name in self.fields if "." in name and name != "train.select"]
        differing = (
            tuple(name for name in fields if len({row.values[name] for row in rows}) > 1)
            for rows in twins.values()
        )
        return list(dict.fromkeys(filter(None, differing)))

    def standing(self, row: Row) -> tuple[float, float]:
        """The sort key of an unfinished row: its latest validation, then its training loss."""
        valid = self.ranking.cost({self.ranking.name: row.latest("valid", self.ranking.name)})
        first, second = (math.inf if x is None else x for x in (valid, row.latest("train", "loss")))
        return first, second

    def best_run(self, row: Row) -> Summary:
        """The row's run with the best result, or without results one that is still training."""

        def cost(run: Summary) -> tuple[float, bool]:
            found = self.ranking.cost({self.ranking.name: run.results.get(self.metric)})
            return math.inf if found is None else found, run.state != "unfinished"

        return min(row.runs, key=cost)

    def against_baseline(self, row: Row) -> Row | None:
        """The baseline's row, if this row can be compared with it, and else None."""
        other = self.baseline
        if not other or row is other or row.group != other.group:
            return None
        return other if self.metric in row.metrics and self.metric in other.metrics else None

    def short(self, field: str) -> str:
        """A field's name without its section, if that says enough and no other ends alike."""
        section, _, ending = field.rpartition(".")
        is_clear = "_" in ending or section in ("model", "options")
        return (
            ending
            if is_clear and sum(x.rpartition(".")[2] == ending for x in self.fields) == 1
            else field
        )

    def label(self, values: dict[str, Any]) -> str:
        """The values as `field=value, …`, with the fields' short names."""
        return ", ".join(f"{self.short(name)}={as_text(x)}" for name, x in values.items())

    def edges(self, row: Row) -> list[str]:
        """The fields of `best_over` in which the row is at an end of what its method tried.

        Zero is no edge, for nothing lies beyond it.
        """
        tried = {name: {each.values[name] for each in self.tried[row]} for name in self.best_over}
        return [
            name
            for name, values in tried.items()
            if self.rank(row) and all(map(is_number, values))
            if row.values[name] in {min(values), max(values)} - {0}
        ]

    def _by_method(self) -> dict[Row, list[Row]]:
        """Each method's rows, by the best. A row without results joins any that has its config."""
        methods = dict[tuple, list[Row]]()
        for row in self.rows:
            rest = {name: x for name, x in row.values.items() if name not in self.best_over}
            config = tuple(x for name, x in rest.items() if "." in name and name != "train.select")
            is_open = self.best_over and not row.metrics
            key = next((x for x in methods if x[0] == config), None) if is_open else None
            methods.setdefault(key or (config, *rest.values()), []).append(row)
        return {rows[0]: rows for rows in methods.values()}

    def _cost(self, row: Row) -> tuple[bool, float]:
        """Whether to distrust a row's mean, and that mean, signed so that lower is better."""
        if not (found := row.metrics.get(self.metric)):
            return True, math.inf
        return row.has_mostly_failed, self.ranking.cost({self.ranking.name: found.mean})  # type: ignore[return-value]

    def _unvaried(self) -> Row | None:
        """The default baseline: the row of the first trial that overrides nothing but the seed."""
        found = {
            (len(run.name), run.name): row
            for row in self.rows
            for run in row.runs
            if re.fullmatch(r"base|train\.seed=\d+", run.name)
        }
        return found[min(found)] if found else None

    def _chosen(self, text: str) -> Row:
        """The one row that the text of `--baseline` names."""
        rows = [x for x in self.rows if any(is_named(text, run.name, run.path) for run in x.runs)]
        rows = rows or [row for row in self.rows if fits(row.runs[0].values | row.values, text)]
        if len(rows) != 1:
            kept = " of those that --best_over keeps" if self.best_over else ""
            raise ChoiceError(
                f"--baseline={text} fits {len(rows)} rows{kept}: give a run's folder or name, such "
                f"as {self.rows[0].runs[0].name}, or FIELD=VALUE,… of {', '.join(self.fields)}"
            )
        return rows[0]


def field_named(name: str, varied: Collection[str]) -> str:
    """The one of the `varied` fields that `--best_over` means, with or without its section."""
    if len(found := [field for field in varied if f".{field}".endswith(f".{name}")]) != 1:
        known = ", ".join(sorted(varied)) or "none"
        raise ChoiceError(f"--best_over={name} must name one of the fields that vary: {known}")
    return found[0]


def fits(values: Mapping[str, Any], text: str) -> bool:
    """Whether the values match the text `FIELD=VALUE,…`, in which a field may lack its section."""

    def is_written(value: Any, written: str) -> bool:
        written = written.removeprefix('"').removesuffix('"')
        try:
            return (
                float(written) == value
                if type(value) in (int, float)
                else written == as_text(value)
            )
        except ValueError:
            return False

    return all(
        any(
            is_written(x, written) for name, x in values.items() if f".{name}".endswith(f".{field}")
        )
        for field, _, written in (x.partition("=") for x in re.split(r",\s*(?=[\w.]+=)", text))
    )


def is_named(text: str, name: str, path: StoragePath) -> bool:
    """Whether the text is a run's name in the report, or any path to its folder."""
    names = (text.rstrip("/"), text.rstrip("/").rpartition("trials/")[2])
    return name in names or os.path.realpath(os.path.expanduser(text)) == os.path.realpath(path)
