"""Runs that differ only in their seed, as ranked rows with means and standard errors."""

import bisect
import dataclasses
import functools
import math
import re
import statistics
from typing import Any, NamedTuple

from tformer.config.fields import as_text
from tformer.config.model import SLOTS
from tformer.config.ranking import Ranking
from tformer.errors import ConfigError
from tformer.sweeps.comparable import fair_ranking, footing
from tformer.sweeps.summaries import Summary

COSTS = ("parameters", "active_parameters", "tokens", "flops", "seconds")
GROUP = "group"  # The column that tells apart rows which cannot be ranked together.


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

    @property
    def group(self) -> float:
        """Rows rank only among those of their group. One that has no results may have none."""
        return self.values.get(GROUP, 1) or math.inf

    @property
    def steps(self) -> list[int]:
        """Those at which its finished runs were scored."""
        return [run.step for run in self.runs if run.step]

    def count(self, state: str) -> int:
        """How many runs are in that state."""
        return sum(run.state == state for run in self.runs)

    def cost(self, name: str) -> float | None:
        """Of one run: the mean over the finished ones, if there are any."""
        runs = [run for run in self.runs if run.state == "finished"] or self.runs
        known = [run.costs[name] for run in runs if name in run.costs]
        return statistics.mean(known) if known else None


class Comparison:
    """`rows` are best first within each group, and those without the metric last."""

    def __init__(self, runs: list[Summary], ranking: Ranking, baseline: str | None) -> None:
        self.asked, self.ranking = ranking, (ranking := fair_ranking(ranking, runs))
        self.metric, settings = f"valid.{ranking.name}", _settings(runs, ranking)
        names = dict.fromkeys(name for each in settings for name in each if name != "train.seed")
        self.fields = [name for name in names if len({each.get(name) for each in settings}) > 1]
        groups: dict[tuple, list[Summary]] = {}
        for run, values in zip(runs, settings, strict=True):
            groups.setdefault(tuple(map(values.get, self.fields)), []).append(run)
        rows = [Row(dict(zip(self.fields, key, strict=True)), each) for key, each in groups.items()]
        self.rows = sorted(rows, key=lambda row: (row.group, self._cost(row)))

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

    def rank(self, row: Row) -> int | None:
        """From 1, within its group. Rows that tie share one."""
        if self.metric not in row.metrics:
            return None
        first = bisect.bisect_left(self.rows, row.group, key=lambda each: each.group)
        place = row.group, self._cost(row)
        return (
            1 + bisect.bisect_left(self.rows, place, key=lambda x: (x.group, self._cost(x))) - first
        )

    def idle_fields(self) -> list[tuple[str, ...]]:
        """The fields in which runs differ that logged the very same losses and results."""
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

    def difference(self, row: Row) -> Estimate | None:
        """In the metric, from the baseline."""
        if not self.baseline or row is self.baseline or row.group != self.baseline.group:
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


def _settings(runs: list[Summary], ranking: Ranking) -> list[dict[str, Any]]:
    """Each run's values, and what else sets it apart from runs that have the same."""
    footings = [footing(ranking, run) if run.results else None for run in runs]
    numbers = {each: n for n, each in enumerate(dict.fromkeys(filter(None, footings)), 1)}
    others: dict[str, list[Any]] = {
        "train.select": [
            run.values["train.select"] or ("min:loss" if run.results else None) for run in runs
        ],
        "stages": [run.history for run in runs],
    }
    if len(numbers) > 1:
        others[GROUP] = [each and numbers[each] for each in footings]
    # Other data or code needs a column of its own only if no field gives it away.
    if _vary_within(runs, ("data.", "options."), [run.data for run in runs]):
        others["data"] = [run.data or None for run in runs]
    if _vary_within(
        runs, ("own_code", *(f"model.{slot}" for slot in SLOTS)), [run.code for run in runs]
    ):
        others["code"] = [run.code or None for run in runs]

    # What is not known of a run that has not finished is taken from another seed of its config.
    configs = [
        frozenset((run.values | {"train.seed": 0, "train.select": ""}).items()) for run in runs
    ]
    settings = [dict(run.values) for run in runs]
    for name, column in others.items():
        known = {config: x for config, x in zip(configs, column, strict=True) if x is not None}
        usual = next(iter(known.values()), None) if name == "train.select" else None
        for values, config, x in zip(settings, configs, column, strict=True):
            values[name] = known.get(config, usual) if x is None else x
    return settings


def _vary_within(runs: list[Summary], fields: tuple[str, ...], hashes: list[str]) -> bool:
    """Whether any runs that agree in the fields which start so have different hashes."""
    found: dict[tuple, set[str]] = {}
    for run, each in zip(runs, hashes, strict=True):
        key = tuple(value for name, value in run.values.items() if name.startswith(fields))
        found.setdefault(key, set()).update([each] if each else [])
    return any(len(each) > 1 for each in found.values())


def _has(row: Row, field: str, text: str) -> bool:
    def is_written(value: Any) -> bool:
        try:
            return float(text) == value if type(value) in (int, float) else text == as_text(value)
        except ValueError:
            return False

    values = row.runs[0].values | row.values
    return any(is_written(x) for name, x in values.items() if f".{name}".endswith(f".{field}"))
