import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from tformer import ConfigError, Experiment, Layer, ModelConfig
from tformer.config.experiment import flatten, override, specs
from tformer.config.fields import FieldValues
from tformer.config.loading import built_in_experiments, load_experiment
from tformer.config.record import from_record, to_record


def test_the_defaults_are_the_papers_base_model():
    model = ModelConfig()
    assert (model.d_model, model.d_ff, model.num_heads, model.dropout) == (512, 2048, 8, 0.1)
    assert (model.encoder_layers, model.decoder_layers) == (6, 6)
    assert (model.key_width, model.value_width, model.norm_placement) == (64, 64, "post")


def test_derived_fields_wait_for_all_overrides():
    assert dataclasses.replace(ModelConfig(), d_model=256).key_width == 32
    assert override(Experiment(), {"model.num_heads": 5, "model.d_model": 30}).model.key_width == 6


def test_numpy_numbers_become_json_values():
    model = ModelConfig(d_model=np.int64(64), dropout=np.float32(0.5))
    assert (type(model.d_model), type(model.dropout)) == (int, float)


@pytest.mark.parametrize(
    "name, value, message",
    [
        ("model.num_heads", 7, "num_heads=7 does not divide model.d_model=512"),
        ("model.d_model", 0, "model.d_model must be at least 1, not 0"),
        ("model.d_model", 64.0, "a whole number"),
        ("model.d_model", True, "a whole number"),
        ("model.d_model", None, "a whole number"),
        ("model.dropout", 1, "below 1"),
        ("optimizer.learning_rate", float("nan"), "a finite number"),
        ("optimizer.name", "rmsprop", "one of adam, adamw, muon"),
        ("optimizer.weight_decay", 0.1, "use adamw"),
        ("data.encoding", "hex", "data.encoding='hex' is unknown"),
        ("data.checksums", ["train.en"], "NAME=SHA256"),
        ("model.num_kv_heads", 3, "num_kv_heads=3 does not divide"),
        ("model.positions", "rope", "one of sinusoidal, learned, rotary, relative, alibi, none"),
        ("model.bias", "no", "true or false"),
        ("model.relative_distance", 16, "over half"),
        ("model.own_layers", [Layer("a", dict, dict)] * 2, "own_layers are named 'a'"),
        ("data.delimiter", "\\t", "one character"),
        ("decode.top_p", 0, "above 0"),
        ("model.dmodel", 8, "did you mean model.d_model"),
    ],
)
def test_an_impossible_value_is_refused_by_name(name, value, message):
    with pytest.raises(ConfigError, match=message):
        override(Experiment(), {name: value})


@pytest.mark.parametrize("name", built_in_experiments())
def test_an_experiment_survives_json(name):
    experiment = load_experiment(name)
    record = json.loads(json.dumps(to_record(experiment, 300)))
    assert hash(from_record(record, experiment, again=True)) == hash(experiment)
    assert from_record(record, experiment, again=True) == experiment
    assert from_record(record, experiment).model.vocab_size == 300


SPECS = specs(Experiment())


def values_of(spec):
    low = spec.bounds.get("at_least", spec.bounds.get("above", 0))
    high = spec.bounds.get("at_most", spec.bounds.get("below", 2**62))
    kinds = {int: st.integers(low, high), float: st.floats(low, high)}
    kinds[FieldValues] = st.sampled_from([{}, {"window": 3}, {"rotary_ramp": (1.0, 2.0)}])
    one = kinds.get(spec.kind, st.from_type(spec.kind))
    one = st.sampled_from(spec.choices) if spec.choices else one
    values = st.lists(one, max_size=2).map(tuple) if spec.many else one
    return values | st.none() if spec.optional else values


@given(st.data(), st.lists(st.sampled_from(list(SPECS)), min_size=1, max_size=4, unique=True))
def test_any_settings_survive_json(data, names):
    changes = {name: data.draw(values_of(SPECS[name])) for name in names}
    try:
        experiment = override(Experiment(), changes)
    except ConfigError:
        reject()
    record = json.loads(json.dumps(to_record(experiment), allow_nan=False))
    assert flatten(from_record(record, again=True)) == flatten(Experiment()) | changes


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.py", "x = 1", "must set `experiment"),
        ("a.py", "import tformer\ntformer.ModelConfig(width=3)", "line 2: TypeError.*width"),
        ("a.py", "x = (", "SyntaxError"),
        ("a.json", "{", "not valid JSON"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.json", '{"d_model": 8}', "no format_version"),
        ("a.json", '{"format_version": 99}', "upgrade tformer"),
        ("a.json", '{"format_version": 1, "modle": {}}', "'modle' is unknown"),
        ("a.json", '{"format_version": 1, "model": {"d_ff": -1}}', "a.json: model.d_ff"),
    ],
    ids=range(9),
)
def test_a_broken_experiment_file_is_explained(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_experiment(str(tmp_path / name))
