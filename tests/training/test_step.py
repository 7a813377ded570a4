import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tformer
from tests.helpers import assert_trees_close, normal, pair, random_params, small_config
from tformer import Experiment, OptimizerConfig, TrainConfig
from tformer.config.schedules import learning_rate_at
from tformer.data.batches import lay_out
from tformer.tasks.loss import token_loss
from tformer.training.feeding import DeviceBatch
from tformer.training.optimizers import optimizer_for
from tformer.training.step import Frozen, compile_step, init_state, mean_gradient

CONFIG = small_config(encoder_layers=1, decoder_layers=1, attention_dropout=0.1)
PARAMS = random_params(tformer.init_model, CONFIG)
LOSS = token_loss(CONFIG, 0.1, jnp.float32, "tuned")
ROWS = [[([3, 2], [4, 2])], [([5, 6, 2], [*range(3, 12), 2])], [([7, 2], [8, 2]), ([9, 2], [3, 2])]]
ROWS = [[pair(*each) for each in row] for row in ROWS]
KEY = jax.random.key(0)


def test_micro_batches_of_unequal_tokens_give_the_joined_batchs_gradient_with_dropout_on():
    run = jax.jit(functools.partial(mean_gradient, LOSS), static_argnums=3)
    joined, in_two = (run(PARAMS, lay_out(ROWS, 3, (4, 10)), KEY, parts) for parts in (1, 2))
    assert joined[0]["weight"] == 16
    assert_trees_close(in_two, joined, 1e-5)


def test_more_padding_leaves_the_smoothed_loss_alone():
    tight, padded = (lay_out(ROWS, 3 + extra, (4 + extra, 10 + extra)) for extra in (0, 5))
    assert_trees_close(
        jax.jit(LOSS)(PARAMS, padded, None), jax.jit(LOSS)(PARAMS, tight, None), 1e-5
    )


def test_an_end_token_with_the_paddings_id_counts():
    total, weight, _ = jax.jit(LOSS)(PARAMS, lay_out([[pair([3, 0], [4, 0])]], 3, (4, 10)), None)
    logits = jax.jit(tformer.apply_model, static_argnums=1)(PARAMS, CONFIG, [1, 4], [3, 0])
    labels = optax.smooth_labels(jax.nn.one_hot(jnp.array([4, 0]), 23), 0.1)
    assert weight == 2
    assert_trees_close(total, optax.softmax_cross_entropy(logits, labels).sum(), 1e-5)


def quadratic(params, batch, keys):
    return jnp.sum(batch["weight"] * params["kernel"] ** 2), batch["weight"].sum(), {}


def test_a_batch_with_nothing_to_predict_has_a_finite_loss():
    result = mean_gradient(quadratic, {"kernel": jnp.ones(2)}, {"weight": jnp.zeros(2)}, KEY, 1)
    assert_trees_close(result, ({"loss": 0, "weight": 0}, {"kernel": np.zeros(2)}), 0)


@pytest.mark.parametrize("parts", [1, 2, 3, 7, 9])
def test_a_loss_that_counts_its_rows_and_its_metrics_survive_any_micro_batches(parts):
    def loss(params, batch, keys):
        return jnp.sum(batch["x"] * params["w"]), len(batch["x"]), {"big": (batch["x"] > 4).sum()}

    found = mean_gradient(loss, {"w": jnp.float32(2)}, {"x": jnp.arange(7.0)}, KEY, parts)
    assert_trees_close(found, ({"loss": 6, "weight": 7, "big": 2 / 7}, {"w": 3}), 1e-6)


def test_the_average_is_the_decay_weighted_mean_and_the_norms_are_right():
    optimizer, train = optimizer_for(Experiment()), TrainConfig(average_decay=0.8)
    state, history = init_state({"kernel": jnp.array([3.0, 4.0])}, optimizer, train), []
    step = compile_step(quadratic, optimizer, train)
    for number in range(1, 6):
        before, old = np.array(state.params["kernel"]), state
        state, metrics = step(
            state, Frozen(), DeviceBatch({"weight": np.ones(2)}, 2), KEY, number, 0.1
        )
        history.append(np.array(state.params["kernel"]))
        assert old.params["kernel"].is_deleted()
        assert float(metrics["gradient_norm"]) == pytest.approx(np.linalg.norm(before))
        assert float(metrics["parameter_norm"]) == pytest.approx(np.linalg.norm(history[-1]))
    expected = np.average(history, 0, 0.8 ** np.arange(5)[::-1])
    assert_trees_close(state.average["kernel"], expected, 1e-6)


def test_the_default_schedule_is_the_papers_formula():
    config = OptimizerConfig(learning_rate=(512 * 4000) ** -0.5)
    for step in (1, 100, 4000, 4001, 100_000):
        expected = 512**-0.5 * min(step**-0.5, step * 4000**-1.5)
        assert learning_rate_at(config, step, 100_000) == pytest.approx(expected)
    assert OptimizerConfig().learning_rate == pytest.approx(config.learning_rate, rel=0.01)


@pytest.mark.parametrize("warmup", [0, 5])
def test_cosine_and_linear_decay_match_optax(warmup):
    decays = {
        "cosine": optax.cosine_decay_schedule(2.0, 21 - warmup),
        "linear": optax.linear_schedule(2.0, 0.0, 21 - warmup),
    }
    for name, decay in decays.items():
        config = OptimizerConfig(learning_rate=2.0, schedule=name, warmup_steps=warmup)
        for step in range(1, 21):
            expected = 2 * step / warmup if step <= warmup else float(decay(step - warmup))
            assert learning_rate_at(config, step, 20) == pytest.approx(expected, abs=1e-6)


def test_adamw_clips_first_and_spares_biases():
    config = OptimizerConfig(name="adamw", weight_decay=0.1, clip_norm=1.0)
    params = {"kernel": normal(0, 2, 3), "bias": normal(1, 2, 3)}
    optimizer = optimizer_for(Experiment(optimizer=config))(0.5)
    state, mean, square = optimizer.init(params), 0, 0
    for step, size in enumerate((10.0, 0.01), 1):
        gradient = size * normal(step, 2, 2, 3)
        updates, state = optimizer.update(dict(zip(params, gradient, strict=True)), state, params)
        gradient = gradient / max(1, np.linalg.norm(gradient))
        mean, square = 0.9 * mean + 0.1 * gradient, 0.98 * square + 0.02 * gradient**2
        adam = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.98**step)) + 1e-9)
        expected = {"kernel": -0.5 * (adam[0] + 0.1 * params["kernel"]), "bias": -0.5 * adam[1]}
        assert_trees_close(updates, expected, 1e-5)


def test_muon_orthogonalises_each_layers_matrix_and_leaves_embeddings_to_adam():
    gradient = {"kernel": normal(0, 3, 8, 32), "tokens": normal(1, 9, 8), "bias": normal(2, 3, 8)}
    gradient["kernel"][1] *= 100
    config = dataclasses.replace(OptimizerConfig(), name="muon")
    optimizer = optimizer_for(Experiment(optimizer=config))(1.0)
    updates, _ = jax.jit(optimizer.update)(gradient, optimizer.init(gradient), gradient)
    singular = np.linalg.svd(updates["kernel"], compute_uv=False) / (0.2 * 32**0.5)
    assert singular.min() > 0.6 and singular.max() < 1.25
    assert (np.sum(np.asarray(updates["kernel"]) * gradient["kernel"], (1, 2)) < 0).all()
    for name in ("tokens", "bias"):  # Adam's first update is the gradient's sign, times a constant.
        ratio = np.asarray(updates[name]) / np.sign(gradient[name])
        assert ratio.max() < 0 and np.ptp(ratio) < 1e-4
