"""The files of a run folder, on a disk or in object storage, but not its checkpoints.

It needs no JAX.
"""

import contextlib
import itertools
import json
import logging
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from etils import epath
from etils.epath import backend

from tformer.config.ranking import Ranking
from tformer.config.record import Record, has_record, read_record
from tformer.data.locks import locked
from tformer.data.tokenizer import SIDE_FILES, Tokenizer
from tformer.data.writing import write_atomically, writing
from tformer.errors import ConfigError, RunError

Metrics = dict[str, Any]

_COMMITTED = "commit_success.txt"
_log = logging.getLogger(__name__)
StoragePath: TypeAlias = Path | epath.Path  # A path on a disk, or in object storage.


class RunFolder:
    """The paths of a run's files, and their readers and writers. Making one writes nothing."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = storage_path(path)
        self.config_file = self.path / "config.json"
        self.tokenizer_file = self.path / "tokenizer.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.results_file = self.path / "results.json"
        self.stopped_file = self.path / "stopped.json"
        self.scored_folder = self.path / "scored"
        self.log_file = self.path / "log.txt"
        self._staging: Path | None = None
        self._is_locked = False

    def record(self) -> Record:
        """The contents of `config.json`."""
        if not self.config_file.exists():
            raise RunError(f"{self.path} is not a run folder: it has no config.json")
        return read_record(self.config_file)

    def own_files(self) -> list[StoragePath]:
        """The paths of tformer's own files in a local run folder, and none that the user added."""
        if not isinstance(self.path, Path):
            return []
        files = (
            self.config_file,
            self.tokenizer_file,
            self.log_file,
            *(self.path / name for name in SIDE_FILES),
        )
        code = [*self.path.glob("code*/**/*.py"), *self.path.glob("checkpoints/**/*")]
        return [
            *files,
            self.metrics_file,
            self.results_file,
            self.stopped_file,
            *code,
            *self.scored_folder.glob("*.*.txt"),
        ]

    def code_files(self, folder: str) -> list[StoragePath]:
        """The copies of the user's Python files in one of `code/`, `code_2/` and so on."""
        root = self.path / Path(folder).name
        return [path for depth in range(8) for path in root.glob("*/" * depth + "*.py")]

    def has_begun(self) -> bool:
        """Whether the run has a checkpoint, results or metrics to lose.

        A launch that failed before any of those may be corrected in the same folder.
        """
        saved = (self.path / "checkpoints").exists() or self.results_file.exists()
        return saved or bool(self.metrics())

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder and keeps other launches out. The lock dies with its process."""
        if self._is_locked or not isinstance(self.path, Path):  # Object storage has no lock.
            yield
            return
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        refusal = f"another launch is using {self.path}: stop it, or choose another --workdir"
        with locked(self.path / ".lock", refusal):
            try:
                self._is_locked = True
                yield
            finally:
                self._is_locked = False

    def aside(self) -> "RunFolder":
        """Where `move_aside` would put this folder: the first free one of NAME_old_1, _old_2, …"""
        names = (f"{self.path}_old_{number}" for number in itertools.count(1))
        return next(each for each in map(RunFolder, names) if not each.path.exists())

    def move_aside(self) -> None:
        """Renames the folder of a run or a sweep, so that another can start in its place.

        It refuses while a launch uses the folder, and leaves one that holds neither as it is.
        """
        trials = [RunFolder(path.parent) for path in self.path.glob("trials/*/config.json")]
        if not (trials or has_record(self.path)):
            return
        if not isinstance(self.path, Path):
            raise RunError("object storage cannot move a folder aside: choose another --workdir")
        if Path.cwd().is_relative_to(self.path):
            raise RunError(f"--restart would move the current folder: leave {self.path} first")
        for run in trials or [self]:
            with run.locked():
                pass
        with writing(self.path):
            aside = self.path.rename(self.aside().path)
        _log.info("What was in %s is now in %s", self.path, aside)

    def write_record(self, record: Record) -> None:
        """Writes `config.json`."""
        _write_json(self.config_file, record)

    def write_tokenizer(self, tokenizer: Tokenizer | None) -> None:
        """Writes `tokenizer.json`, if the task has one."""
        files = tokenizer.files() if tokenizer else {}
        for name in (*SIDE_FILES, self.tokenizer_file.name):
            if name in files:
                write_whole(self.path / name, files[name])
            else:  # It may be left by a launch that never began.
                (self.path / name).unlink(missing_ok=True)

    def metrics(self) -> list[Metrics]:
        """The rows of `metrics.jsonl`, without a last one that a kill left unfinished."""
        lines = self.metrics_file.read_bytes().split(b"\n") if self.metrics_file.exists() else []
        return [
            _parse(line, self.metrics_file, "split", "step") for line in lines[:-1] if line.strip()
        ]

    def append_metrics(self, row: Metrics) -> None:
        """Adds a row to `metrics.jsonl`. It is in the file when this returns."""
        with writing(self.metrics_file), self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def rewind_metrics(self, step: int) -> None:
        """Drops the rows after `step`, which a resumed run will write again."""
        rows = [row for row in self.metrics() if row["step"] <= step]
        write_whole(self.metrics_file, "".join(json.dumps(row) + "\n" for row in rows))

    @contextlib.contextmanager
    def writing_logs(self, step: int) -> Iterator[Path]:
        """Drops the metrics after `step`, and yields the local folder to write logs in.

        Object storage cannot append, so its logs grow in a temporary folder until `upload_logs`.
        """
        self.rewind_metrics(step)
        if isinstance(self.path, Path):
            yield self.path
            return
        with tempfile.TemporaryDirectory() as folder:
            stored, self._staging = self.metrics_file, Path(folder)
            self.metrics_file = self._staging / stored.name
            self.metrics_file.write_bytes(stored.read_bytes())
            try:
                yield self._staging
                self.upload_logs()
            finally:
                self.metrics_file, self._staging = stored, None

    def upload_logs(self) -> None:
        """Rewrites the logs in object storage. On a disk they are in place already."""
        if self._staging:
            for file in filter(Path.is_file, self._staging.rglob("*")):
                stored = self.path / file.relative_to(self._staging).as_posix()
                with writing(stored):
                    stored.write_bytes(file.read_bytes())

    def was_validated(self) -> bool:
        """Whether any step has been validated."""
        return any(row["split"] == "valid" for row in self.metrics())

    def best_step(self, among: Sequence[int], select: str | None = None) -> int | None:
        """The best of these steps by `select`, by default the run's `train.select`.

        A tie goes to the lowest loss. None if no validation of those steps has the metric.
        """
        if select is None and self.config_file.exists():
            select = self.record()["train"].get("select")
        if select == "last":
            return among[-1]
        ranking = Ranking(select or "loss")
        rows = (row for row in self.metrics() if row["split"] == "valid" and row["step"] in among)
        ranked = [(ranking.cost(x), x["loss"], x["step"]) for x in rows if ranking.name in x]
        return min(ranked)[-1] if ranked else None

    def results(self) -> dict[str, Metrics]:
        """The contents of `results.json`; nothing before a run has finished."""
        file = self.results_file
        return _parse(file.read_bytes(), file, "valid") if file.exists() else {}

    def scored_step(self) -> int | None:
        """The step whose weights `results.json` describes, unless they have been moved away."""
        step = self.results().get("valid", {}).get("step")
        return step if step in saved_steps(self) else None

    def write_results(self, results: dict[str, Metrics]) -> None:
        """Writes `results.json`, and before it each list of texts as the lines of a file.

        Those quote the data, so on a disk only their owner can read them.
        """
        texts = {
            _as_file_name(f"{split}.{name}.txt"): lines
            for split, metrics in results.items()
            for name, lines in metrics.items()
            if isinstance(lines, list)
        }
        for split in {"valid", "test", *results}:
            for stale in list(self.scored_folder.glob(f"{_as_file_name(split)}.*.txt")):
                stale.unlink()
        for name, lines in texts.items():
            if isinstance(self.scored_folder, Path):  # Object storage has no folders.
                with writing(self.scored_folder):
                    self.scored_folder.mkdir(0o700, exist_ok=True)
            write_whole(
                self.scored_folder / name, "".join(f"{' '.join(x.splitlines())}\n" for x in lines)
            )
        _write_json(self.results_file, {split: without_texts(x) for split, x in results.items()})

    def is_scored(self, steps: int, splits: tuple[str, ...] = ("valid",)) -> bool:
        """Whether `results.json` has these splits, scored after training for that many steps."""
        results = self.results()
        return all(x in results and results[x].get("trained_steps", steps) == steps for x in splits)

    def stopped(self) -> dict[str, str]:
        """The `state`, "failed" or "pruned", and the `cause`, if the last launch ended that way."""
        file = self.stopped_file
        return _parse(file.read_bytes(), file, "state", "cause") if file.exists() else {}

    def write_stopped(self, state: str, cause: str) -> None:
        """Writes `stopped.json`, which stays until the run is launched again."""
        _write_json(self.stopped_file, {"state": state, "cause": cause})


def _as_file_name(text: str) -> str:
    return re.sub(r"[^\w.-]", ".", text)


def without_texts(metrics: Metrics) -> Metrics:
    """Final metrics without the lists of texts that were scored."""
    return {name: value for name, value in metrics.items() if not isinstance(value, list)}


def saved_steps(run: RunFolder) -> list[int]:
    """The steps that have a complete checkpoint, in rising order.

    Orbax marks one as complete by its folder's name on a disk, and by a file in object storage.
    """
    folder = run.path / "checkpoints"
    paths = [path for path in folder.iterdir() if path.name.isdecimal()] if folder.exists() else []
    whole = (each for each in paths if isinstance(each, Path) or (each / _COMMITTED).exists())
    return sorted(int(path.name) for path in whole)


def _parse(text: bytes, path: StoragePath, *keys: str) -> dict[str, Any]:
    """The JSON object in `text`, which was read from `path` and must have these keys."""
    try:
        value = json.loads(text)
    except ValueError as error:
        raise RunError(f"{path} is damaged: {error}") from None
    if not isinstance(value, dict) or not value.keys() >= set(keys):
        raise RunError(f"{path} is damaged: an object with {' and '.join(keys)} is missing")
    return value


def _write_json(path: StoragePath, value: Any) -> None:
    write_whole(path, json.dumps(value, indent=2) + "\n")


def storage_path(name: str | os.PathLike) -> StoragePath:
    """The absolute local path, or the gs:// address, that `name` means."""
    scheme, is_url, rest = (text := os.fspath(name)).partition("://")
    if is_url and (scheme != "gs" or not rest.strip("/")):
        raise ConfigError(f"a run folder is a local path or gs://BUCKET/PATH, not {text}")
    if not is_url:
        return Path(text).expanduser().resolve()
    # fsspec keeps each listing for good, and so would miss what other processes have written since.
    backend.fsspec_backend.fs(text).invalidate_cache()
    return epath.Path(text)


def write_whole(path: StoragePath, text: str) -> None:
    """Writes a file atomically: a reader sees the old contents or the new.

    In object storage, every write is atomic already.
    """
    if not isinstance(path, Path):
        with writing(path):
            path.write_bytes(text.encode())
        return
    with write_atomically(path) as file:
        file.write(text)
