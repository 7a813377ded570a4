"""Each optimizer and schedule against optax or a formula, over 20 steps."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import tformer
from tests.helpers import assert_trees_close, normal, record_of, rows_of
from tests.training.toy import toy
from tformer import ConfigError, OptimizerConfig
from tformer.config.schedules import learning_rate_at
from tformer.training import step as step_module
from tformer.training.optimizers import optimizer_for

AXES = optax.contrib.MuonDimensionNumbers(-2, -1)
# optax's optimizer, and µP's factors for a matrix and a vector at four times the width.
REFERENCES = {
    "adam": (lambda rate: optax.adam(rate, 0.9, 0.98, 1e-9), 1 / 4, 1),
    "adamw": (lambda rate: optax.adam(rate, 0.9, 0.98, 1e-9), 1 / 4, 1),
    "sgd": (lambda rate: optax.sgd(rate, 0.8), 1, 4),
    "lion": (lambda rate: optax.lion(rate, 0.9, 0.98, weight_decay=0), 1 / 4, 1),
    "adafactor": (optax.adafactor, 1 / 2, 1),
    "muon": (
        lambda rate: optax.contrib.muon(
            rate,
            beta=0.8,
            eps=1e-9,
            adam_b2=0.98,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=lambda x: {k: AXES if k == "kernel" else None for k in x},
        ),
        1 / 2,
        1,
    ),
}


@pytest.mark.parametrize("mup", [False, True])
@pytest.mark.parametrize("name", REFERENCES)
def test_an_optimizer_equals_optax_with_rate_scales_and_under_mup(name, mup):
    decay, (make, of_matrices, of_vectors) = 0.1 * (name != "adam"), REFERENCES[name]
    config = OptimizerConfig(
        name=name, momentum=0.8, weight_decay=decay, rate_scales=("*=0.5", "tokens=3")
    )
    model = tformer.ModelConfig(d_model=128, mup_base_width=32 if mup else None)
    optimizer = optimizer_for(tformer.Experiment(optimizer=config, model=model))
    shapes = {"kernel": (2, 130, 128), "tokens": (5, 128), "bias": (2, 128)}
    ours = theirs = {key: normal(0, *shape) for key, shape in shapes.items()}
    reference, rates = make(lambda count: 0.01 / (count + 1)), 0.01 / np.arange(1, 21)
    state, their_state = optimizer().init(ours), reference.init(theirs)
    update, their_update = (
        jax.jit(lambda rate, *x: optimizer(rate).update(*x)),
        jax.jit(reference.update),
    )
    for step, rate in enumerate(rates, 1):
        gradient = {key: normal(step, *shape) for key, shape in shapes.items()}
        updates, state = update(rate, gradient, state, ours)
        ours = optax.apply_updates(ours, updates)
        updates, their_state = their_update(gradient, their_state, theirs)
        for key, scale in {"kernel": 0.5, "tokens": 3, "bias": 0.5}.items():
            narrowing = (of_matrices if key == "kernel" else of_vectors) if mup else 1
            decayed = rate * decay * theirs[key] * (key != "bias")
            theirs = theirs | {key: theirs[key] + scale * (narrowing * updates[key] - decayed)}
    assert_trees_close(ours, theirs, 2e-6)


@pytest.mark.parametrize("floor", [0, 0.3])
@pytest.mark.parametrize("name", ["cosine", "linear", "wsd", "inverse_sqrt"])
def test_a_schedule_equals_optax_with_and_without_a_floor(name, floor):
    after_warmup = {
        "cosine": optax.cosine_decay_schedule(2.0, 20, alpha=floor),
        "linear": optax.linear_schedule(2.0, 2 * floor, 20),
        "wsd": optax.linear_schedule(2.0, 2 * floor, 7, transition_begin=13),
        "inverse_sqrt": lambda count: 2 * max(floor, (count + 1) ** -0.5),
    }
    config = OptimizerConfig(
        learning_rate=2, schedule=name, warmup_steps=1, decay_steps=6, decay_floor=floor
    )
    found = [learning_rate_at(config, step, 20) for step in range(1, 21)]
    assert found == pytest.approx([float(after_warmup[name](x)) for x in range(20)], abs=1e-6)


def test_wsd_decays_over_the_last_fifth_by_default():
    config = OptimizerConfig(learning_rate=5, schedule="wsd", warmup_steps=2)
    found = [learning_rate_at(config, step, 20) for step in range(1, 21)]
    assert found == pytest.approx([2.5, *[5] * 15, 4, 3, 2, 1])


def test_an_own_schedule_is_used_logged_and_recorded(tmp_path):
    def schedule(experiment, step):
        return experiment.optimizer.learning_rate * (step == 2)

    tformer.train(toy({"train.steps": 3}, schedule=schedule), tmp_path)
    rows, record = rows_of(tmp_path), record_of(tmp_path)
    assert [row["learning_rate"] for row in rows] == [0, 0.05, 0]
    assert rows[0]["parameter_norm"] != rows[1]["parameter_norm"] == rows[2]["parameter_norm"]
    assert record["optimizer"]["schedule"] == "own" and "schedule" in record["own_code"]
    with pytest.raises(tformer.RunError, match="in its schedule"):
        tformer.train(toy({"train.steps": 4}, schedule=lambda experiment, step: 0.1), tmp_path)


@pytest.mark.parametrize("rate", [-1, float("nan"), None, np.ones(2)])
def test_a_schedule_must_return_a_rate(tmp_path, rate):
    with pytest.raises(ConfigError, match="must return a rate of 0 or more, and at step 1"):
        tformer.train(toy(schedule=lambda experiment, step: rate), tmp_path)


def test_a_wrapped_optimizer_keeps_the_config_and_its_rate_scales(tmp_path):
    def halved(experiment, rate):
        return optax.chain(tformer.built_in_optimizer(experiment, rate), optax.scale(0.5))

    flags = {"optimizer.name": "lion", "optimizer.weight_decay": 0.2, "train.steps": 4}
    own = toy(flags | {"optimizer.rate_scales": {"embedding": 6}}, make_optimizer=halved)
    same = toy(flags | {"optimizer.rate_scales": ["decoder=0.5", "embedding=3"]})
    assert_trees_close(
        *(tformer.train(x, tmp_path / str(x is own)).params for x in (own, same)), 1e-6
    )


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"optimizer.rate_scales": ["embeddings=2"]}, "embeddings fits no .*mean embedding\\?"),
        ({"optimizer.rate_scales": ["feed_forward=2"]}, "did you mean \\*/feed_forward\\?"),
        ({"optimizer.rate_scales": ["embedding=2"], "train.freeze": ["embedding"]}, "is trained"),
        ({"optimizer.rate_scales": ["embedding"]}, "must hold PATH=FACTOR"),
        ({"optimizer.rate_scales": ["embedding=-1"]}, "must hold PATH=FACTOR"),
        ({"optimizer.decay_steps": 5}, "because optimizer.schedule=constant does not read it"),
        ({"optimizer.momentum": 0.5}, "because optimizer.name=adam does not read it"),
        ({"optimizer.name": "sgd", "optimizer.beta1": 0.5}, "optimizer.beta1 would do nothing"),
        ({"optimizer.schedule": "wsd", "optimizer.decay_steps": 19}, "do not fit in the run's 20"),
        ({"train.tokens": 80, "train.epochs": 2}, "both say how long"),
        ({"train.epochs": 2}, "needs a task with rows_per_epoch"),
        ({"train.branch_steps": 2}, "needs a --train.branch_from"),
    ],
)
def test_a_setting_that_cannot_act_is_refused_before_a_folder_exists(tmp_path, flags, message):
    with pytest.raises(ConfigError, match=message):
        tformer.train(toy(flags), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_steps_are_refused_beside_a_budget_that_the_experiment_has(tmp_path):
    experiment = dataclasses.replace(toy(), train=tformer.TrainConfig(tokens=80))
    with pytest.raises(ConfigError, match="clear it with --train.tokens="):
        tformer.train(tformer.load_experiment(experiment, {"train.steps": 3}), tmp_path)


def test_a_budget_of_tokens_gives_each_batch_size_its_steps_and_can_be_raised(tmp_path):
    sizes = tformer.grid_sweep({"train.batch_tokens": [4, 16]})
    for tokens, steps in ((48, [3, 12]), (70, [5, 18])):
        tformer.sweep(toy({"train.tokens": tokens}), tmp_path, sizes)
        runs = sorted((tmp_path / "trials").iterdir())
        assert (
            [len(rows_of(x)) for x in runs]
            == steps
            == [record_of(x)["train"]["steps"] for x in runs]
        )


@pytest.mark.parametrize("together", [1, 4])
def test_trials_with_other_scales_and_schedules_share_a_step(tmp_path, monkeypatch, together):
    traces, real = [], step_module.step_gradient
    monkeypatch.setattr(step_module, "step_gradient", lambda *x: traces.append(1) or real(*x))
    scales = [(), ("embedding=10", "*/bias=0")]
    trials = tformer.grid_sweep(
        {"optimizer.rate_scales": scales, "optimizer.schedule": ["wsd", "cosine"]}
    )
    flags = {"optimizer.decay_steps": 3, "train.steps": 6}
    table = tformer.sweep(toy(flags), tmp_path / "sweep", trials, together=together)
    assert len(traces) == (1 if together == 1 else 2)  # The probes take the step without vmap.
    assert len({row["valid.loss"] for row in table.rows}) == 4
    alone = tformer.train(toy(flags | trials[2]), tmp_path / "alone").results["valid"]["loss"]
    assert min(abs(row["valid.loss"] - alone) for row in table.rows) <= 1e-5 * (together > 1)


def test_a_stable_trial_goes_on_and_a_decayed_one_does_not(tmp_path):
    def stop(row):
        if row["step"] == 10:
            raise KeyError

    wsd = {"optimizer.schedule": "wsd", "optimizer.decay_steps": 4}
    tformer.sweep(toy(wsd, on_metrics=stop), tmp_path, [{}])
    tformer.sweep(toy(wsd | {"train.steps": 22}), tmp_path, [{}])
    tformer.train(toy(wsd | {"train.steps": 22}), tmp_path / "whole")
    assert rows_of(tmp_path / "trials" / "base") == rows_of(tmp_path / "whole")
    assert len(tformer.report(tmp_path).rows) == 1
    with pytest.raises(tformer.RunError, match="has decayed its rate over train.steps=22"):
        tformer.sweep(toy(wsd | {"train.steps": 30}), tmp_path, [{}])
