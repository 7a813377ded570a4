import json
import shutil

import jax
import jax.numpy as jnp
import pytest
from tensorboardX.proto.event_pb2 import Event

import tformer
from tests.helpers import assert_trees_close, contents, rows_of, tiny_experiment
from tformer import RunError
from tformer.config import schedules
from tformer.devices.mesh import make_mesh
from tformer.runs import checkpoints
from tformer.runs.folder import RunFolder
from tformer.training.launch import launch


def save(run, step, params):
    with checkpoints.CheckpointWriter(run, tformer.TrainConfig(keep_checkpoints=2)) as writer:
        writer.save(step, {"params": params})


def test_a_run_learns_and_its_folder_holds_what_the_manual_says(trained):
    train, results = rows_of(trained), json.loads((trained / "results.json").read_text())
    assert [row["step"] for row in train] == list(range(1, 301))
    assert train[-1]["loss"] < train[0]["loss"] / 3 and results["test"]["chrf"] > 50
    assert train[29]["learning_rate"] == pytest.approx(0.01)
    assert 0.9 * 72_000 < train[-1]["tokens"] <= 72_000
    assert {"gradient_norm", "parameter_norm"} < set(train[0])
    best = min(rows_of(trained, "valid"), key=lambda row: row["loss"])
    assert results["valid"]["step"] == best["step"]
    # Validation during training has batches of another size, so float32 rounds otherwise.
    assert results["valid"]["loss"] == pytest.approx(best["loss"], rel=1e-6)
    config = json.loads((trained / "config.json").read_text())
    assert (config["model"]["vocab_size"], config["model"]["d_k"]) == (330, 16)
    assert set(config["fingerprints"]) == {"train", "valid", "test"} and config["versions"]["jax"]


def test_tensorboard_holds_the_logged_losses(trained):
    [path] = (trained / "tensorboard").iterdir()
    data, losses = path.read_bytes(), []
    while data:  # A record is its length, a checksum, an event and a checksum.
        end = 12 + int.from_bytes(data[:8], "little")
        values, data = Event.FromString(data[12:end]).summary.value, data[end + 4 :]
        losses += [value.simple_value for value in values if value.tag == "train/loss"]
    assert losses == [row["loss"] for row in rows_of(trained)]


@pytest.mark.parametrize(
    "overrides",
    [{}, {"optimizer.name": "muon", "train.average_decay": 0, "train.micro_batches": 2}],
    ids=["adam", "muon"],
)
@pytest.mark.slow
def test_six_steps_equal_two_two_and_two_bit_for_bit(corpus_dir, tmp_path, overrides):
    for name, stops in (("whole", [6]), ("parts", [2, 4, 6])):
        for steps in stops:
            settings = overrides | {"train.steps": steps, "decode.max_new_tokens": 2}
            launch(tiny_experiment(corpus_dir, settings), tmp_path / name)
    assert rows_of(tmp_path / "parts") == rows_of(tmp_path / "whole")
    whole, parts = (tformer.load(tmp_path / name, step=6).params for name in ("whole", "parts"))
    assert_trees_close(parts, whole, 0)


def test_a_resume_passes_over_a_torn_save_and_a_torn_row(corpus_dir, trained, copy_of_trained):
    last = copy_of_trained / "checkpoints" / "300"
    shutil.rmtree(last / "params")
    last.rename(f"{last}.orbax-checkpoint-tmp")
    (copy_of_trained / "results.json").unlink()
    with (copy_of_trained / "metrics.jsonl").open("a") as file:
        file.write('{"split": "tra')
    assert tformer.load(copy_of_trained, step="latest").translate(["sixty"])[0]
    launch(tiny_experiment(corpus_dir), copy_of_trained)
    assert rows_of(copy_of_trained) == rows_of(trained)
    assert rows_of(copy_of_trained, "valid") == rows_of(trained, "valid")
    assert (copy_of_trained / "results.json").read_text() == (trained / "results.json").read_text()
    assert not list(copy_of_trained.glob("checkpoints/*tmp"))


def test_a_finished_run_is_left_alone(corpus_dir, copy_of_trained):
    before = contents(copy_of_trained)
    assert launch(tiny_experiment(corpus_dir), copy_of_trained)["test"]["chrf"] > 50
    assert contents(copy_of_trained) == before


def test_a_resume_may_change_how_bleu_splits_words(corpus_dir, copy_of_trained):
    changed = tiny_experiment(corpus_dir, {"train.steps": 301, "data.bleu_tokenizer": "char"})
    assert "tok:char" in launch(changed, copy_of_trained)["valid"]["bleu_signature"]


@pytest.mark.parametrize(
    "overrides, message",
    [
        (
            {"model.d_ff": 8, "train.seed": 1},
            "model.d_ff was 64 and is 8; train.seed was 0 and is 1",
        ),
        ({"data.train": "train", "data.valid": "test"}, "the valid data is not the same"),
        ({"train.steps": 10}, "at step 300 already"),
    ],
)
def test_another_run_is_refused_with_its_differences(
    corpus_dir, copy_of_trained, overrides, message
):
    before = contents(copy_of_trained)
    with pytest.raises(RunError, match=message):
        launch(tiny_experiment(corpus_dir, overrides), copy_of_trained)
    assert contents(copy_of_trained) == before


def test_data_may_move_and_a_run_may_go_on(corpus_dir, copy_of_trained, tmp_path):
    moved = shutil.copytree(corpus_dir, tmp_path / "moved")
    results = launch(tiny_experiment(moved, {"train.steps": 302}), copy_of_trained)
    assert results["test"]["trained_steps"] == 302 == len(rows_of(copy_of_trained))


def test_a_folder_of_other_files_is_refused(corpus_dir, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(RunError, match="holds files but no run"):
        launch(tiny_experiment(corpus_dir), tmp_path)
    assert list(contents(tmp_path).values()) == [b"mine"]


@pytest.mark.slow
def test_a_nan_stops_the_run_and_keeps_the_last_good_checkpoint(corpus_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(
        schedules, "learning_rate_at", lambda _, step, __: 1e-3 if step < 4 else 1e38
    )
    with pytest.raises(RunError, match="diverged at step 4.*checkpoint of step 3 is kept"):
        # Saves after every step, and by the clock alone.
        launch(tiny_experiment(corpus_dir, {"train.checkpoint_minutes": 1e-9}), tmp_path)
    assert checkpoints.saved_steps(RunFolder(tmp_path)) == [2, 3]
    assert tformer.load(tmp_path).score(["zestig"], sources=["sixty"])[0].log_prob < 0


def test_new_results_replace_the_texts_of_every_split_and_no_other_file(tmp_path):
    run = RunFolder(tmp_path)
    run.write_results({split: {"old": ["a"]} for split in ("valid", "test", "hard/long")})
    (run.scored_folder / "my.notes.txt").touch()
    run.write_results({split: {"new": ["b"]} for split in ("valid", "hard/long")})
    names = sorted(path.name for path in run.scored_folder.iterdir())
    assert names == ["hard.long.new.txt", "my.notes.txt", "valid.new.txt"]


def test_the_best_and_the_scored_checkpoint_outlive_later_ones(tmp_path):
    run = RunFolder(tmp_path)
    run.write_results({"valid": {"step": 1}})
    for step, loss in enumerate([3.0, 2.5, 1.0, 2.0, 2.2, 2.4], 1):
        run.append_metrics({"split": "valid", "step": step, "loss": loss})
        save(run, step, {"step": step})
    assert checkpoints.saved_steps(run) == [1, 3, 5, 6]
    assert [checkpoints.choose_step(run, step) for step in (None, "best", "latest")] == [1, 3, 6]


@pytest.mark.parametrize("name", ["a[b]", "a*", "a?", "a\\b", "a%20 #|{'\""])
def test_a_folders_name_is_only_text(tmp_path, name):
    for value, folder in enumerate(("ab", name)):
        run = RunFolder(tmp_path / folder)
        run.path.mkdir()
        save(run, 1, {"w": jnp.full(3, value)})
    shapes = {"params": {"w": jax.ShapeDtypeStruct((3,), jnp.int32)}}
    assert checkpoints.restore(run, 1, shapes, make_mesh(tformer.MeshConfig()))["params"][
        "w"
    ].tolist() == [1, 1, 1]


def test_a_finished_run_without_checkpoints_is_not_started_over(corpus_dir, copy_of_trained):
    shutil.rmtree(copy_of_trained / "checkpoints")
    before = contents(copy_of_trained)
    with pytest.raises(RunError, match="results but no checkpoint"):
        launch(tiny_experiment(corpus_dir, {"train.steps": 5}), copy_of_trained)
    assert contents(copy_of_trained) == before


@pytest.mark.slow
def test_a_launch_that_failed_before_logging_anything_may_be_corrected(corpus_dir, tmp_path):
    wild = {"optimizer.learning_rate": 1e38, "train.steps": 2}
    with pytest.raises(RunError, match="step 1.*nothing was saved"):
        launch(tiny_experiment(corpus_dir, wild), tmp_path)
    assert launch(tiny_experiment(corpus_dir, {"train.steps": 2}), tmp_path)["valid"]["step"] == 2
