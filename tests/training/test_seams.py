"""A user's own task, optimizer, layer and callback, from a file and from a notebook."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

import tformer
from tests.helpers import BRIEF_NUMBERS, LAUNCH, rows_of, tiny_experiment
from tests.helpers import run as run_process
from tformer.training.step import mean_gradient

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
def test_a_run_with_its_own_layer_stores_the_name_and_needs_the_file(cli, tmp_path):
    cli("--experiment=differential", f"--workdir={tmp_path}", *BRIEF_NUMBERS, "--model.num_heads=2")
    assert (
        json.loads((tmp_path / "config.json").read_text())["model"]["attention"] == "differential"
    )
    command = "translate", f"--checkpoint={tmp_path}"
    assert "its own layer differential" in cli(*command, stdin=b"sixty").err
    assert cli(*command, "--experiment=differential", stdin=b"sixty").out.count("\n") == 1
    tformer.check_contract(tformer.load(tmp_path, experiment="differential").config)


def with_feed_forward(corpus_dir, apply, overrides=None):
    layers = [tformer.Layer("mine", lambda key, config: {}, apply)]
    changes = {"model.own_layers": layers, "model.feed_forward": "mine", "data.test": ""}
    return tiny_experiment(corpus_dir, changes | (overrides or {}))


def test_a_launch_refuses_a_decoder_that_sees_later_tokens(corpus_dir, tmp_path):
    peeking = with_feed_forward(corpus_dir, lambda params, config, x, call: x[..., ::-1, :])
    with pytest.raises(tformer.ConfigError, match="sees what it should predict"):
        tformer.train(peeking, tmp_path / "run")
    assert not (tmp_path / "run" / "config.json").exists()


@pytest.mark.slow
def test_an_added_loss_is_a_mean_over_all_real_tokens_however_the_batch_is_cut(corpus_dir):
    def apply(params, config, x, call):
        call.add_loss("position", call.positions)
        return x

    masked = {"model.decoder_layers": 0, "model.encoder_layers": 2, "model.dropout": 0}
    masked |= {
        "data.train": "train.nl",
        "data.valid": "valid.nl",
        "data.source": "",
        "data.target": "",
    }
    task = tformer.text_task(with_feed_forward(corpus_dir, apply, masked))
    plain = tformer.text_task(with_feed_forward(corpus_dir, lambda p, c, x, call: x, masked))
    params, batch = task.init(key := jax.random.key(0)), task.before_split(task.batch(1))
    sizes = [np.unique(row[row > 0], return_counts=True)[1] for row in batch["segment_ids"]]
    expected = 2 * np.concatenate([np.arange(n) for n in np.concatenate(sizes)]).mean()
    whole, cut, without = (
        jax.jit(mean_gradient, static_argnums=(0, 4))(each.loss, params, batch, key, parts)[0]
        for each, parts in ((task, 1), (task, 3), (plain, 1))
    )
    assert [whole["position"], cut["position"]] == pytest.approx([expected] * 2, 1e-5)
    assert cut["loss"] == pytest.approx(float(without["loss"]) + expected, 1e-5)


@pytest.mark.slow
def test_a_pattern_resumes_reopens_and_is_swept(cli, corpus_dir, trained, tmp_path):
    pattern = '[{"window": 2, "num_heads": 4}, {"rotary_ramp": [2, 9]}]'
    experiment = tiny_experiment(
        corpus_dir, {"model.pattern": json.loads(pattern), "train.steps": 1}
    )
    tformer.train(experiment, tmp_path / "run")
    again = f"--experiment={tmp_path}/run/config.json", f"--workdir={tmp_path}/run"
    assert "from step 1" in cli(*again, "--train.steps=2", f"--model.pattern={pattern}").err
    assert "model.pattern was" in cli(*again, '--model.pattern=[{"window": 3}]').err
    assert tformer.load(tmp_path / "run").config.pattern == experiment.model.pattern
    trials = run_process(
        [*LAUNCH, "sweep", "--print_trials", f"--vary=model.pattern={pattern},[]"], cwd=tmp_path
    ).stdout
    assert trials.count("window") == 1 and len(trials.splitlines()) == 2
    shutil.copytree(trained, tmp_path / "plain")
    assert "window" in tformer.report(tmp_path).text
