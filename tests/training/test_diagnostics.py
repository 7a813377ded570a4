import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tformer
from tests.helpers import rows_of, tiny_experiment
from tests.training import toy as toy_task
from tests.training.toy import toy
from tformer.tasks import activations
from tformer.training import job

SMALL = {"model.dropout": 0, "train.steps": 2, "train.eval_samples": 0, "data.test": ""}
SMALL |= {"model.decoder_layers": 3, "decode.max_new_tokens": 1, "decode.beam_size": 1}
SMALL |= {"model.pattern": [{}, {"feed_forward": "gated"}], "train.average_decay": 0}


@pytest.mark.slow
def test_diagnostics_equal_capture_and_grad_and_change_no_loss(corpus_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(activations, "_WEIGHTS_AT_ONCE", 4 * 24**2)  # Ten rows go in three parts.
    plain = tiny_experiment(corpus_dir, SMALL | {"train.checkpoint_every": 1})
    tformer.train(plain, tmp_path / "off")
    tformer.train(tformer.load_experiment(plain, {"train.diagnostics": True}), tmp_path / "on")
    off, (_, row) = rows_of(tmp_path / "off"), rows_of(tmp_path / "on")
    assert off[1].items() < row.items() and not any("/" in name for name in off[1])

    before, after = (tformer.load(tmp_path / "on", step=step) for step in (1, 2))
    batch = (task := tformer.text_task(plain)).batch(2)
    gradient = jax.jit(jax.grad(lambda x: task.loss(x, batch, None)[0] / batch["weights"].sum()))(
        before.params
    )
    update = jax.tree.map(jnp.subtract, after.params, before.params)
    expected = {}
    for name, tree in (("gradient_norm", gradient), ("update_norm", update)):
        expected[f"{name}/embedding"] = optax.tree.norm(tree["embedding"])
        expected[f"{name}/encoder/0"] = optax.tree.norm(tree["encoder"])
        blocks = dict(tree["decoder"]["blocks"])
        kinds = blocks.pop("feed_forward")
        for layer, (kind, at) in enumerate([("dense", 0), ("gated", 0), ("dense", 1)]):
            own = (
                jax.tree.map(lambda x, i=layer: x[i], blocks),
                jax.tree.map(lambda x, i=at: x[i], kinds[kind]),
            )
            expected[f"{name}/decoder/{layer}"] = optax.tree.norm(own)

    ids = {name: batch[name] for name in ("segment_ids", "source_segment_ids")}
    forward = jax.jit(tformer.capture(tformer.apply_model), static_argnums=1)
    _, seen = forward(before.params, before.config, batch["tokens"], batch["source"], **ids)
    sides = {"decoder": batch["segment_ids"], "encoder": batch["source_segment_ids"]}
    for name, x in jax.device_get(seen).items():
        layer, _, kind = name.rpartition("/")
        own = sides.get(name.partition("/")[0])
        if kind in ("input", "output") and not layer.endswith(("attention", "forward")):
            expected[f"activation_rms/{layer if '/' in layer else name}"] = np.sqrt(
                np.mean(x[own > 0] ** 2)
            )
        if kind == "weights":
            keys = sides["encoder"] if "cross" in name else own
            allowed = (own[:, :, None] == keys[:, None]) & (own[:, :, None] > 0)
            allowed = np.tril(allowed) if "decoder" in name and "self" in name else allowed
            entropy = -(x * np.log(np.where(x > 0, x, 1))).sum(-1).mean(1)
            expected[f"attention_entropy/{layer}"] = entropy[own > 0].mean()
            expected[f"largest_score/{layer}"] = seen[f"{layer}/scores"].max(1)[allowed].max()
    found = {name: x for name, x in row.items() if "/" in name}
    assert found == pytest.approx({name: float(x) for name, x in expected.items()}, rel=2e-3)


def test_they_are_computed_only_at_steps_that_log_and_never_when_off(tmp_path, monkeypatch):
    steps, real = [], job.diagnose

    def counted(*arguments, by_layer):
        jax.debug.callback(lambda step: steps.append(int(step)), arguments[7])
        return real(*arguments, by_layer=by_layer)

    monkeypatch.setattr(job, "diagnose", counted)
    for is_on in (False, True):
        flags = {"train.diagnostics": is_on, "train.log_every": 8, "train.freeze": ["embedding"]}
        tformer.train(toy(flags), tmp_path / str(is_on))
        assert steps == [8, 16, 20] * is_on
    for off, on in zip(rows_of(tmp_path / "False"), rows_of(tmp_path / "True"), strict=True):
        layers = [on[f"gradient_norm/decoder/{layer}"] for layer in (0, 1)]
        assert off.items() < on.items() and on["update_norm/embedding"] == 0
        assert np.linalg.norm(layers) == pytest.approx(off["gradient_norm"], rel=1e-5)


def test_own_values_join_the_rows_and_one_that_is_not_finite_is_left_out(tmp_path):
    def measure(params, gradient, update, batch):
        after = optax.tree.norm(optax.apply_updates(params, update))
        return {
            "slope": optax.tree.norm(gradient),
            "after": after,
            "x": batch["x"][0, 0],
            "no": jnp.nan,
        }

    tformer.train(experiment := toy({"train.steps": 3}, measure=measure), tmp_path)
    for row in rows_of(tmp_path):
        x = toy_task.task(experiment).batch(row["step"])["x"][0, 0]
        expected = row["gradient_norm"], row["parameter_norm"], x
        assert (row["slope"], row["after"], row["x"]) == pytest.approx(expected, rel=1e-5)
        assert "no" not in row
    for values in ({"loss": 1}, {"x": None}, {"x": "a"}, {"x": jnp.ones(2)}, None):
        with pytest.raises(tformer.ConfigError, match="measure must return a dict of scalars"):
            tformer.train(toy(measure=lambda *_, found=values: found), tmp_path / "other")


def test_the_terminal_puts_the_loss_first_and_lists_the_layers(tmp_path):
    tformer.train(toy({"train.steps": 1, "train.diagnostics": True}), tmp_path)
    log = (tmp_path / "log.txt").read_text()
    assert (
        "train 1/1: loss " in log and "  gradient_norm: embedding " in log and ", decoder [" in log
    )


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.slow
def test_the_error_names_the_first_layer_that_is_not_finite(corpus_dir, tmp_path, backward):
    """The layer breaks in block 1 once its parameter has grown, between two steps that log."""

    def apply(params, config, x, call):
        call.add_loss("growth", -params["scale"])
        breaks = (call.layer == 1) & (abs(params["scale"] - 0.005) < 0.0005)
        if backward:  # The root of 0 is finite, and its slope is not.
            return x + jnp.sqrt(jnp.where(breaks, 0, 1) * params["scale"] ** 2 + 1e-6 * ~breaks)
        return x + jnp.where(breaks, jnp.nan, 0)

    layer = tformer.Layer("brittle", lambda key, config: {"scale": jnp.zeros(())}, apply)
    flags = {"model.pattern": [], "model.own_layers": [layer], "model.feed_forward": "brittle"}
    flags |= {"train.steps": 10, "train.log_every": 10, "train.checkpoint_every": 3}
    experiment = tiny_experiment(corpus_dir, SMALL | flags)
    model = dataclasses.replace(experiment.model, encoder_layers=0)
    experiment = dataclasses.replace(
        experiment, model=model, data=dataclasses.replace(experiment.data, source="")
    )
    quantity = "gradient_norm" if backward else "activation_rms"
    with pytest.raises(
        tformer.RunError, match=f"step 6 .*not finite is decoder/1, in its {quantity}"
    ):
        tformer.train(experiment, tmp_path)
