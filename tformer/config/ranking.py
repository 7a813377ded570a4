"""The validation metric by which runs and their steps are compared, and which way is better."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tformer.errors import ConfigError

_BETTER = {
    "min": "loss|cross_entropy|perplexity|bits|error",
    "max": "bleu|chrf|accuracy|match|macro_f1",
}


class Ranking:
    """A validation metric, and whether lower or higher is better.

    It is parsed from `NAME`, or from `min:NAME` or `max:NAME` if the name does not say which.
    """

    def __init__(self, text: str, flag: str = "metric") -> None:
        way, name = re.fullmatch(r"(?:(min|max):)?(?:valid[./])?(.*)", text, re.S).groups()  # type: ignore[union-attr]
        if re.match(r"(test|train)[./]", name):
            raise ConfigError(f"runs rank by a validation metric, never by {name}")
        ways = [way] if way else [key for key, words in _BETTER.items() if re.search(words, name)]
        if len(ways) != 1 or not name:
            raise ConfigError(
                f"{name!r} is none of loss, bleu, chrf, exact_match, perplexity, bits_per_byte and "
                f"accuracy. For your own, say which is better: --{flag}=min:{name} or max:{name}"
            )
        self.name, self.is_lower_better = name, ways == ["min"]

    def __str__(self) -> str:
        return f"{'min' if self.is_lower_better else 'max'}:{self.name}"

    def cost(self, metrics: Mapping[str, Any], *, or_sampled: bool = False) -> float | None:
        """The metric's value, signed so that lower is better. None if it is missing or not finite.

        `or_sampled` falls back on `sample_NAME`, because during training translation is scored on a
        sample of lines.
        """
        metrics = with_cross_entropy(metrics)
        value: Any = metrics.get(
            self.name, metrics.get(f"sample_{self.name}") if or_sampled else None
        )
        return (value if self.is_lower_better else -value) if is_number(value) else None

    def check_among(self, names: Iterable[str]) -> None:
        """Refuses a metric that finished runs do not have."""
        if self.name not in (names := list(names)):
            raise ConfigError(
                f"there is no validation metric {self.name!r}: --metric takes {', '.join(names)}"
            )


def ranking_for(metric: str | None, selections: Iterable[str]) -> Ranking:
    """The ranking by `metric`, or else by the `train.select` that all runs share, or by loss."""
    shared = set(selections)
    return Ranking(
        metric or (shared.pop() if len(shared) == 1 and "last" not in shared else "") or "loss"
    )


def with_cross_entropy(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The metrics with a `cross_entropy`, which is their `loss` unless a task has its own loss."""
    loss = (
        {f"{prefix}cross_entropy": metrics[f"{prefix}loss"]} if f"{prefix}loss" in metrics else {}
    )
    return {**metrics, **loss, **metrics}


def is_number(value: Any) -> bool:
    """Whether the value is a finite int or float."""
    return type(value) in (int, float) and math.isfinite(value)
