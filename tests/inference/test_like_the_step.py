"""A model with `step_settings`, as validation during training uses it."""

import dataclasses
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import tformer
from tests.devices.test_lowering import WITH_CUDNN
from tests.helpers import random_model, random_params, small_config
from tformer.data.batches import Encoded
from tformer.devices.mesh import make_mesh
from tformer.devices.sharding import shardings
from tformer.inference import predicting
from tformer.inference.predicting import StepSettings, joined, predict
from tformer.tasks.objectives import objective_for

IDS = np.random.default_rng(0).integers(0, 3000, (100, 65))
ROWS = [Encoded(ids[:-1], ids[1:], []) for ids in IDS.tolist()]  # Each fills a row of 64.
FORWARD = predicting._outputs.jitted


def language_model(*step):
    config = small_config(vocab_size=3000, encoder_layers=0)
    params = random_params(tformer.init_model, config)
    return tformer.Model(params, config, None, step_settings=StepSettings(*step))


def plain_log_probs(model):
    logits = tformer.apply_model(model.params, model.config, IDS[:, :-1])
    log_probs = scipy.special.log_softmax(np.asarray(logits), -1)
    return np.take_along_axis(log_probs, IDS[:, 1:, None], -1).ravel()


def watched(function, *arguments, **keywords):
    """The function's result, the arguments of each forward pass, and the count of waits."""
    with (
        mock.patch.object(predicting, "_forward", wraps=predicting._forward) as forward,
        mock.patch.object(jax, "device_get", wraps=jax.device_get) as wait,
    ):
        result = function(*arguments, **keywords)
    return result, [call.args for call in forward.call_args_list], wait.call_count


@pytest.mark.parametrize("tokens, batches", [(64 * 40, [34] * 3), (10**6, [100])])
def test_batches_hold_the_steps_tokens_or_the_whole_text_and_the_host_waits_once(tokens, batches):
    model = language_model(jnp.float32, "tuned", tokens, 64)
    found, passes, waits = watched(predict, model, ROWS)
    assert [len(batch["tokens"]) for _, batch, *_ in passes] == batches and waits == 1
    np.testing.assert_allclose(joined(found).log_probs, plain_log_probs(model), atol=1e-4)


def test_bfloat16_gives_nearly_the_plain_loss_but_not_its_digits():
    model = language_model(jnp.bfloat16, "tuned", 10**6, 64)
    found, plain = joined(predict(model, ROWS)).log_probs, plain_log_probs(model)
    assert found.mean() == pytest.approx(plain.mean(), abs=2e-3)
    assert 1e-3 < abs(found - plain).max() < 0.1


def test_outputs_that_outgrow_their_memory_are_fetched_in_parts(monkeypatch):
    model = language_model(jnp.float32, "tuned", 64 * 40, 64)
    monkeypatch.setattr(predicting, "_OUTPUT_BYTES_AT_ONCE", 64 * 40 * 8)
    found, _, waits = watched(predict, model, ROWS)
    assert waits == 2
    np.testing.assert_allclose(joined(found).log_probs, plain_log_probs(model), atol=1e-4)


def traced(model, examples):
    """The first forward pass over the examples, traced and not run."""
    with (
        mock.patch.object(predicting, "_forward", side_effect=InterruptedError) as forward,
        pytest.raises(InterruptedError),
    ):
        predict(model, examples)
    return FORWARD.trace(*forward.call_args.args)


def test_a_batch_never_has_all_its_logits_at_once():
    program = traced(language_model(jnp.float32, "tuned", 10**6, 64), ROWS * 10).lower()
    of_all_logits = 1000 * 64 * 3000 * 4
    assert program.compile().memory_analysis().temp_size_in_bytes < of_all_logits / 8


@pytest.mark.parametrize(
    "kernel, platform, call", [("cudnn", "cuda", "__cudnn$"), ("splash", "tpu", "tpu_custom_call")]
)
def test_the_steps_kernel_is_lowered_but_not_for_rows_far_longer_than_its_own(
    kernel, platform, call
):
    def program(length):
        model = language_model(jnp.bfloat16, kernel, 4096, 200)
        with WITH_CUDNN:
            forward = traced(model, [Encoded([5] * length, [5] * length, [])] * 3)
            return forward.lower(lowering_platforms=(platform,)).as_text()

    assert call in program(9) and call in program(300) and call not in program(2000)


def on_a_mesh():
    model = language_model(jnp.float32, "tuned", 10**6, 64)
    mesh = make_mesh(tformer.MeshConfig(fsdp=2, tensor=2))
    params = jax.device_put(model.params, shardings(model.params, mesh))
    found, [arguments], _ = watched(predict, dataclasses.replace(model, params=params), ROWS[:99])
    np.testing.assert_allclose(joined(found).log_probs, plain_log_probs(model)[:-64], atol=1e-4)
    with jax.set_mesh(mesh):
        program = FORWARD.lower(*arguments).compile().as_text()
    shapes = re.findall(r"f32\[([\d,]+),(?:1500|3000)\]", program)
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


@pytest.mark.slow
def test_on_a_mesh_each_device_has_the_logits_of_a_chunk_of_its_own_rows(eight):
    assert 100 < eight.call(on_a_mesh) <= 1024


def test_a_sample_for_the_log_takes_one_wait_and_still_ends_at_a_stop_string(letters, caplog):
    model = random_model(letters, encoder_layers=0)
    [text] = model.generate(["the"], max_new_tokens=40)
    stop = max(set(text), key=text.index)
    model = dataclasses.replace(model, decode=tformer.DecodeConfig(stop=(stop,)))
    evaluate = objective_for(model.config).evaluate
    with caplog.at_level("INFO"):
        _, _, waits = watched(evaluate, model, [("the", " fox")], tformer.Experiment(), final=False)
    assert waits == 2  # The other is for the loss.
    assert text.index(stop) and f"'the' -> {text.partition(stop)[0]!r}" in caplog.text
