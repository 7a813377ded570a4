"""The `sbatch` files of `examples/`, unchanged, on a real Slurm. They compute on the CPU."""

import csv
import os
import re
import shlex

import pytest

from tests.helpers import LAUNCH, ROOT, cpus, rows_of, run
from tests.slurm_cluster import slurm_cluster, wait_until
from tformer.runs.folder import RunFolder, saved_steps

pytestmark = pytest.mark.slurm

TINY = (
    "--experiment=numbers --model.d_model=32 --model.d_ff=64 --model.encoder_layers=1 "
    "--model.decoder_layers=1 --model.dropout=0.1 --optimizer.name=adamw --train.steps=300 "
    "--train.log_every=1 --train.eval_every=1000 --train.checkpoint_every=1000 "
    "--train.eval_samples=0 --train.precision=float32 --data.test="
).split()


@pytest.fixture(scope="module")
def on_node(tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as on_node:
        yield on_node


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The run of one process that nothing interrupts."""
    workdir = tmp_path_factory.mktemp("alone")
    result = run([*LAUNCH, *TINY, f"--workdir={workdir}"], env=cpus(1))
    assert result.returncode == 0, result.stderr
    return workdir


@pytest.fixture
def workdir(tmp_path):
    return tmp_path / "a run"


@pytest.fixture
def submit(on_node, tmp_path, workdir):
    """Returns the job's id. `tformer` on its PATH is this checkout's."""
    (tmp_path / "tformer").write_text(f'#!/bin/sh\nexec {shlex.join(LAUNCH)} "$@"\n')
    (tmp_path / "tformer").chmod(0o755)

    def submit(name, *flags, slurm=()):
        sbatch = ["sbatch", "--parsable", f"--chdir={tmp_path}", *slurm, ROOT / "examples" / name]
        variables = cpus(1) | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return on_node(*sbatch, *TINY, f"--workdir={workdir}", *flags, **variables)

    return submit


@pytest.fixture
def logs_after(on_node, tmp_path):
    """Waits until a job, or each of an array, has ended in that state, and returns their logs."""

    def logs_after(job, state="COMPLETED"):
        wait_until(lambda: not on_node("squeue", "--noheader", f"--jobs={job}"))
        logs = [path.read_text() for path in tmp_path.glob("slurm-*.out")]
        states = on_node("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}")
        assert set(states.split()) == {state}, logs
        return logs

    return logs_after


def wait_for_a_step(workdir):
    wait_until(lambda: (workdir / "metrics.jsonl").exists() and rows_of(workdir))


def assert_close_to(alone, workdir):
    """Two devices sum in another order, and training amplifies that."""
    found, expected = rows_of(workdir), rows_of(alone)
    assert [row["tokens"] for row in found] == [row["tokens"] for row in expected]
    assert [row["loss"] for row in found[:30]] == pytest.approx(
        [row["loss"] for row in expected[:30]], abs=1e-3
    )


def test_two_tasks_join_on_loopback_and_train_as_one(on_node, submit, logs_after, workdir, alone):
    job = submit("distributed.sbatch")
    wait_for_a_step(workdir)
    listening = on_node("ss", "--no-header", "-tln", f"sport = {61440 + int(job)}")
    assert "127.0.0.1" in listening
    [log] = logs_after(job)
    assert log.count("parameters on 2 × cpu") == 1
    assert_close_to(alone, workdir)


def test_a_requeued_job_resumes_from_the_signals_step(on_node, submit, logs_after, workdir, alone):
    job = submit("requeue.sbatch")
    wait_for_a_step(workdir)
    on_node("scancel", "--signal=TERM", job)  # As --signal does, this spares the script.
    [log] = logs_after(job)
    [step] = re.findall(r"Saved step (\d+) and stopped", log)
    assert int(step) < 300 and re.findall(r"Resuming from step (\d+)", log) == [step]
    assert rows_of(workdir) == rows_of(alone)
    assert (workdir / "results.json").read_text() == (alone / "results.json").read_text()


def test_two_tasks_are_requeued_together(on_node, submit, logs_after, workdir, alone):
    two = "--ntasks-per-node=2", "--gpus-per-node=2", "--gpus-per-task=1"
    job = submit("requeue.sbatch", "--distributed", slurm=two)
    wait_for_a_step(workdir)
    on_node("scancel", "--signal=TERM", job)
    [log] = logs_after(job)
    [step] = re.findall(r"Saved step (\d+) and stopped", log)
    assert int(step) < 300 and re.findall(r"Resuming from step (\d+)", log) == [step]
    assert_close_to(alone, workdir)


def test_a_cancelled_job_saves_and_is_not_requeued(on_node, submit, logs_after, workdir):
    job = submit("requeue.sbatch", "--train.steps=100000")
    wait_for_a_step(workdir)
    on_node("scancel", job)
    logs_after(job, "CANCELLED")
    assert saved_steps(RunFolder(workdir))[-1] == rows_of(workdir)[-1]["step"]


def test_the_workers_of_an_array_run_each_trial_once(submit, logs_after, workdir, alone):
    logs = logs_after(submit("sweep.sbatch", "--vary=train.seed=0,1,2,3"))
    first, second = (re.findall(r"^Trial (\d+):", log, re.M) for log in logs)
    assert first and second and sorted(first + second) == ["0", "1", "2", "3"]
    assert rows_of(workdir / "trials" / "train.seed=0") == rows_of(alone)
    assert len(list(workdir.glob("trials/*/results.json"))) == 4
    [row] = csv.DictReader((workdir / "report" / "table.csv").read_text("utf-8-sig").splitlines())
    assert row["finished"] == "4"
