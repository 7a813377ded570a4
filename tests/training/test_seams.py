"""A user's own task, optimizer, layer and callback, from a file and from a notebook."""

import dataclasses
import json

import numpy as np
import pytest

import tformer
from tests.helpers import rows_of, tiny_experiment

REGRESSION = """
import dataclasses
import jax.numpy as jnp, numpy as np, optax, tformer

@dataclasses.dataclass(frozen=True)
class Options:
    slope: float = 2.0
    shifted: bool = False

def task(experiment):
    def batch(step):
        x = np.arange(4, dtype=np.float32) + step % 3
        return {"x": x, "y": experiment.options.slope * x + experiment.options.shifted}

    def loss(params, batch, keys):
        error = params["line"]["slope"] * batch["x"] - batch["y"]
        return (error**2).sum(), len(error), {"error": error.sum()}

    def evaluate(params, split, final):
        return {"loss": loss(params, batch(0), None)[0]}

    init = lambda key: {"line": {"slope": jnp.zeros(())}, "nothing": {}}
    return tformer.Task(init, batch, loss, evaluate, splits=("valid", "test"))

experiment = tformer.Experiment(
    task=task,
    options=Options(),
    make_optimizer=lambda experiment, rate: optax.sgd(rate),
    optimizer=tformer.OptimizerConfig(learning_rate=0.01, schedule="constant", warmup_steps=0),
    train=tformer.TrainConfig(steps=6, log_every=1, eval_every=3),
)
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "line.py").write_text(REGRESSION)
    return tmp_path / "line.py"


def test_a_task_trains_as_gradient_descent_by_hand_does_across_a_resume(cli, file, tmp_path):
    run = f"--experiment={file}", f"--workdir={tmp_path}/run", "--options.slope=3"
    cli(*run, "--train.steps=2")
    results = json.loads(cli(*run).out)
    slope = 0.0
    for step, row in enumerate(rows_of(tmp_path / "run"), 1):
        x = np.arange(4) + step % 3
        assert row["error"] == pytest.approx(np.mean((slope - 3) * x), 1e-5)
        slope -= 0.01 * np.mean(2 * (slope - 3) * x * x)
    model = tformer.load(tmp_path / "run")
    assert step == 6 and model.params["line"]["slope"] == pytest.approx(slope, 1e-5)
    assert results["test"]["loss"] == pytest.approx(14 * (slope - 3) ** 2, 1e-4)
    assert "options.shifted was False and is True" in cli(*run, "--options.shifted").err


def test_a_run_with_its_own_task_reopens_with_its_file_and_says_so_without(cli, file, tmp_path):
    run = tmp_path / "run"
    results = json.loads(cli(f"--experiment={file}", f"--workdir={run}", "--options.slope=3").out)
    again = cli("evaluate", f"--checkpoint={run}", f"--experiment={file}")
    assert json.loads(again.out)["loss"] == results["test"]["loss"]
    for argv in (["evaluate", f"--checkpoint={run}"], [f"--experiment={run}/config.json"]):
        assert "used its own task" in (error := cli(*argv).err) and "--experiment=FILE" in error
    assert "experiment lacks" in cli("evaluate", f"--checkpoint={run}", "--experiment=numbers").err
    assert "no tokenizer" in cli("generate", f"--checkpoint={run}", f"--experiment={file}").err


def test_both_callbacks_get_every_row_and_then_the_results(file, tmp_path):
    own, given = [], []
    experiment = dataclasses.replace(tformer.load_experiment(file), on_metrics=own.append)
    model = tformer.train(experiment, tmp_path / "run", on_metrics=given.append)
    logged = list(map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()))
    final = [{"split": split, **row, "final": True} for split, row in model.results.items()]
    assert own == given == logged + final and len(final) == 2


def test_a_callback_that_fails_loses_no_step(file, tmp_path):
    with pytest.raises(ZeroDivisionError):
        tformer.train(file, tmp_path / "run", on_metrics=lambda row: 1 / (row["step"] - 2))
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["2"]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"loss": lambda *_: 1.0}, "loss must return"),
        ({"batch": lambda step: {"x": np.ones(3), "y": np.ones(4)}}, "share a first axis"),
        ({"evaluate": lambda *_: {"accuracy": 1}}, "a dict with a 'loss'"),
        ({"evaluate": lambda *_: {"loss": np.ones(2)}}, "single numbers"),
    ],
)
def test_a_task_of_the_wrong_shape_is_named(file, tmp_path, change, message):
    right = tformer.load_experiment(file)
    wrong = dataclasses.replace(
        right, task=lambda it: dataclasses.replace(right.task(it), **change)
    )
    with pytest.raises(tformer.ConfigError, match=message):
        tformer.train(wrong, tmp_path / "run")


@pytest.mark.slow
def test_a_loss_of_ones_own_keeps_the_text_task_and_its_tokenizer(corpus_dir, trained, tmp_path):
    def doubled(experiment):
        task = tformer.text_task(experiment)

        def loss(params, batch, keys):
            total, weight, _ = task.loss(params, batch, keys)
            return 2 * total, weight, {"cross_entropy": total}

        return dataclasses.replace(task, loss=loss)

    short = tiny_experiment(corpus_dir, {"train.steps": 1, "data.test": ""})
    model = tformer.train(dataclasses.replace(short, task=doubled), tmp_path)
    [row], plain = rows_of(tmp_path), rows_of(trained)[0]["loss"]
    assert (row["loss"], row["cross_entropy"]) == pytest.approx((2 * plain, plain))
    assert tformer.load(tmp_path).translate(["sixty"]) == model.translate(["sixty"])


@pytest.mark.slow
def test_a_run_with_its_own_layer_stores_the_name_and_needs_the_file(cli, corpus_dir, tmp_path):
    flags = "--train.steps=2", "--model.encoder_layers=1", "--model.decoder_layers=1"
    data = f"--data.dir={corpus_dir}", "--data.train=train", "--data.valid=valid", "--data.test="
    cli("--experiment=differential", f"--workdir={tmp_path}", *flags, *data)
    assert (
        json.loads((tmp_path / "config.json").read_text())["model"]["attention"] == "differential"
    )
    command = "translate", f"--checkpoint={tmp_path}"
    assert "its own layer differential" in cli(*command, stdin=b"sixty").err
    assert cli(*command, "--experiment=differential", stdin=b"sixty").out.count("\n") == 1
    tformer.check_contract(tformer.load(tmp_path, experiment="differential").config)
