"""What a report needs to know of each run under a folder."""

import dataclasses
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

from tformer.config.record import deciding, given_values
from tformer.data.cache import fingerprint
from tformer.errors import RunError, TformerError
from tformer.runs.folder import Metrics, RunFolder
from tformer.runs.storage import Place
from tformer.sweeps.ranking import is_number

_MOST_POINTS = 200


@dataclasses.dataclass(frozen=True)
class Summary:
    """`state` is "finished", "failed", "pruned" or "unfinished"; only the first has `results`.

    Results and curves go by names such as "valid.loss". A curve is [points, (step, value)].
    """

    name: str
    values: dict[str, Any]
    data: str
    state: str
    cause: str
    results: dict[str, float]
    costs: dict[str, float]
    curves: dict[str, np.ndarray]


def summarise(root: Place, curves: list[str]) -> tuple[list[Summary], list[str]]:
    """Each run with those curves, and why any others cannot be read."""
    if not root.is_dir():
        raise RunError(f"there is no folder {root}")
    found, unreadable = [], []
    for path in _run_folders(root, set()):
        name = path.relative_to(root).as_posix().removeprefix("trials/")
        try:
            found.append(_summary(root.name if path == root else name, RunFolder(path), curves))
        except (TformerError, OSError) as error:
            unreadable.append(str(error))
        except (TypeError, AttributeError, ValueError) as error:
            unreadable.append(f"{path} is damaged: {error}")
    if not found:
        raise RunError(unreadable[0] if unreadable else f"there is no run in or under {root}")
    return found, unreadable


def _run_folders(folder: Place, seen: set) -> Iterator[Place]:
    """Links are followed, to each folder once."""
    if (real := folder.resolve()) in seen:
        return
    seen.add(real)
    if (config := folder / "config.json").exists() and b'"format_version"' in config.read_bytes():
        yield folder
        return
    for path in sorted(folder.iterdir(), key=str):
        if not path.name.startswith(".") and path.is_dir():
            yield from _run_folders(path, seen)


def _summary(name: str, run: RunFolder, curves: list[str]) -> Summary:
    record, rows, results = run.record(), run.metrics(), run.results()
    values = deciding(given_values(record))
    values["own_code"] = tuple(each for each in record.get("own_code", []) if " " not in each)
    hash(frozenset(values.items()))  # A hand-edited value may be a dict.
    steps, ending = values["train.steps"], {"state": "finished"}
    if not results or results["valid"].get("trained_steps", steps) != steps:
        results, ending = {}, run.stopped() or {"state": "unfinished"}
    known = record.get("fingerprints", {})
    return Summary(
        name,
        values,
        fingerprint(known.get("train"), known.get("valid"))[:6] if known else "",
        ending["state"],
        ending.get("cause", ""),
        {
            f"{split}.{metric}": value
            for split, metrics in results.items()
            for metric, value in metrics.items()
            if is_number(value) and metric not in ("step", "trained_steps")
        },
        _costs(record.get("costs", {}), [row for row in rows if row["split"] == "train"]),
        {name: curve for name in curves if len(curve := _curve(rows, *name.split(".", 1)))},
    )


def _costs(recorded: dict[str, Any], rows: list[Metrics]) -> dict[str, float]:
    """Time is at the median speed, so that no run counts a compilation that others share."""
    speeds = [row["tokens_per_second"] for row in rows if row.get("tokens_per_second")]
    tokens = rows[-1].get("tokens", 0) if rows else 0
    seconds = tokens / statistics.median_high(speeds) if speeds else 0
    costs = {
        "parameters": recorded.get("parameters"),
        "tokens": tokens,
        "flops": tokens * (recorded.get("flops_per_token") or 0),
        "seconds": seconds,
    }
    return {name: value for name, value in costs.items() if value}


def _curve(rows: list[Metrics], split: str, metric: str) -> np.ndarray:
    """A long one is the means of neighbouring points."""
    points = np.array(
        [(row["step"], row[metric]) for row in rows if row["split"] == split and metric in row],
        float,
    )
    if len(points) <= _MOST_POINTS:
        return points
    starts = np.linspace(0, len(points), _MOST_POINTS + 1).astype(int)
    return np.add.reduceat(points, starts[:-1]) / np.diff(starts)[:, None]
