import dataclasses
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tformer
from tests.helpers import rows_of, tiny_experiment
from tformer.devices.kept import Kept
from tformer.kernels import blockwise
from tformer.layers import attention
from tformer.layers.feed_forward import ACTIVATIONS
from tformer.training import job

X = np.arange(3, dtype=np.float32)


@pytest.fixture
def entries(monkeypatch, tmp_path):
    monkeypatch.setattr("tformer.devices.source_stamp._files_stamp", lambda: "however new")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda: sorted((tmp_path / "tformer" / "traced").glob("*"))


def launch(factor, x=X, description="", **static):
    """As a new process would. The factor stands for code, which only a trace can see."""

    def scaled(x, shift=0):
        return {"y": factor * x + shift}

    return Kept(scaled, lambda _: description, static_argnames="shift")(x, **static)["y"].tolist()


def test_a_kept_trace_serves_a_later_launch(entries):
    assert launch(2) == launch(3) == [0, 2, 4]
    assert len(entries()) == 1


def test_other_descriptions_shapes_and_static_arguments_are_traced_anew(entries):
    launch(2)
    assert launch(3, description="other") == [0, 3, 6]
    assert launch(4, X[:2]) == [0, 4]
    assert launch(5, shift=1) == [1, 6, 11]
    with jax.default_matmul_precision("bfloat16"):
        assert launch(6) == [0, 6, 12]


def test_without_a_description_nothing_is_kept(entries):
    assert [launch(factor, description=None) for factor in (2, 3)] == [[0, 2, 4], [0, 3, 6]]
    assert not entries()


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: x[:40] + x[41:]])
def test_a_damaged_trace_is_replaced(entries, damage):
    launch(2)
    entries()[0].write_bytes(damage(entries()[0].read_bytes()))
    assert launch(3) == launch(4) == [0, 3, 6]


@pytest.mark.parametrize(
    "patch",
    [
        lambda it: it.setattr(attention, "attention_weights", lambda *_: None),
        lambda it: it.setitem(ACTIVATIONS, "relu", lambda x: x),
        lambda it: it.setattr(blockwise, "BLOCK", 8),
    ],
    ids=["function", "table", "constant"],
)
def test_no_trace_is_used_once_tformer_is_patched(entries, monkeypatch, patch):
    launch(2)
    patch(monkeypatch)
    assert launch(3) == [0, 3, 6]


def test_no_trace_is_used_or_kept_once_the_source_has_changed(tmp_path):
    shutil.copytree(Path(tformer.__file__).parent, tmp_path / "tformer")
    script = """
import os, sys, jax, tformer
from tformer.devices.compilation_cache import use_compilation_cache
from tformer.devices.kept import Kept
use_compilation_cache()
if sys.argv[2:]:
    open("tformer/layers/norm.py", "a").write("# Edited after the import.")
print(Kept(lambda x: int(sys.argv[1]) * x, lambda _: "")(1))
"""

    def result(*arguments, wait=0):
        time.sleep(wait)  # Until the file system's clock has surely ticked.
        own = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        argv = [sys.executable, "-c", script, *arguments]
        return int(subprocess.check_output(argv, cwd=tmp_path, env=own))

    assert [result("2", wait=2), result("3"), result("4", "edit")] == [2, 2, 4]
    assert [result("5", wait=2), result("6")] == [5, 5]


def test_a_run_on_kept_traces_equals_one_that_traces(corpus_dir, entries, tmp_path, monkeypatch):
    settings = {"train.steps": 2, "decode.max_new_tokens": 2, "data.test": ""}

    def losses(name, **more):
        tformer.train(tiny_experiment(corpus_dir, settings | more), tmp_path / name)
        return [row["loss"] for row in rows_of(tmp_path / name)]

    first, kept = losses("first"), entries()
    assert {"first_state", "train_step", "run"} <= {x.name.split("-")[0] for x in kept}
    assert losses("again") == first
    other_seed = losses("seed", **{"train.seed": 1})
    assert entries() == kept and other_seed != first
    monkeypatch.setattr(job, "_description", lambda *_: None)
    assert losses("traced", **{"train.seed": 1}) == pytest.approx(other_seed, rel=1e-6)


def test_a_run_is_described_by_its_step_and_never_with_code_of_its_own(corpus_dir):
    task = tformer.Task(None, None, None, None)

    def described(settings=None, **code):
        experiment = dataclasses.replace(tiny_experiment(corpus_dir, settings), **code)
        return job._description(experiment, task)

    changes = {"model.dropout": 0.2, "train.label_smoothing": 0.2, "optimizer.beta2": 0.9}
    assert len({described(), *(described({name: x}) for name, x in changes.items())}) == 4
    assert described({"optimizer.learning_rate": 1.0}) == described()
    assert described(task=tformer.text_task) is None
    assert described(make_optimizer=tformer.built_in_optimizer) is None
    own = tformer.Layer("own", lambda *_: {}, lambda _, __, x, call: jnp.tanh(x))
    assert described(model=tformer.ModelConfig(norm="own", own_layers=(own,))) is None
