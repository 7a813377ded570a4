"""Runs that differ only in their seed, as ranked rows with means and standard errors."""

import dataclasses
import functools
import math
import re
import statistics
from typing import Any, NamedTuple

from tformer.config.fields import as_text
from tformer.errors import ConfigError
from tformer.sweeps.ranking import Ranking
from tformer.sweeps.summaries import Summary

COSTS = ("parameters", "tokens", "flops", "seconds")


class Estimate(NamedTuple):
    """One run has no standard error."""

    mean: float
    error: float | None

    def minus(self, other: "Estimate") -> "Estimate":
        """The two count as independent."""
        errors = self.error, other.error
        error = None if None in errors else math.hypot(*errors)  # type: ignore[arg-type]
        return Estimate(self.mean - other.mean, error)


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    """`values` are of the fields that vary between rows."""

    values: dict[str, Any]
    runs: list[Summary]

    @functools.cached_property
    def metrics(self) -> dict[str, Estimate]:
        """Over the finished runs."""
        found: dict[str, list[float]] = {}
        for run in self.runs:
            for name, value in run.results.items():
                found.setdefault(name, []).append(value)
        return {
            name: Estimate(
                statistics.fmean(each),
                statistics.stdev(each) / len(each) ** 0.5 if len(each) > 1 else None,
            )
            for name, each in found.items()
        }

    def count(self, state: str) -> int:
        """How many runs are in that state."""
        return sum(run.state == state for run in self.runs)

    def cost(self, name: str) -> float | None:
        """Of one run: the mean over the finished ones, if there are any."""
        runs = [run for run in self.runs if run.state == "finished"] or self.runs
        known = [run.costs[name] for run in runs if name in run.costs]
        return statistics.mean(known) if known else None


class Comparison:
    """`rows` are best first, and those without the metric last."""

    def __init__(self, runs: list[Summary], ranking: Ranking, baseline: str | None) -> None:
        self.ranking, self.metric = ranking, f"valid.{ranking.name}"
        settings = _settings(runs)
        names = dict.fromkeys(name for each in settings for name in each if name != "train.seed")
        self.fields = [name for name in names if len({each.get(name) for each in settings}) > 1]
        groups: dict[tuple, list[Summary]] = {}
        for run, values in zip(runs, settings, strict=True):
            groups.setdefault(tuple(map(values.get, self.fields)), []).append(run)
        rows = [Row(dict(zip(self.fields, key, strict=True)), each) for key, each in groups.items()]
        self.rows = sorted(rows, key=self._cost)

        metrics = dict.fromkeys(name for row in self.rows for name in row.metrics)
        if valid := [name.split(".", 1)[1] for name in metrics if name.startswith("valid.")]:
            ranking.check_among(valid)
        self.other_metrics = sorted(
            (name for name in metrics if name != self.metric), key=lambda x: x[:6] != "valid."
        )
        self.baseline = (
            self._named(r"base|train\.seed=\d+") if baseline is None else self._chosen(baseline)
        )
        self.baseline = self.baseline if len(rows) > 1 else None

    def difference(self, row: Row) -> Estimate | None:
        """In the metric, from the baseline."""
        if not self.baseline or row is self.baseline:
            return None
        own, theirs = row.metrics.get(self.metric), self.baseline.metrics.get(self.metric)
        return own and theirs and own.minus(theirs)

    def short(self, field: str) -> str:
        """A field's name without its section, unless another that varies ends alike."""
        endings = [name.rpartition(".")[2] for name in self.fields]
        return ending if endings.count(ending := field.rpartition(".")[2]) == 1 else field

    def label(self, values: dict[str, Any]) -> str:
        """`field=value, …`."""
        return ", ".join(f"{self.short(name)}={as_text(x)}" for name, x in values.items())

    def _cost(self, row: Row) -> float:
        found = row.metrics.get(self.metric)
        return self.ranking.cost({self.ranking.name: found.mean}) if found else math.inf  # type: ignore[return-value]

    def _named(self, pattern: str) -> Row | None:
        rows = (row for row in self.rows for run in row.runs if re.fullmatch(pattern, run.name))
        return next(rows, None)

    def _chosen(self, text: str) -> Row:
        for name in (text.rstrip("/"), text.rstrip("/").rpartition("trials/")[2]):
            if row := self._named(re.escape(name)):
                return row
        wanted = [part.partition("=")[::2] for part in text.split(",")]
        rows = [row for row in self.rows if all(_has(row, *each) for each in wanted)]
        if len(rows) != 1:
            raise ConfigError(
                f"--baseline={text} fits {len(rows)} rows: give a run's name, such as "
                f"{self.rows[0].runs[0].name}, or FIELD=VALUE,… of {', '.join(self.fields)}"
            )
        return rows[0]


def _settings(runs: list[Summary]) -> list[dict[str, Any]]:
    """Each run's values, and its `data` if the same settings have met other data."""
    found: dict[tuple, set[str]] = {}
    keys = [tuple(x for name, x in run.values.items() if name[:5] == "data.") for run in runs]
    for key, run in zip(keys, runs, strict=True):
        found.setdefault(key, set()).update([run.data] if run.data else [])
    if all(len(each) < 2 for each in found.values()):
        return [run.values for run in runs]
    return [run.values | {"data": run.data} for run in runs]


def _has(row: Row, field: str, text: str) -> bool:
    def is_written(value: Any) -> bool:
        try:
            return float(text) == value if type(value) in (int, float) else text == as_text(value)
        except ValueError:
            return False

    values = row.runs[0].values | row.values
    return any(is_written(x) for name, x in values.items() if f".{name}".endswith(f".{field}"))
