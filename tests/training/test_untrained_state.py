"""Buffers, a task's frozen weights, and weights that are scored in place of the trained ones."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tformer
from tests.helpers import assert_trees_close, random_params, rows_of, small_config, tiny_experiment
from tests.variants import by_numpy
from tformer.models.parameters import by_path
from tformer.runs.folder import RunFolder
from tformer.runs.probes import model_probe
from tformer.training.feeding import DeviceBatch
from tformer.training.job import make_job
from tformer.training.optimizers import optimizer_for
from tformer.training.step import Frozen, compile_step, init_state

IDS = np.arange(18).reshape(3, 6) * 5 % 23
IS_REAL = np.arange(6) < np.array([[6], [2], [5]])


def after_a_step(config, params, **settings):
    """The state after a step on `IDS`, under a loss that knows nothing of statistics."""

    def loss(params, batch, keys):
        how = {"segment_ids": batch["real"] * 1, "remat": train.remat}
        return 7 * (tformer.apply_model(params, config, batch["ids"], **how) ** 2).sum(), 1.0, {}

    train = tformer.TrainConfig(precision="float32", **settings)
    decaying = tformer.OptimizerConfig(name="adamw", weight_decay=1.0)
    optimizer = optimizer_for(tformer.Experiment(optimizer=decaying))
    state, fed = init_state(params, optimizer, train), DeviceBatch({"ids": IDS, "real": IS_REAL}, 3)
    step = compile_step(loss, optimizer, train, model=config)
    return step(state, Frozen(), fed, jax.random.key(0), 1, 0.1)[0]


@pytest.mark.parametrize("settings", [{}, {"remat": True, "micro_batches": 2}])
def test_each_blocks_routing_bias_follows_its_own_load_on_the_real_tokens(settings):
    sizes = {"model.d_model": 16, "model.num_heads": 2, "model.d_ff": 8, "model.vocab_size": 23}
    sizes |= {"model.block": "sequential", "model.decoder_layers": 2}
    config = tformer.load_experiment("loss_free_experts", sizes).model
    params, choices = random_params(tformer.init_model, config), []
    for row, is_real in zip(IDS, IS_REAL, strict=True):
        by_numpy.logits(params, row[is_real], kept=(kept := {}))
        choices.append(np.reshape(kept["choices"], (2, -1)))
    loads = np.array([np.bincount(each, minlength=8) for each in np.hstack(choices)])
    state = after_a_step(config, params, **settings)
    old, new = (x["decoder"]["blocks"]["feed_forward"]["buffers"] for x in (params, state.params))
    assert_trees_close(new - old, 0.001 * np.sign(loads.mean(1, keepdims=True) - loads), 1e-6)
    assert not [path for path in by_path(state.optimizer) if "buffers" in path]


def test_statistics_are_means_over_all_applications_and_a_frozen_layer_keeps_its_buffers():
    def apply(params, config, x, call):
        call.add_statistic("where", call.positions + 10 * call.layer)
        return x * params["buffers"]["mean"]

    def update(params, config, statistics):
        return {"mean": statistics["where"] + config.d_ff}

    layers = [
        tformer.Layer("own", lambda *_: {"buffers": {"mean": jnp.ones(())}}, apply, update=update),
        tformer.Layer("twice", lambda *_: {}, lambda _, config, x, blocks, call: blocks(blocks(x))),
    ]
    traits = {"stack": "twice", "feed_forward": "own", "pattern": [{"d_ff": 100}, {"d_ff": 200}]}
    config = small_config(own_layers=layers, encoder_layers=0, decoder_layers=3, **traits)
    params = tformer.init_model(jax.random.key(0), config)
    state, mean = after_a_step(config, params, freeze=("decoder/2",)), IS_REAL.nonzero()[1].mean()
    found = state.params["decoder"]["blocks"]["feed_forward"]["buffers"]["mean"]
    assert_trees_close(found, np.array([100 + mean, 210 + mean, 1]), 1e-6)


def line(experiment, frozen=None):
    """A task that pulls `w` towards 3, or towards the mean of its frozen weights."""

    def loss(params, batch, keys, frozen=3.0):
        return (params["w"] - jnp.mean(frozen)) ** 2, 1, {}

    def evaluate(params, split, final):
        return {"loss": params["w"]}

    parts = lambda key: {"w": jnp.zeros(())}, lambda step: {"x": np.ones(1)}, loss, evaluate
    return tformer.Task(*parts, frozen=frozen)


def fitting(**code):
    optimizer = tformer.OptimizerConfig(learning_rate=0.1, warmup_steps=0, schedule="constant")
    train = tformer.TrainConfig(steps=6, log_every=1, select="last")
    return tformer.Experiment(**{"task": line} | code, optimizer=optimizer, train=train)


def test_frozen_weights_are_an_argument_of_the_step_and_outlive_it(tmp_path):
    teacher = jnp.linspace(4, 6, 10_000)
    experiment = fitting(task=lambda experiment: line(experiment, teacher))
    job = make_job(experiment, RunFolder(tmp_path))
    arguments = job.programs.shapes, Frozen(job.task.frozen), *job.inputs(1)
    assert len(job.programs.step.jitted.lower(*arguments).as_text()) < teacher.nbytes
    tformer.train(experiment, tmp_path / "run")
    assert rows_of(tmp_path / "run")[0]["loss"] == pytest.approx(25) and not teacher.is_deleted()


def test_a_schedule_free_optimizer_is_scored_at_its_average_and_resumes(tmp_path):
    experiment = fitting(make_optimizer=lambda _, rate: optax.contrib.schedule_free_sgd(rate))
    x = z = 0.0
    for t in range(1, 7):  # The method of Defazio et al. (2024), with β = 0.9.
        z -= 0.1 * 2 * (0.1 * z + 0.9 * x - 3)
        x += (z - x) / t
    tformer.train(tformer.load_experiment(experiment, {"train.steps": 3}), tmp_path)
    model = tformer.train(experiment, tmp_path)
    logged = rows_of(tmp_path, "valid")[-1]["loss"]
    assert [model.params["w"], model.results["valid"]["loss"], logged] == pytest.approx([x] * 3)


def test_eval_params_get_the_state_of_the_users_optimizer_and_change_no_step(tmp_path):
    momentum = {"make_optimizer": lambda _, rate: optax.sgd(rate, momentum=0.5)}
    model = tformer.train(
        fitting(**momentum, eval_params=lambda _, state: state[0].trace), tmp_path
    )
    w = trace = 0.0
    for _ in range(6):
        trace = 0.5 * trace + 2 * (w - 3)
        w -= 0.1 * trace
    assert model.params["w"] == model.results["valid"]["loss"] == pytest.approx(trace, rel=1e-5)
    wrong = dataclasses.replace(fitting(), eval_params=lambda params, state: params["w"])
    with pytest.raises(tformer.ConfigError, match="must return a tree like its params"):
        tformer.train(wrong, tmp_path / "wrong")


@pytest.mark.slow
def test_buffers_may_be_indices_which_no_check_or_norm_takes_for_weights(corpus_dir, tmp_path):
    def init(key, config):
        return {"buffers": 1000 + jax.random.permutation(key, config.d_model)}

    def shuffled(params, config, x, call):
        return x.at[..., params["buffers"] - 1000].get(mode="fill")

    own = {"model.own_layers": [tformer.Layer("own", init, shuffled)], "model.feed_forward": "own"}
    changes = own | {"model.encoder_layers": 0, "train.steps": 1, "train.eval_samples": 0}
    run = tformer.train(experiment := tiny_experiment(corpus_dir, changes), tmp_path)
    tformer.check_contract(experiment.model)
    assert rows_of(tmp_path, "train")[0]["parameter_norm"] < 1000
    assert np.isfinite(run.results["valid"]["loss"])
    assert None not in model_probe(experiment)
