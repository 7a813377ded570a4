"""What only a real process shows: signals, locks, limits and global settings."""

import functools
import os
import signal
import subprocess
import sys

import jax
import pytest

import tformer
from tests.helpers import (
    LITTLE_SCORING,
    ROOT,
    assert_trees_close,
    command,
    line_from,
    repeating,
    rows_of,
    run,
)
from tformer.runs.checkpoints import saved_steps
from tformer.runs.folder import RunFolder


@pytest.mark.slow
def test_a_run_killed_twice_equals_an_unbroken_one_bit_for_bit(trained, tmp_path, launch_until):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert run(command(trained, whole)).returncode == 0
    for step in (70, 170):
        process = launch_until(command(trained, broken), broken, step)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    last_saved = saved_steps(RunFolder(broken))[-1]
    assert 150 <= last_saved < 300
    assert f"Resuming from step {last_saved}" in run(command(trained, broken)).stderr
    assert len(rows_of(whole)) == 300 and rows_of(broken) == rows_of(whole)
    assert_trees_close(tformer.load(broken).params, tformer.load(whole).params, 0)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_second_launch_is_refused_and_a_signal_saves(trained, tmp_path, launch_until, number):
    rarely = [f"--train.{name}=1000000" for name in ("steps", "eval_every", "checkpoint_every")]
    argv = command(trained, tmp_path, *rarely)
    process = launch_until(argv, tmp_path, 3)
    second = run(argv)
    assert second.returncode == 1 and "another launch is using" in second.stderr
    process.send_signal(number)
    assert process.wait(60) in (128 + number, -number)
    assert saved_steps(RunFolder(tmp_path)) == [rows_of(tmp_path)[-1]["step"]]


@pytest.mark.slow
def test_a_failed_save_stops_with_its_cause_and_spares_earlier_ones(trained, copy_of_trained):
    before = saved_steps(RunFolder(copy_of_trained))
    RunFolder(copy_of_trained).rewind_metrics(0)  # Small enough to be rewritten under the limit.
    argv = command(trained, copy_of_trained, "--train.steps=301")
    # 80 KB a file: room for the record, and not for the weights.
    result = run(["sh", "-c", 'ulimit -f 160; exec "$@"', "sh", *argv])
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "cannot save step 301" in result.stderr and "File too large" in result.stderr
    assert saved_steps(RunFolder(copy_of_trained)) == before
    assert tformer.load(copy_of_trained).translate(["sixty"])[0]


@pytest.mark.slow
def test_without_jit_a_run_has_the_same_losses(cli, trained, tmp_path, request):
    for name in ("jax_disable_jit", "jax_debug_nans"):
        request.addfinalizer(functools.partial(jax.config.update, name, False))
    short = "--train.steps=2", *LITTLE_SCORING
    eager = cli(*repeating(trained, tmp_path), *short, "--jax_disable_jit", "--jax_debug_nans")
    assert eager.status == 0 and jax.config.jax_disable_jit, eager.err
    losses = [[row["loss"] for row in rows_of(each)[:2]] for each in (tmp_path, trained)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.slow
def test_debug_nans_raises_where_the_nan_arises(trained, tmp_path):
    wild = "--optimizer.learning_rate=1e14", "--train.steps=50", "--jax_debug_nans"
    assert "FloatingPointError" in run(command(trained, tmp_path, *wild)).stderr


def test_importing_every_public_name_changes_nothing():
    script = """
import sys, jax
before = dict(jax.config.values)
from tformer import *
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"orbax.checkpoint", "tensorboardX", "pooch", "torch", "datasets"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # Raises if a backend has started.
"""
    result = run([sys.executable, "-c", script], cwd=ROOT)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_training_from_python_fills_the_cache_and_restores_jaxs_settings(corpus_dir, tmp_path):
    script = f"""
import os, warnings, jax, tformer
from tests.helpers import tiny_experiment
before, show, during = jax.config.values, warnings.showwarning, []
settings = {{"train.steps": 1, "decode.max_new_tokens": 1, "data.test": ""}}
experiment = tiny_experiment({str(corpus_dir)!r}, settings)
note = lambda row: during.append(jax.config.values)
tformer.train(experiment, {str(tmp_path / "run")!r}, on_metrics=note)
assert during[0]["jax_persistent_cache_enable_xla_caches"] == "none"
changed = [name for name, value in before.items() if jax.config.values[name] != value]
assert set(changed) <= {{"jax_cpu_enable_async_dispatch"}} and warnings.showwarning is show, changed
"""
    own = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    result = run([sys.executable, "-c", script], cwd=ROOT, env=own)
    assert result.returncode == 0, result.stderr
    assert any((tmp_path / "tformer" / "compiled").glob("*train_step*"))


@pytest.mark.slow
def test_ctrl_c_is_answered_while_the_main_thread_runs_no_python(launch_until):
    """A long hash stands for a compilation: it frees the GIL, and lets no handler run."""
    script = """
import hashlib, logging, sys
from tformer.training.signals import deferred_signals
logging.basicConfig(level="INFO", stream=sys.stdout, format="%(message)s")
with deferred_signals(0):
    print("busy", flush=True)
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
"""
    process = launch_until([sys.executable, "-c", script], None, 0, stdout=subprocess.PIPE)
    assert line_from(process.stdout) == "busy\n"
    process.send_signal(signal.SIGINT)
    assert line_from(process.stdout).startswith("Stopping once this step is saved")
    process.send_signal(signal.SIGINT)
    assert process.wait(20) == 128 + signal.SIGINT
