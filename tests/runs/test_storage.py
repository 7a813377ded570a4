"""A run folder in object storage, with a file system in memory standing in for Google's."""

import json
import logging

import pytest
from etils.epath import backend, gpath
from fsspec.implementations.memory import MemoryFileSystem

import tformer
from tformer.runs.checkpoints import saved_steps
from tformer.runs.folder import RunFolder
from tformer.runs.log import recording_log
from tformer.runs.resuming import check_usable
from tformer.runs.stages import write_setup
from tformer.training.job import Job
from tformer.training.metrics import open_log


class Bucket(MemoryFileSystem):
    store, pseudo_dirs = {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://"))

    def _open(self, path, mode="rb", **keywords):
        assert "a" not in mode, "object storage cannot append"
        return super()._open(path, mode, **keywords)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(type(backend.fsspec_backend), "fs", lambda self, path: Bucket())
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    Bucket.store.clear()
    return RunFolder("gs://bucket/my run")


def job(run, start):
    return Job(tformer.Experiment(), None, None, run, None, start)


def row(step):
    return {"split": "valid", "step": step, "loss": 1 / step}


def test_logs_arrive_at_each_flush_and_a_resume_rewinds_them(run):
    with run.locked(), open_log(job(run, 0), 0) as log:
        log.write("valid", 1, {"loss": 1 / 1})
        assert RunFolder(run.path).metrics() == [] and run.best_step([1]) == 1
        run.upload_logs()
        assert RunFolder(run.path).metrics() == [row(1)]
        log.write("valid", 2, {"loss": 1 / 2})
    assert run.metrics() == [row(1), row(2)] and list((run.path / "tensorboard").iterdir())
    with open_log(job(run, 1), 0) as log:
        log.write("valid", 3, {"loss": 1 / 3})
    assert run.metrics() == [row(1), row(3)]


def test_the_setup_is_read_back_and_another_run_is_refused(run, letters):
    experiment = tformer.load_experiment("numbers", {"train.seed": 7})
    check_usable(run, experiment, None)
    write_setup(run, experiment, letters)
    run.write_results({"valid": {"step": 1}})
    assert tformer.load_experiment(str(run.config_file)) == experiment
    assert tformer.Tokenizer(run.tokenizer_file).encode("é") == letters.encode("é")
    assert json.loads(Bucket().cat("bucket/my run/results.json")) == run.results()
    with pytest.raises(tformer.RunError, match="gs://bucket/my run holds another run"):
        check_usable(run, tformer.load_experiment("numbers"), None)


def test_the_log_grows_and_the_experiment_file_is_kept(run):
    write_setup(run, tformer.load_experiment("numbers"), None)
    for launch in "ab":
        with recording_log() as log:
            log.keep_in(run, launch)
            logging.getLogger("tformer.training").info("step")
    assert [line.split()[-1] for line in run.log_file.read_text().splitlines()] == [
        *"a step b step".split()
    ]
    assert "Dutch puts the units first" in (run.path / "code" / "numbers.py").read_text()


def test_it_has_no_file_that_a_local_output_could_replace(run):
    write_setup(run, tformer.load_experiment("numbers"), None)
    assert run.own_files() == []


def test_only_a_committed_checkpoint_counts(run):
    for name in ("1/commit_success.txt", "1/params/a", "2/params/a"):
        (run.path / "checkpoints" / name).write_bytes(b"")
    assert saved_steps(run) == [1]


@pytest.mark.parametrize("name", ["s3://bucket/run", "gs://", "https://example.com/run"])
def test_other_addresses_are_refused(name):
    with pytest.raises(tformer.ConfigError, match="gs://BUCKET/PATH"):
        RunFolder(name)


def test_a_folder_that_is_opened_again_is_listed_anew(run, monkeypatch):
    listings, listed = {}, Bucket.ls

    def remembered(self, path, *rest, **keywords):
        """As Google's file system lists, unless its cache is cleared."""
        return listings.setdefault((path, str(keywords)), listed(self, path, *rest, **keywords))

    monkeypatch.setattr(Bucket, "ls", remembered)
    monkeypatch.setattr(Bucket, "invalidate_cache", lambda self: listings.clear())
    for step in (1, 2):
        Bucket().pipe(f"bucket/my run/checkpoints/{step}/commit_success.txt", b"")
        assert saved_steps(RunFolder("gs://bucket/my run"))[-1] == step
