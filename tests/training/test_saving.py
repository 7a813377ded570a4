"""Checkpoints are written in the background, and the best step is kept without being written."""

import asyncio
import dataclasses
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from orbax.checkpoint._src.path import atomicity

import tformer
from tests.helpers import assert_trees_close, rows_of
from tests.training.toy import task, toy
from tformer.runs.checksums import checksum
from tformer.runs.folder import RunFolder, saved_steps


@pytest.fixture
def store(monkeypatch):
    """Lets a test run a function before each step's folder is committed, on Orbax's thread."""
    hooks, finalize = [], atomicity.AtomicRenameTemporaryPath.finalize

    async def hooked(self, *arguments, **keywords):
        if (name := self.get_final().name).isdecimal():
            for hook in hooks:
                await asyncio.to_thread(hook, int(name))
        await finalize(self, *arguments, **keywords)

    monkeypatch.setattr(atomicity.AtomicRenameTemporaryPath, "finalize", hooked)
    return hooks


def with_losses(losses, **overrides):
    """The toy experiment, validated at every step, with these losses in turn."""

    def scripted(experiment):
        left = iter(losses)
        return dataclasses.replace(task(experiment), evaluate=lambda *_: {"loss": next(left, 0.0)})

    settings = {"train.steps": len(losses), "train.eval_every": 1} | overrides
    return dataclasses.replace(toy(settings), task=scripted)


def test_steps_go_on_while_a_slow_store_writes_and_it_gets_the_weights_of_its_step(tmp_path, store):
    """The store takes until step 19 is logged, or else five seconds."""
    is_late, waited = threading.Event(), []
    store.append(lambda step: step == 10 and waited.append(is_late.wait(5)))
    experiment = toy({"train.keep_every": 10})
    tformer.train(
        experiment, tmp_path / "a", on_metrics=lambda x: x["step"] == 19 and is_late.set()
    )
    assert waited == [True]
    short = tformer.train(toy({"train.steps": 10}), tmp_path / "b")
    assert_trees_close(tformer.load(tmp_path / "a", step=10).params, short.params, 0)


def test_new_best_steps_force_no_write_and_the_best_weights_are_kept(tmp_path, store):
    store.append((written := []).append)
    model = tformer.train(with_losses([5.0, 4.0, 3.0, 2.0, 6.0, 7.0]), tmp_path / "a")
    assert written == [4, 6] and model.results["valid"]["step"] == 4
    short = tformer.train(toy({"train.steps": 4}), tmp_path / "b")
    assert_trees_close(model.params, short.params, 0)


def test_the_best_step_is_saved_when_a_later_one_diverges(tmp_path):
    with pytest.raises(tformer.RunError, match="diverged at step 4.*step 2 is kept"):
        tformer.train(with_losses([5.0, 4.0, 6.0, np.nan]), tmp_path)


@pytest.mark.parametrize("failing", [2, 4])
def test_a_failed_write_stops_the_run_and_the_same_command_loses_nothing(tmp_path, store, failing):
    """Step 2 is the best, and is written just before step 4."""

    def fail(step):
        if step == failing:
            raise OSError("No space left on device")

    def best_at_2(experiment):
        def evaluate(params, split, final):
            return {"loss": abs(params["embedding"]["tokens"] - wanted).sum()}

        return dataclasses.replace(task(experiment), evaluate=evaluate)

    wanted = tformer.train(toy({"train.steps": 2}), tmp_path / "two").params["embedding"]["tokens"]
    settings = {"train.steps": 40, "train.eval_every": 1, "train.checkpoint_every": 4}
    experiment, run = dataclasses.replace(toy(settings), task=best_at_2), tmp_path / "run"
    store.append(fail)
    with pytest.raises(tformer.RunError, match=f"cannot save step {failing}.*No space left"):
        tformer.train(experiment, run)
    assert saved_steps(RunFolder(run)) == [2][: failing > 2] and len(rows_of(run)) <= 8
    store.clear()
    assert tformer.train(experiment, run).results["valid"] | {"loss": 0} == {
        "loss": 0,
        "step": 2,
        "trained_steps": 40,
    }


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "bool"])
def test_a_checksum_shows_any_flipped_bit_and_swapped_rows(dtype):
    x = np.asarray(jnp.asarray(np.random.default_rng(0).normal(size=(4, 6)) > 0).astype(dtype))
    found = {tuple(checksum(each)) for each in (x, x[::-1], x[:, ::-1])}
    for at in range(x.nbytes):
        for bit in range(1 if dtype == "bool" else 8):
            (flipped := x.copy()).view(np.uint8).flat[at] ^= 1 << bit
            assert tuple(checksum(flipped)) not in found
    assert len(found) == 3
    np.testing.assert_array_equal(checksum(jnp.asarray(x)), checksum(x))
