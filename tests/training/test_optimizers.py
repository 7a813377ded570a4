"""An optimizer of the user's own, and parameters in other containers than dicts."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import tformer
from tests.helpers import assert_trees_close, normal, record_of, rows_of

Linear = collections.namedtuple("Linear", "bias kernel")
CONTAINERS = {
    "nnx": lambda bias, kernel: nnx.State({"bias": nnx.Param(bias), "kernel": nnx.Param(kernel)}),
    "named tuple": Linear,
    "integer keys": lambda bias, kernel: {"bias": {0: bias}, "kernel": {10: kernel}},
    "tuples": lambda bias, kernel: {"bias": (bias,), "kernel": [kernel]},
}


def experiment_in(container=lambda bias, kernel: {"bias": bias, "kernel": kernel}, **fields):
    def task(experiment):
        def loss(params, batch, keys):
            bias, kernel = jax.tree.leaves(params)
            return ((batch["x"] @ kernel + bias[None] - 1) ** 2).sum(), 8, {}

        return tformer.Task(
            lambda key: {"layer": container(jnp.ones(2), jnp.asarray(normal(0, 3, 2)))},
            lambda step: {"x": normal(step, 8, 3)},
            loss,
            lambda params, split, final: {"loss": loss(params, {"x": normal(0, 8, 3)}, None)[0]},
        )

    optimizer = tformer.OptimizerConfig(
        name="muon", learning_rate=0.1, weight_decay=0.5, warmup_steps=2, schedule="linear"
    )
    train = tformer.TrainConfig(steps=5, log_every=1)
    return tformer.Experiment(task=task, optimizer=optimizer, train=train, **fields)


@pytest.fixture(scope="module")
def in_dicts(tmp_path_factory):
    return tformer.train(experiment_in(), tmp_path_factory.mktemp("dicts")).params


@pytest.mark.parametrize("name", CONTAINERS)
def test_any_container_trains_as_a_dict_does_and_comes_back_as_it_went_in(in_dicts, tmp_path, name):
    experiment = experiment_in(CONTAINERS[name])
    given = jax.tree.structure(experiment.task(experiment).init(None))
    params = tformer.train(experiment, tmp_path).params
    assert_trees_close(jax.tree.leaves(params), jax.tree.leaves(in_dicts), 1e-6)
    assert jax.tree.structure(params) == given
    assert jax.tree.structure(tformer.load(tmp_path, experiment=experiment).params) == given
    if name in ("nnx", "named tuple"):
        with pytest.raises(tformer.ConfigError, match="its own task"):
            tformer.load(tmp_path)
    else:
        assert jax.tree.structure(tformer.load(tmp_path).params) == given


@pytest.mark.parametrize(
    "make",
    [
        lambda rate: optax.inject_hyperparams(optax.adam)(rate),
        lambda rate: optax.MultiSteps(optax.inject_hyperparams(optax.adam)(rate), 1),
    ],
    ids=["alone", "wrapped"],
)
def test_injected_hyperparameters_follow_the_schedule_and_the_record_says_so(tmp_path, make):
    experiment = experiment_in(make_optimizer=lambda experiment, rate: make(rate))
    found = tformer.train(experiment, tmp_path).params
    rates = jnp.array([row["learning_rate"] for row in rows_of(tmp_path)])
    task, adam = experiment.task(experiment), optax.adam(lambda count: rates[count])
    state = adam.init(params := task.init(None))
    for step in range(1, 6):
        gradient = jax.grad(lambda x, at=step: task.loss(x, task.batch(at), None)[0] / 8)(params)
        updates, state = adam.update(gradient, state)
        params = optax.apply_updates(params, updates)
    assert_trees_close(found, params, 1e-5)
    assert record_of(tmp_path)["optimizer"]["name"] == "own"


def test_an_optimizer_that_keeps_its_rate_in_its_state_learns(tmp_path):
    experiment = experiment_in(make_optimizer=lambda experiment, rate: optax.rprop(rate))
    start = experiment.task(experiment).init(None)["layer"]["kernel"]
    found = tformer.train(experiment, tmp_path).params["layer"]["kernel"]
    assert np.abs(found - start).mean() > 0.1


def test_muon_leaves_the_matrices_outside_the_blocks_to_nadam():
    head, gradient = {"kernel": normal(0, 4, 6)}, normal(1, 4, 6)
    params = {"classifier": head, "pooler": head, "embedding": {"transform": head}, "encoder": head}
    experiment = tformer.Experiment(optimizer=tformer.OptimizerConfig(name="muon"))
    optimizer = tformer.built_in_optimizer(experiment, 1.0)
    found, _ = jax.jit(optimizer.update)(
        jax.tree.map(lambda _: gradient, params), optimizer.init(params), params
    )
    nadam = optax.nadam(1.0, 0.9, 0.98, 1e-9)
    expected, _ = nadam.update(gradient, nadam.init(gradient))
    assert not np.allclose(found.pop("encoder")["kernel"], expected, atol=0.1)
    assert_trees_close(jax.tree.leaves(found), [expected] * 3, 1e-5)
