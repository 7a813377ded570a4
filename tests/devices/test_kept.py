import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tformer
from tests.helpers import BRIEF_TRANSLATION, rows_of, tiny_experiment
from tformer.devices import kept
from tformer.devices.kept import CachedJit
from tformer.training import job

ROOT = Path(__file__).parents[2]
X = np.arange(3, dtype=np.float32)


@pytest.fixture
def entries(monkeypatch, tmp_path):
    monkeypatch.setattr(kept, "_own_files", [])
    monkeypatch.setattr(kept, "_source_stamp", lambda _: "however new")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda: sorted((tmp_path / "tformer" / "traced").glob("*"))


def launch(factor, x=X, description="", **static):
    """As a new process would. The factor stands for code, which only a trace can see."""

    def scaled(x, shift=0):
        return {"y": factor * x + shift}

    return CachedJit(scaled, lambda _: description, static_argnames="shift")(x, **static)[
        "y"
    ].tolist()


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


def test_a_program_that_cannot_be_exported_runs_all_the_same(entries, capsys):
    def noisy(x):
        jax.debug.print("sum {}", x.sum())
        return 2 * x

    assert CachedJit(noisy, lambda _: "")(X).tolist() == [0, 2, 4]
    jax.effects_barrier()
    assert "sum 3" in capsys.readouterr().out and not entries()


def test_a_python_program_keeps_no_trace(entries, monkeypatch):
    monkeypatch.setattr(kept, "_own_files", None)
    assert [launch(2), launch(3)] == [[0, 2, 4], [0, 3, 6]] and not entries()


def test_the_stamp_follows_the_files_and_is_void_after_an_edit(monkeypatch, tmp_path):
    (package := tmp_path / "some_package").mkdir()
    (source := package / "__init__.py").write_text("a = 1")
    (package / ".#unsaved.py").symlink_to("an editor's lock")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(kept, "_PACKAGES", ("some_package",))

    def imported(seconds_after_the_edit):
        when = source.stat().st_ctime_ns + seconds_after_the_edit * 10**9
        monkeypatch.setattr(tformer, "_IMPORTED_NS", when)
        return kept._source_stamp([])

    before = imported(5)
    assert before and imported(9) == before != kept._source_stamp([__file__])
    source.write_text("a = 22")
    assert imported(5) not in (None, before)
    assert imported(-1) is None


@pytest.mark.slow
def test_launches_share_traces_but_not_with_a_file_that_replaces_a_function(corpus_dir, tmp_path):
    (patched := tmp_path / "patched.py").write_text(
        "import jax, tformer\nfrom tformer.layers.feed_forward import ACTIVATIONS\n"
        "ACTIVATIONS['relu'] = jax.nn.gelu\nexperiment = tformer.load_experiment('translation')\n"
    )
    flags = [*BRIEF_TRANSLATION[1:], f"--data.train={corpus_dir}/train", "--data.source=en"]
    flags += ["--data.target=nl", "--decode.max_new_tokens=2"]
    traced = tmp_path / "tformer" / "traced"

    def losses(name, experiment="translation", **variables):
        argv = [sys.executable, "launch.py", f"--experiment={experiment}", *flags]
        own = os.environ | {"XDG_CACHE_HOME": str(tmp_path)} | variables
        subprocess.run([*argv, f"--workdir={tmp_path / name}"], cwd=ROOT, env=own, check=True)
        return [row["loss"] for row in rows_of(tmp_path / name)]

    changed = losses("patched", patched)
    assert not traced.exists()
    cold, names = losses("cold"), sorted(x.name for x in traced.iterdir())
    assert {"first_state", "train_step", "run"} <= {name.split("-")[0] for name in names}
    assert losses("warm") == cold != changed == losses("patched again", patched)
    assert names == sorted(x.name for x in traced.iterdir())
    assert losses("traced", JAX_ENABLE_COMPILATION_CACHE="false") == pytest.approx(cold, rel=1e-6)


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
