"""What a report needs to know of each run under a folder."""

import dataclasses
import hashlib
import re
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

from tformer.config.objectives import recorded_objective
from tformer.config.ranking import is_number
from tformer.config.record import Record, deciding, given_values, has_record
from tformer.config.sections import masked_share
from tformer.data.cache import fingerprint
from tformer.errors import RunError, TformerError
from tformer.runs.folder import Metrics, RunFolder
from tformer.runs.resuming import last_stage, state_of
from tformer.runs.stages import code_versions, history
from tformer.runs.storage import Place

_MOST_POINTS = 200


@dataclasses.dataclass(frozen=True)
class Summary:
    """`state` is "finished", "failed", "pruned" or "unfinished"; only the first has `results`.

    Results and curves go by names such as "valid.loss". A curve is [points, (step, value)].
    `data`, `validation`, `tokenizer`, `code` and `losses` are hashes, each empty if it is unknown.
    """

    name: str
    values: dict[str, Any]
    data: str
    state: str
    cause: str
    results: dict[str, float]
    costs: dict[str, float]
    curves: dict[str, np.ndarray]
    step: int | None  # That of the results.
    history: str
    code: str
    losses: str  # Of all that were logged.
    validation: str
    tokenizer: str
    bleu_tokenizer: str


def summarise(root: Place) -> tuple[list[Summary], list[str]]:
    """Each run, and why any others cannot be read."""
    if not root.is_dir():
        raise RunError(f"there is no folder {root}")
    found, unreadable = [], []
    for path in _run_folders(root, set()):
        name = path.relative_to(root).as_posix().removeprefix("trials/")
        try:
            found.append(summary_of(RunFolder(path), root.name if path == root else name))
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
    if has_record(folder):
        yield folder
        return
    for path in sorted(folder.iterdir(), key=str):
        if not path.name.startswith(".") and path.is_dir():
            yield from _run_folders(path, seen)


def summary_of(run: RunFolder, name: str = "") -> Summary:
    """Of one run."""
    record, rows = run.record(), run.metrics()
    values = deciding(given_values(record))
    values["own_code"] = tuple(each for each in record.get("own_code", []) if " " not in each)
    hash(frozenset(values.items()))  # A hand-edited value may be a dict.
    state = state_of(run)
    results, ending = (run.results(), {}) if state == "finished" else ({}, run.stopped())
    known, valid = record.get("fingerprints", {}), results.get("valid", {})
    validated = {name for row in rows if row["split"] == "valid" for name in row}
    curves = ["train.loss", *(f"valid.{name}" for name in validated - {"split", "step"})]
    losses = [(row["split"], row["step"], row.get("loss")) for row in rows]
    tokens = run.tokenizer_file.read_bytes() if run.tokenizer_file.exists() else b""
    return Summary(
        name,
        values,
        fingerprint(known.get("train"), known.get("valid"))[:6] if known else "",
        state,
        ending.get("cause", ""),
        {
            f"{split}.{metric}": value
            for split, metrics in results.items()
            for metric, value in metrics.items()
            if is_number(value) and metric not in ("step", "trained_steps")
        },
        _costs(record.get("costs", {}), [row for row in rows if row["split"] == "train"]),
        {name: curve for name in curves if len(curve := _curve(rows, *name.split(".", 1)))},
        step=valid.get("step"),
        history=history(record),
        code=code_versions(record),
        losses=fingerprint(losses) if losses else "",
        validation=_validation(record, values),
        tokenizer=hashlib.sha256(tokens).hexdigest() if tokens else "",
        bleu_tokenizer="".join(re.findall(r"tok:[^|]*", valid.get("bleu_signature", ""))),
    )


def _validation(record: Record, values: dict[str, Any]) -> str:
    """What a run is validated on. Of a task that has no fingerprints, its code must say that."""
    known, format_1 = record.get("fingerprints", {}), record.get("began_in_format") == 1
    if format_1 and "train" not in known:  # Its task may have got a fingerprint only since.
        return ""
    if "valid" not in known:
        return fingerprint(last_stage(record).get("code", {}).get("definitions", {}).get("task"))
    share = masked_share(values["train.mask_rate"], format_1)
    return fingerprint(known["valid"], share if recorded_objective(values).masks_tokens else None)


def _costs(recorded: dict[str, Any], rows: list[Metrics]) -> dict[str, float]:
    """Time is at the median speed, so that no run counts a compilation that others share."""
    speeds = [row["tokens_per_second"] for row in rows if row.get("tokens_per_second")]
    tokens = rows[-1].get("tokens", 0) if rows else 0
    seconds = tokens / statistics.median_high(speeds) if speeds else 0
    costs = {
        "parameters": recorded.get("parameters"),
        "active_parameters": recorded.get("active_parameters", recorded.get("parameters")),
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
