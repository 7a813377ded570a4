"""Search spaces: grid, random and adaptive. Their axes map a field's name to its values."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from random import Random
from typing import Any

from tformer.errors import ConfigError

Overrides = dict[str, Any]

MOST_TRIALS = 100_000
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, for a random or an adaptive search.

    They are whole numbers if both ends are. With `log`, each order of magnitude is drawn as often.
    """

    low: float
    high: float
    log: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        numbers = all(type(end) in (int, float) for end in (self.low, self.high))
        if not (numbers and (0 if self.log else -math.inf) < self.low < self.high < math.inf):
            raise ConfigError(
                "a range goes from a number up to a larger one, both above 0 if it is logarithmic, "
                f"and not from {self.low!r} to {self.high!r}"
            )

    @property
    def is_whole(self) -> bool:
        """Whether it holds whole numbers only."""
        return isinstance(self.low, int) and isinstance(self.high, int)

    def rounded(self, value: float, digits: int = 3) -> float:
        """Rounds a value to so many digits of itself and of the range, for a short trial name."""
        scale = min(abs(value) or math.inf, self.high - self.low)
        decimals = digits - 1 - math.floor(math.log10(scale))
        near = round(value) if self.is_whole else round(value, decimals)
        return min(max(near, self.low), self.high)


Axes = Mapping[str, Range | Iterable[Any]]


@dataclasses.dataclass(frozen=True)
class Adaptive:
    """An adaptive search, as `adaptive_sweep` returns it: its space, number of trials and seed."""

    axes: dict[str, Range | Sequence[Any]]
    count: int
    seed: int


def grid_sweep(axes: Mapping[str, Iterable[Any]]) -> list[Overrides]:
    """A grid search: a dict of overrides for every combination. The last axis changes fastest.

    >>> tformer.grid_sweep({"train.seed": [0, 1]})
    [{'train.seed': 0}, {'train.seed': 1}]
    """
    lists = {}
    for name, values in _checked(axes).items():
        if isinstance(values, Range):
            raise ConfigError(f"a grid needs a list for {name}: a range takes a random search")
        lists[name] = values
    check_count(math.prod(map(len, lists.values())))
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


def random_sweep(axes: Axes, count: int, *, seed: int = 0) -> list[Overrides]:
    """A random search: `count` different dicts of overrides, drawn from lists and `Range`s.

    A higher count starts with the same draws. A space with fewer points than that gives each of
    them, and says so.

    >>> rates = {"optimizer.learning_rate": tformer.Range(1e-4, 1e-2, log=True)}
    >>> len(tformer.random_sweep(rates, 5))
    5
    """
    checked, found = _checked(axes), dict[str, Overrides]()
    size = math.prod(map(_size, checked.values()))
    if size < check_count(count):
        _log.warning(
            "%s can be set in only %d ways, so the sweep has that many trials, and not %d",
            *(" and ".join(checked), size, count),
        )
    # A draw that rounds to an earlier one keeps more digits, so that dense parts stay as likely.
    precisions = (3, 4, 5, 6, 9, 12) if size == math.inf else (3,)
    for index in itertools.count():
        for digits in precisions:
            draw = {
                name: _draw(values, Random(f"{seed} {index} {name}"), digits)
                for name, values in checked.items()
            }
            if found.setdefault(repr(draw), draw) is draw:
                break
        if len(found) == min(count, size):
            break
    return list(found.values())


def adaptive_sweep(axes: Axes, count: int, *, seed: int = 0) -> Adaptive:
    """An adaptive search: `count` trials that Optuna chooses from the results so far.

    It stops a trial that falls behind. Pass the result to `sweep`, or list it in `sweeps`.

    >>> rates = {"optimizer.learning_rate": tformer.Range(1e-4, 1e-2, log=True)}
    >>> search = tformer.adaptive_sweep(rates, 20)
    """
    return Adaptive(_checked(axes), check_count(count), seed)


def checked_sweep(sweep: Any) -> list[Overrides] | Adaptive:
    """Checks a sweep. Returns an adaptive search as it is, and any other as a list of dicts."""
    if isinstance(sweep, Adaptive):
        return sweep
    listed = list(
        itertools.islice(sweep if isinstance(sweep, Iterable) else [sweep], MOST_TRIALS + 1)
    )
    if not all(isinstance(each, Mapping) for each in listed):
        raise ConfigError("a sweep is a list of dicts of overrides, such as `grid_sweep` returns")
    check_count(len(listed))
    return [dict(each) for each in listed]


def check_count(count: int) -> int:
    """Refuses a sweep that is empty, or too large to be meant."""
    if not isinstance(count, int) or not 0 < count <= MOST_TRIALS:
        raise ConfigError(f"a sweep has from 1 to {MOST_TRIALS:,} trials, not {count!r}")
    return count


def _checked(axes: Axes) -> dict[str, Range | Sequence[Any]]:
    if not isinstance(axes, Mapping) or not axes:
        raise ConfigError("a sweep's axes are a dict, as in {'train.seed': [0, 1]}")
    checked: dict[str, Range | Sequence[Any]] = {}
    for name, values in axes.items():
        listed = isinstance(values, Iterable) and not isinstance(values, str | set | Mapping)
        checked[name] = list(itertools.islice(values, MOST_TRIALS + 1)) if listed else values  # type: ignore[arg-type, assignment]
        if not (listed and checked[name] or isinstance(values, Range)):
            raise ConfigError(f"{name} needs a list of values to try, not {values!r}")
    return checked


def _size(values: Range | Sequence[Any]) -> float:
    if not isinstance(values, Range):
        return len(set(map(repr, values)))
    return values.high - values.low + 1 if values.is_whole else math.inf


def _draw(values: Range | Sequence[Any], source: Random, digits: int) -> Any:
    if not isinstance(values, Range):
        return source.choice(values)
    low, high = values.low - values.is_whole / 2, values.high + values.is_whole / 2
    if values.log:
        return values.rounded(math.exp(source.uniform(math.log(low), math.log(high))), digits)
    return values.rounded(source.uniform(low, high), digits)
