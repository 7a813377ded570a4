"""The files of a run folder, other than its checkpoints."""

import contextlib
import functools
import importlib.metadata
import json
import os
import platform
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from tformer import __version__
from tformer.config.experiment import Experiment, flatten
from tformer.config.record import read_record, record_values, to_record
from tformer.data.tokenizer import ROLES_FILE, Tokenizer
from tformer.errors import RunError
from tformer.runs.storage import Place, place_of, write_whole

Metrics = dict[str, Any]

# A resumed run may change these. Data is compared by its fingerprints, so it may move.
_FREE_ON_RESUME = (
    *("data.dir", "data.train", "data.valid", "data.test", "data.checksums", "decode."),
    *("data.bleu_tokenizer", "mesh.", "train.remat", "train.profile_after"),
    *("train.steps", "train.micro_batches", "train.precision", "train.implementation"),
    *("train.log_", "train.eval_", "train.checkpoint_", "train.keep_", "model.vocab_size"),
)
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers", "sacrebleu")


class BusyError(RunError):
    """Another launch holds the folder's lock."""


class RunFolder:
    """Making one touches nothing on the disk."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = place_of(path)
        self.config_file = self.path / "config.json"
        self.tokenizer_file = self.path / "tokenizer.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.results_file = self.path / "results.json"
        self.stopped_file = self.path / "stopped.json"
        self._staging: Path | None = None
        self._is_locked = False

    def record(self) -> dict[str, Any]:
        """The contents of `config.json`."""
        if not self.config_file.exists():
            raise RunError(f"{self.path} is not a run folder: it has no config.json")
        return read_record(self.config_file)

    def has_begun(self) -> bool:
        """Whether there is anything to lose. A launch that failed at once may be corrected."""
        saved = (self.path / "checkpoints").exists() or self.results_file.exists()
        return saved or bool(self.metrics())

    def check_usable(self, experiment: Experiment, fingerprints: dict[str, str] | None) -> None:
        """Refuses a folder unless it is new, empty, or holds an earlier part of this very run.

        Without `fingerprints`, the data is not compared.
        """
        if not self.config_file.exists():
            names = [entry.name for entry in self.path.iterdir()] if self.path.exists() else []
            if any(name != ".lock" and not name.endswith(".draft") for name in names):
                raise RunError(f"{self.path} holds files but no run: choose another --workdir")
            return
        record = self.record()
        if not self.has_begun():
            return
        before, now = (
            record_values(each) | {"its own code": each.get("own_code", [])}
            for each in (record, to_record(experiment))
        )
        # A field that is newer than the folder had its default then.
        before = flatten(Experiment()) | before
        differences = [
            f"{name} was {before.get(name)!r} and is {now.get(name)!r}"
            for name in before | now
            if before.get(name) != now.get(name) and not name.startswith(_FREE_ON_RESUME)
        ]
        differences += [
            f"the {split} data is not the same"
            for split, known in record.get("fingerprints", {}).items()
            if fingerprints is not None and fingerprints.get(split) != known
        ]
        if differences:
            raise RunError(
                f"{self.path} holds another run ({'; '.join(differences)}): undo that to resume "
                "it, or choose another --workdir"
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder and keeps other launches out. The lock dies with its process."""
        if self._is_locked or not isinstance(self.path, Path):  # Object storage has no lock.
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise BusyError(
                f"another launch is using {self.path}: stop it, or choose another --workdir"
            ) from None
        with held:
            try:
                self._is_locked = True
                yield
            finally:
                self._is_locked = False

    def write_setup(
        self, experiment: Experiment, tokenizer: Tokenizer | None, **facts: dict[str, Any]
    ) -> None:
        """Writes `config.json`, with its `fingerprints` and `costs`, and any `tokenizer.json`."""
        record = to_record(experiment, tokenizer.vocab_size if tokenizer else None)
        self.stopped_file.unlink(missing_ok=True)
        _write_json(self.config_file, record | facts | _provenance())
        files = tokenizer.files() if tokenizer else {}
        for name in (ROLES_FILE, self.tokenizer_file.name):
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
        """Adds a row, which is in the file when this returns."""
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def rewind_metrics(self, step: int) -> None:
        """Drops the rows after `step`, which a resumed run will write again."""
        rows = [row for row in self.metrics() if row["step"] <= step]
        write_whole(self.metrics_file, "".join(json.dumps(row) + "\n" for row in rows))

    @contextlib.contextmanager
    def writing_logs(self, step: int) -> Iterator[Path]:
        """The folder for the logs after `step`.

        Object storage cannot append: its logs grow on this machine, until `upload_logs`.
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
                stored.write_bytes(file.read_bytes())

    def best_step(self, among: list[int]) -> int | None:
        """Which of these steps has the lowest validation loss, if any was validated."""
        rows = [row for row in self.metrics() if row["split"] == "valid" and row["step"] in among]
        return min(rows, key=lambda row: row["loss"])["step"] if rows else None

    def results(self) -> dict[str, Metrics]:
        """The contents of `results.json`; nothing before a run has finished."""
        file = self.results_file
        return _parse(file.read_bytes(), file, "valid") if file.exists() else {}

    def scored_step(self) -> int | None:
        """The step whose weights `results.json` describes."""
        return self.results().get("valid", {}).get("step")

    def write_results(self, results: dict[str, Metrics]) -> None:
        """Writes `results.json`."""
        _write_json(self.results_file, results)

    def is_finished(self, steps: int, splits: tuple[str, ...] = ("valid",)) -> bool:
        """Whether these splits were scored after that many steps."""
        results = self.results()
        return all(results.get(split, {}).get("trained_steps") == steps for split in splits)

    def stopped(self) -> dict[str, str]:
        """The `state`, "failed" or "pruned", and the `cause`, if the last launch ended that way."""
        file = self.stopped_file
        return _parse(file.read_bytes(), file, "state", "cause") if file.exists() else {}

    def write_stopped(self, state: str, cause: str) -> None:
        """Writes `stopped.json`, which stays until the run is launched again."""
        _write_json(self.stopped_file, {"state": state, "cause": cause})


def _parse(text: bytes, path: Place, *keys: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise RunError(f"{path} is damaged: {error}") from None
    if not isinstance(value, dict) or not value.keys() >= set(keys):
        raise RunError(f"{path} is damaged: an object with {' and '.join(keys)} is missing")
    return value


def _write_json(path: Place, value: Any) -> None:
    write_whole(path, json.dumps(value, indent=2) + "\n")


@functools.cache
def _provenance() -> dict[str, Any]:
    """Library versions, and the commit of the checkout that is running, if this is one."""
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    command = ["git", f"--git-dir={Path(__file__).parents[2] / '.git'}", "rev-parse", "HEAD"]
    try:
        commit = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        commit = None
    ours = {"tformer": __version__, "python": platform.python_version()}
    return {"versions": ours | versions, "git_commit": commit}
