import json
import shutil

import numpy as np
import pytest

import tformer
from tests.helpers import assert_trees_close, contents, record_of, rows_of, tiny_experiment
from tests.training.toy import toy
from tformer import ConfigError, RunError
from tformer.runs.folder import RunFolder, saved_steps
from tformer.runs.naming import split_step
from tformer.training.launch import build_task
from tformer.training.resolve import resolve

TRUNK = {"optimizer.name": "muon", "train.average_decay": 0.5, "train.keep_every": 5}
WSD = {"optimizer.schedule": "wsd", "optimizer.decay_steps": 4}


@pytest.fixture(scope="module")
def trunk(tmp_path_factory):
    tformer.train(toy(TRUNK), folder := tmp_path_factory.mktemp("trunk"))
    return folder


def branch(parent, workdir, flags=None, **code):
    return tformer.train(
        toy(TRUNK | {"train.branch_from": parent} | (flags or {}), **code), workdir
    )


def test_a_branch_with_no_change_logs_its_parents_rows_and_leaves_it_alone(trunk, tmp_path):
    before = contents(trunk)
    model = branch(f"{trunk}@10", tmp_path)
    assert rows_of(tmp_path) == rows_of(trunk)[10:] and contents(trunk) == before
    assert_trees_close(model.params, tformer.load(trunk, experiment=toy()).params, 0)
    noted = record_of(tmp_path)["branch"]
    assert (noted["parent"], noted["step"]) == (str(trunk), 10)


@pytest.mark.slow
def test_one_sweep_makes_three_cooldowns_that_equal_unbroken_runs(trunk, tmp_path):
    starts = tformer.grid_sweep({"train.branch_from": [f"{trunk}@{x}" for x in (5, 10, 15)]})
    tformer.sweep(toy(TRUNK | WSD | {"train.branch_steps": 4}), tmp_path / "sweep", starts)
    runs = {record_of(x)["branch"]["step"]: x for x in (tmp_path / "sweep" / "trials").iterdir()}
    for start in (5, 10, 15):
        tformer.train(toy(TRUNK | WSD | {"train.steps": start + 4}), whole := tmp_path / str(start))
        assert rows_of(runs[start]) == rows_of(whole)[start:]
        assert rows_of(runs[start], "valid") == rows_of(whole, "valid")
    assert [row["learning_rate"] for row in rows_of(runs[5])] == pytest.approx(
        [0.04, 0.03, 0.02, 0.01]
    )


def test_a_branch_resumes_without_its_parent_and_can_be_branched_from(trunk, tmp_path):
    parent = shutil.copytree(trunk, tmp_path / "parent")
    branch(f"{parent}@5", tmp_path / "child", {"train.steps": 8})
    shutil.rmtree(parent)
    branch(f"{parent}@5", tmp_path / "child", {"train.steps": 12})
    branch(f"{tmp_path}/child@latest", tmp_path / "grandchild")
    assert rows_of(tmp_path / "child") + rows_of(tmp_path / "grandchild") == rows_of(trunk)[5:]


@pytest.mark.parametrize(
    "flags, keeps_state",
    [
        ({"train.average_decay": 0, "optimizer.clip_norm": 100}, True),
        ({"train.freeze": ["embedding"]}, True),
        ({"optimizer.name": "lion"}, False),
    ],
)
def test_the_optimizers_state_is_kept_where_it_fits(trunk, tmp_path, caplog, flags, keeps_state):
    branch(f"{trunk}@10", tmp_path, flags | {"train.steps": 12})
    assert rows_of(tmp_path)[0]["loss"] == pytest.approx(rows_of(trunk)[10]["loss"], rel=1e-6)
    assert ("starts anew" not in caplog.text) == keeps_state
    is_same = rows_of(tmp_path)[1]["loss"] == pytest.approx(rows_of(trunk)[11]["loss"], rel=1e-5)
    assert is_same == ("train.average_decay" in flags)


@pytest.mark.parametrize(
    "name, flags, message",
    [
        ("{}@7", {}, "has no step 7: choose best, latest, 5, 10, 15, 20"),
        ("{}@10", {"model.d_ff": 8}, "model.d_ff was 2048 and is 8"),
        ("{}@10", {"train.steps": 10}, "begins after step 10, and train.steps ends it at step 10"),
        ("{}@10", WSD | {"train.branch_steps": 3}, "set --optimizer.decay_steps=3 or fewer"),
        ("{}/none@10", {}, "names no run folder"),
    ],
)
def test_what_is_no_branch_is_refused_before_a_folder_exists(trunk, tmp_path, name, flags, message):
    with pytest.raises(tformer.TformerError, match=message):
        branch(name.format(trunk), tmp_path / "run", flags)
    assert not (tmp_path / "run").exists()


def test_other_betas_do_not_change_the_size_of_a_branchs_first_update(trunk, tmp_path):
    sizes = []
    for beta in (0.98, 0.9999):
        flags = {"optimizer.beta2": beta, "train.diagnostics": True, "train.steps": 11}
        branch(f"{trunk}@10", tmp_path / str(beta), flags)
        sizes.append(rows_of(tmp_path / str(beta))[0]["update_norm/embedding"])
    assert sizes[1] == pytest.approx(sizes[0], rel=0.05)


def test_a_branch_in_the_middle_of_a_decay_follows_it(tmp_path):
    tformer.train(toy(TRUNK | (flags := WSD | {"train.steps": 7})), tmp_path / "parent")
    branch(f"{tmp_path}/parent@5", tmp_path / "child", flags)
    assert rows_of(tmp_path / "child") == rows_of(tmp_path / "parent")[5:]


def test_a_branch_never_goes_into_its_parents_folder(trunk):
    before = contents(trunk)
    with pytest.raises(RunError, match="another --workdir"):
        branch(f"{trunk}@10", trunk)
    assert contents(trunk) == before


def test_milestones_outlive_a_launch_that_does_not_ask_for_them(trunk, tmp_path):
    copy = shutil.copytree(trunk, tmp_path / "copy")
    flags = {"train.keep_every": None, "train.steps": 24, "train.checkpoint_every": 1}
    tformer.train(toy(TRUNK | flags | {"train.select": "last"}), copy)
    assert saved_steps(RunFolder(copy)) == [5, 10, 15, 20, 23, 24]


def test_a_path_wins_over_a_step_and_a_step_over_the_hub(trunk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trunk, "gpt2")
    shutil.copytree(trunk, "gpt2@10")
    names = {x: split_step(x) for x in ("gpt2@10", "gpt2@5", "gpt2@main", "org/model@5")}
    assert names == {x: (x, None) for x in names} | {"gpt2@5": ("gpt2", "5")}
    by_name, by_keyword = tformer.load("gpt2@5"), tformer.load("gpt2", step=5)
    assert_trees_close(by_name.params, by_keyword.params, 0)
    assert (
        by_name.params["embedding"]["tokens"] != tformer.load("gpt2").params["embedding"]["tokens"]
    ).any()
    with pytest.raises(ConfigError, match="names a step already"):
        tformer.load("gpt2@5", step=10)
    with pytest.raises(RunError, match="did you mean gpt2"):
        tformer.load("gptt2@5")


@pytest.mark.slow
def test_the_command_needs_only_the_parent_and_a_branch_repeats(cli, trained, tmp_path):
    """The default experiment has another model, other data and another optimizer."""
    flags = f"--train.branch_from={trained}@250", "--train.branch_steps=3", "--decode.beam_size=1"
    result = cli(*flags, f"--workdir={tmp_path}/run")
    assert "train.steps=253 (was 300)" in result.err
    assert rows_of(tmp_path / "run") == rows_of(trained)[250:253]
    cli(f"--experiment={tmp_path}/run/config.json", f"--workdir={tmp_path}/again")
    assert rows_of(tmp_path / "again") == rows_of(tmp_path / "run")
    assert json.loads(cli(*flags, f"--workdir={tmp_path}/run").out) == json.loads(result.out)
    refused = cli(*flags, f"--workdir={tmp_path}/other", "--data.train=test")
    assert "the train data is not the same" in refused.err or "data.keep_overlap" in refused.err


def test_a_branch_with_another_batch_size_goes_on_from_its_parents_place(
    corpus_dir, trained, tmp_path
):
    flags = {
        "train.branch_from": f"{trained}@250",
        "train.batch_tokens": 480,
        "train.tokens": 72_000,
    }
    experiment = resolve(tiny_experiment(corpus_dir, flags), run := RunFolder(tmp_path))
    child, parent = build_task(experiment, run), tformer.text_task(tiny_experiment(corpus_dir))
    expected = np.concatenate([parent.batch(step)["targets"] for step in (251, 252)])
    assert np.array_equal(child.batch(251)["targets"], expected)
    assert experiment.train.steps == 275 and child.progress(275) == parent.progress(300)


def test_a_run_starts_from_the_weights_of_a_step(corpus_dir, trained, tmp_path):
    flags = {"train.init_from": f"{trained}@250", "train.steps": 1, "optimizer.learning_rate": 0}
    model = tformer.train(tiny_experiment(corpus_dir, flags), tmp_path)
    assert_trees_close(model.params, tformer.load(trained, step=250).params, 1e-6)
