"""What a report needs to know of each run under a folder, and which runs can be ranked together."""

import dataclasses
import hashlib
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tformer.config.objectives import ObjectiveSpec, recorded_objective
from tformer.config.ranking import Ranking, is_number, with_cross_entropy
from tformer.config.record import Record, deciding, given_values, has_record
from tformer.config.sections import budget_among
from tformer.data.cache import fingerprint
from tformer.errors import RunError, TformerError
from tformer.reports.planned import waiting_trials
from tformer.runs.code import code_digest, recorded_code
from tformer.runs.folder import Metrics, RunFolder, StoragePath
from tformer.runs.resuming import state_of
from tformer.runs.stages import code_versions, history

AXES = ("step", "tokens", "flops", "seconds")  # What a curve may be drawn against.
Log = dict[str, np.ndarray]  # A split's metrics by column, with `step`. NaN where none was logged.
_ACROSS_TOKENIZERS = ("bits_per_byte", "chrf")


@dataclasses.dataclass(frozen=True)
class Summary:
    """What a report needs to know of one run.

    `state` is "finished", "failed", "pruned" or "unfinished"; only the first has `results`. Results
    go by names such as "valid.loss", and `logs` by their split. `data`, `validation`, `tokenizer`,
    `code` and `losses` are fingerprints, each empty if it is unknown.
    """

    name: str
    path: StoragePath
    values: dict[str, Any]
    data: str
    state: str
    cause: str
    results: dict[str, float]
    costs: dict[str, float]
    logs: dict[str, Log]
    step: int | None  # The step at which the results were scored.
    history: str
    code: str
    package: str  # That part of `code` which is tformer's own files.
    has_own_code: bool
    own_loss: str  # A fingerprint of the task, if the validation loss is that task's own.
    commit: str  # The git commits of the user's repository and of tformer, as far as known.
    losses: str  # It covers every loss that the run logged.
    objective: ObjectiveSpec
    validation: str
    tokenizer: str
    bleu_tokenizer: str

    def latest(self, split: str, metric: str) -> float | None:
        """The last logged value of a metric. During training, BLEU and its like are of a sample."""
        log = self.logs.get(split, {})
        column = log.get(metric, log.get(f"sample_{metric}", np.zeros(0)))
        return next((float(x) for x in column[::-1] if not np.isnan(x)), None)

    def along(self, split: str) -> Log:
        """For each row of a split: its step, and the tokens, FLOPs and seconds up to it."""
        steps, train = self.logs[split]["step"], self.logs.get("train", {})
        if not (total := self.costs.get("tokens")) or "tokens" not in train:
            return {"step": steps}
        tokens = np.interp(steps, [0, *train["step"]], [0, *train["tokens"]])
        known = (name for name in AXES[1:] if name in self.costs)
        return {"step": steps} | {name: tokens * (self.costs[name] / total) for name in known}


class Found(NamedTuple):
    """The `runs`, why others are `unreadable`, and how many of a sweep's trials are `waiting`."""

    runs: list[Summary]
    unreadable: list[str]
    waiting: int


def summarise(root: StoragePath) -> Found:
    """Summarises every run in or under a folder."""
    if not root.is_dir():
        raise RunError(f"there is no folder {root}")
    runs, unreadable, waiting = [], [], 0
    for path, is_run in _folders(root, set()):
        name = path.relative_to(root).as_posix().removeprefix("trials/")
        try:
            if is_run:
                runs.append(summary_of(RunFolder(path), root.name if path == root else name))
            else:
                waiting += waiting_trials(path)
        except (TformerError, OSError) as error:
            unreadable.append(str(error))
        except (TypeError, AttributeError, ValueError, KeyError) as error:
            unreadable.append(f"{path} is damaged: {error}")
    if not runs:
        raise RunError(unreadable[0] if unreadable else f"there is no run in or under {root}")
    if any(run.own_loss for run in runs):
        runs = [*map(_with_cross_entropy, runs)]
    return Found(runs, unreadable, waiting)


def _with_cross_entropy(run: Summary) -> Summary:
    """The run with the metric by which it compares with one that has a loss of its own."""
    results = with_cross_entropy(with_cross_entropy(run.results, "valid."), "test.")
    logs = {x: with_cross_entropy(log) if x == "valid" else log for x, log in run.logs.items()}
    return dataclasses.replace(run, results=results, logs=logs)


def _folders(folder: StoragePath, seen: set) -> Iterator[tuple[StoragePath, bool]]:
    """Yields each folder down to the runs, with whether it is a run, even one without its config.

    A folder that links lead to is visited once.
    """
    if (real := folder.resolve()) in seen:
        return
    seen.add(real)
    paths = {path.name: path for path in sorted(folder.iterdir(), key=str)}
    has_log = "metrics.jsonl" in paths and bool(paths.keys() & {"config.json", "results.json"})
    is_blank = "config.json" in paths and not paths["config.json"].read_bytes().strip(b"\0 \n")
    yield folder, (is_run := has_log or is_blank or has_record(folder))
    for path in () if is_run else paths.values():
        if not path.name.startswith(".") and path.is_dir():
            yield from _folders(path, seen)


def summary_of(run: RunFolder, name: str = "") -> Summary:
    """Reads one run's folder into its summary."""
    record, rows = run.record(), run.metrics()
    values = deciding(given_values(record))
    if budget_among(values):
        values["train.steps"] = None  # They only follow from the budget.
    values["own_code"] = tuple(each for each in record.get("own_code", []) if " " not in each)
    hash(frozenset(values.items()))  # A hand-edited value may be a dict.
    state = state_of(run)
    results, ending = (run.results(), {}) if state == "finished" else ({}, run.stopped())
    known, valid = record.get("fingerprints", {}), results.get("valid", {})
    losses = [(row["split"], row["step"], row.get("loss")) for row in rows]
    has_own_loss = any(row["split"] == "valid" and "cross_entropy" in row for row in rows)
    tokens = run.tokenizer_file.read_bytes() if run.tokenizer_file.exists() else b""
    return Summary(
        name,
        run.path,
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
        {x: log for x in ("train", "valid") if (log := _log([r for r in rows if r["split"] == x]))},
        step=valid.get("step"),
        history=history(record),
        code=code_versions(record),
        package=recorded_code(record).get("package", ""),
        has_own_code=bool(record.get("own_code")),
        own_loss=_loss_digest(record, values) if has_own_loss else "",
        commit=_commit(record),
        losses=fingerprint(losses) if losses else "",
        objective=recorded_objective(values),
        validation=_validation(record, values),
        tokenizer=hashlib.sha256(tokens).hexdigest() if tokens else "",
        bleu_tokenizer="".join(re.findall(r"tok:[^|]*", valid.get("bleu_signature", ""))),
    )


def _validation(record: Record, values: dict[str, Any]) -> str:
    """A fingerprint of what a run is validated on: its data, or else the code of its own task."""
    known = record.get("fingerprints", {})
    if "valid" not in known:
        return _task_digest(record)
    share = values["train.valid_mask_rate"]
    return fingerprint(known["valid"], share if recorded_objective(values).masks_tokens else None)


def _task_digest(record: Record) -> str:
    code = recorded_code(record)
    keys = code.keys() & {"definitions", "excerpts"}
    return code_digest({key: {"task": code[key].get("task", [])} for key in keys})


def _loss_digest(record: Record, values: dict[str, Any]) -> str:
    """A fingerprint of a task's code, and of each option that may change what its loss measures.

    One that only layers name does not, unless they add to the loss or hand it values.
    """
    parts = recorded_code(record).get("definitions", {})
    task, layers = (
        {
            *re.findall(
                r"\w+", " ".join(x for part in parts if part.startswith(kind) for x in parts[part])
            )
        }
        for kind in ("task", "layer")
    )
    reaches_loss = "return_shared" in task or "add_loss" in layers
    of_layers = set() if reaches_loss else {f"options.{name}" for name in layers - task}
    options = {x: y for x, y in values.items() if x.startswith("options.") and x not in of_layers}
    return fingerprint(_task_digest(record), sorted(options.items()))


def _costs(recorded: dict[str, Any], rows: list[Metrics]) -> dict[str, float]:
    """A run's parameters, tokens, FLOPs and seconds.

    The seconds are at the median speed, so that no run counts a compilation that others share.
    """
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


def _commit(record: Record) -> str:
    own = (record.get("stages", [{}])[-1].get("repository") or {}).get("commit")
    return "+".join(dict.fromkeys(x[:7] for x in (own, record.get("git_commit")) if x))


def _log(rows: list[Metrics]) -> Log:
    names = dict.fromkeys(name for row in rows for name in row if name != "split")
    return {name: np.array([row.get(name) for row in rows], float) for name in names}


def fair_ranking(ranking: Ranking, runs: Sequence[Summary]) -> Ranking:
    """The ranking that was asked for, or one that compares across tokenizers if it must.

    If the metric is per token and runs on the same text have different tokenizers, bits per byte or
    chrF takes its place, provided that every finished run has it.
    """
    tokenizers: dict[str, set[str]] = {}
    for run in runs:
        if run.tokenizer and _is_per_token(ranking, run):
            tokenizers.setdefault(run.validation, set()).add(run.tokenizer)
    is_of_own_loss = ranking.name == "loss" and any(run.own_loss for run in runs)
    if any(len(each) > 1 for each in tokenizers.values()) and not is_of_own_loss:
        for name in _ACROSS_TOKENIZERS:
            if all(f"valid.{name}" in run.results for run in runs if run.results):
                return Ranking(name)
    return ranking


def comparability_key(ranking: Ranking, run: Summary) -> tuple[str, ...]:
    """What finished runs must share to compare: the validation text, its tokens, and the loss."""
    tokenizer = run.tokenizer if _is_per_token(ranking, run) else ""
    measures = {"bleu": run.bleu_tokenizer, "loss": run.own_loss}
    return run.validation, tokenizer, measures.get(ranking.name.rpartition("/")[2], "")


def _is_per_token(ranking: Ranking, run: Summary) -> bool:
    """Whether the metric depends on the tokenizer, as loss and masked-token accuracy do."""
    if run.objective.labelled:  # A classifier's metrics are per text.
        return False
    is_of_masks = run.objective.masks_tokens and "accuracy" in ranking.name
    return ranking.name in ("loss", "cross_entropy", "perplexity") or is_of_masks
