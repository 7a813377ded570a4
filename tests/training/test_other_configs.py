"""Trained weights under another config, and flags that no layer reads."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pytest

import tformer
from tests.helpers import record_of
from tformer.models.parameters import by_path
from tformer.training.launch import config_of

OWN = """
import dataclasses
import jax.numpy as jnp
import tformer

@dataclasses.dataclass
class Options:
    loops: int = 1
    idle: int = 0

def looped(params, config, x, blocks, call):
    for _ in range(config.options.loops):
        x = blocks(x)
    return x * params.get("scale", 1)

layers = [
    tformer.Layer("looped", lambda *_: {{}}, looped),
    tformer.Layer("scaled", lambda *_: {{"scale": jnp.full((), 0.5)}}, looped),
]
base = tformer.load_experiment({config!r}, {{"model.own_layers": layers}})
experiment = dataclasses.replace(base, options=Options())
"""


@pytest.fixture
def own(trained, tmp_path):
    (file := tmp_path / "own.py").write_text(OWN.format(config=f"{trained}/config.json"))
    return file


def test_a_command_runs_trained_weights_with_other_layers_and_options(trained, own, cli):
    flags = f"--checkpoint={trained}", f"--experiment={own}", "--model.stack=looped"
    result = cli("score", *flags, "--options.loops=2", stdin=b"ten\ttien\n")
    assert result.status == 0, result.err
    found = json.loads(result.out)
    plain, changes = tformer.load(trained), {"model.stack": "looped", "options.loops": 2}
    twice = tformer.load(trained, experiment=own, overrides=changes)
    deeper = jax.tree.map_with_path(
        lambda path, x: x.repeat(2, 0) if path[1].key == "blocks" else x, plain.params
    )
    config = dataclasses.replace(plain.config, encoder_layers=2, decoder_layers=2)
    [expected] = dataclasses.replace(plain, params=deeper, config=config).score(
        ["tien"], sources=["ten"]
    )
    assert found["log_prob"] == pytest.approx(expected.log_prob, rel=1e-4)
    assert twice.config.options.loops == 2 and plain.results and not twice.results


@pytest.mark.parametrize(
    "flag, message",
    [
        ("--model.d_ff=8", "weights do not fit this model.d_ff"),
        ("--model.bias=false", "would be dropped"),
        ("--model.stack=scaled", "adds decoder/variant/scale, which is untrained"),
        ("--model.dropout=0.5", "model.dropout would do nothing"),
        ("--model.rotary_stretch=2", "model.rotary_stretch would do nothing"),
        ("--options.loops=2", "options.loops would do nothing"),
    ],
)
def test_a_config_that_the_weights_cannot_take_is_refused(flag, message, trained, own, cli):
    result = cli("translate", f"--checkpoint={trained}", f"--experiment={own}", flag)
    assert result.status == 2 and message in result.err


def test_load_refuses_an_override_that_concerns_training(trained):
    with pytest.raises(tformer.ConfigError, match="train.steps would do nothing"):
        tformer.load(trained, overrides={"train.steps": 5})


@pytest.mark.slow
def test_beside_init_from_new_parameters_start_from_their_init(trained, own, cli, tmp_path):
    flags = [f"--experiment={own}", f"--train.init_from={trained}", "--train.steps=1"]
    flags += ["--model.stack=scaled", "--options.loops=2", "--model.norm_epsilon=0.01"]
    flags += ["--optimizer.learning_rate=1e-9", "--train.eval_samples=0"]
    result = cli(*flags, f"--workdir={tmp_path}/run")
    assert "start from their init: decoder/variant/scale, encoder/variant/scale" in result.err
    assert record_of(tmp_path / "run")["model"]["norm_epsilon"] == 0.01
    before = by_path(tformer.load(trained).params)
    for path, x in by_path(tformer.load(tmp_path / "run", experiment=own).params).items():
        np.testing.assert_allclose(x, before.get(path, 0.5), atol=1e-6)
    # A repeat keeps what was chosen, and a later run inherits the options that the layers read.
    repeat = config_of(tformer.load_experiment(tmp_path / "run/code/own.py"), tmp_path / "again")
    later = tformer.load_experiment(own, {"train.init_from": f"{tmp_path}/run"})
    for found in (repeat, config_of(later, tmp_path / "later")):
        assert (found["model"]["norm_epsilon"], found["options"]["loops"]) == (0.01, 2)


def mixing(params, config, x, call):
    return x * (config.options.gain if call.dropout_key is None else 1)


@functools.partial(jax.custom_vjp, nondiff_argnums=[1])
def with_scaled_gradient(x, scale):
    return x


with_scaled_gradient.defvjp(lambda x, scale: (x, None), lambda scale, _, x: (scale * x,))


def attending(params, config, query, key, value, call):
    query = with_scaled_gradient(query, config.options.slope)
    return tformer.attention(query, key, value, call.mask)


@pytest.mark.parametrize(
    "slot, name, value, is_read",
    [
        ("mixer", "model.qk_norm", True, False),
        ("mixer", "model.num_kv_heads", 2, False),
        ("mixer", "model.window", 4, False),
        ("mixer", "model.rotary_base", 500.0, False),
        ("mixer", "model.attention", "attending", False),
        ("mixer", "options.gain", 2.0, True),
        ("attention", "options.gain", 2.0, False),
        ("attention", "options.slope", 2.0, True),
        ("attention", "model.attention_dropout", 0.1, False),
        ("attention", "model.num_kv_heads", 4, True),
        ("attention", "model.window", 4, True),
        ("attention", "model.dropout", 0.3, True),
        (None, "model.max_positions", 9, False),
        (None, "model.rotary_base", 500.0, True),
    ],
)
@pytest.mark.slow
def test_a_flag_is_refused_unless_a_layer_reads_it(slot, name, value, is_read, tmp_path):
    plain = {"model.block": "sequential", "model.decoder_layers": 1}
    base = tformer.load_experiment("language_model", plain)
    layers = [tformer.Layer(each.__name__, lambda *_: {}, each) for each in (mixing, attending)]
    chosen = {slot: "mixing" if slot == "mixer" else "attending"} if slot else {}
    model = dataclasses.replace(
        base.model, own_layers=layers, options={"gain": 1.0, "slope": 1.0}, **chosen
    )
    experiment = tformer.load_experiment(dataclasses.replace(base, model=model), {name: value})
    if is_read:
        section, key = name.split(".")
        assert config_of(experiment, tmp_path)[section][key] == value
    else:
        with pytest.raises(tformer.ConfigError, match=f"{name} would do nothing"):
            config_of(experiment, tmp_path)
