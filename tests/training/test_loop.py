"""What the loop does around the step, on a task too small to take any time."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tformer
from tests.helpers import rows_of
from tformer.training import metrics


def loss(params, batch, keys):
    return ((params["w"] * batch["x"]) ** 2).sum(), len(batch["x"]), {}


TASK = tformer.Task(
    lambda key: {"w": jnp.ones(())},
    lambda step: {"x": np.ones(4, np.float32)},
    loss,
    lambda *_: {"loss": 1.0},
)


def train(workdir, task=TASK, **flags):
    config = tformer.TrainConfig(**{"steps": 12, "log_every": 4} | flags)
    return tformer.train(tformer.Experiment(task=lambda _: task, train=config), workdir)


def test_the_host_fetches_metrics_only_at_the_first_and_logged_steps(tmp_path, monkeypatch):
    fetched, real = [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda tree: fetched.append([*tree]) or real(tree))
    train(tmp_path)
    assert [steps for steps in fetched if steps] == [[1], [2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]]
    assert [row["tokens"] for row in rows_of(tmp_path)] == [16, 32, 48]


@pytest.mark.parametrize("log_every, speeds", [(4, [4, 4, 4]), (1, [4 / 101] + [4] * 11)])
def test_the_speed_leaves_out_compilation_if_it_can(tmp_path, monkeypatch, log_every, speeds):
    """On this clock a step takes one second, and compiling a hundred."""
    clock, rows, advance = types.SimpleNamespace(monotonic=lambda: 0), [], metrics.TrainingLog.add

    def timed(self, step, metrics):
        clock.monotonic = lambda: 100 + step
        advance(self, step, metrics)

    monkeypatch.setattr(metrics, "time", clock)
    monkeypatch.setattr(metrics.TrainingLog, "add", timed)
    config = tformer.TrainConfig(steps=12, log_every=log_every)
    experiment = tformer.Experiment(task=lambda _: TASK, train=config)
    tformer.train(experiment, tmp_path, on_metrics=rows.append)
    assert [row["tokens_per_second"] for row in rows if row["split"] == "train"] == speeds


@pytest.mark.parametrize("warmup", [11, 12])
def test_a_run_that_is_all_warm_up_gets_a_warning(tmp_path, caplog, warmup):
    changes = {"train.steps": 12, "optimizer.warmup_steps": warmup}
    experiment = tformer.load_experiment(tformer.Experiment(task=lambda _: TASK), changes)
    tformer.train(experiment, tmp_path)
    assert ("all 12 steps are warm-up" in caplog.text) == (warmup == 12)


def test_a_nan_between_logged_steps_is_traced_to_its_step(tmp_path):
    task = dataclasses.replace(
        TASK, batch=lambda step: {"x": np.full(4, np.inf if step == 6 else 1)}
    )
    with pytest.raises(tformer.RunError, match="diverged at step 6 .*step 5 is kept"):
        train(tmp_path, task, checkpoint_every=5)


def test_the_share_of_a_known_peak_is_logged(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "peak_flops", lambda dtype: 1e6)
    rows = []
    experiment = tformer.Experiment(
        task=lambda _: dataclasses.replace(TASK, flops_per_token=50),
        train=tformer.TrainConfig(steps=2),
    )
    tformer.train(experiment, tmp_path, on_metrics=rows.append)
    expected = rows[0]["tokens_per_second"] * 50 / 1e6 / jax.device_count()
    assert rows[0]["flops_utilization"] == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("after", [2, 11])
def test_a_trace_is_written_even_if_the_run_ends_first(tmp_path, after):
    train(tmp_path, profile_after=after)
    assert len(list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))) == 1


def test_running_out_of_memory_names_the_flags_that_help(tmp_path):
    def greedy(params, batch, keys):
        huge = jnp.sort(batch["x"][0] * jax.lax.broadcasted_iota(float, (9_000_001, 7_000_003), 1))
        return (huge[0, 0] + huge[-1, 1]) * params["w"], 1, {}

    with pytest.raises(tformer.RunError, match="out of memory.*micro_batches.*remat.*mesh.fsdp"):
        train(tmp_path, dataclasses.replace(TASK, loss=greedy))
