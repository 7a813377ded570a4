"""Stop strings, n-best lists, several samples, ensembles and bfloat16 weights."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import tformer
from tests.helpers import MODERN, assert_trees_close, random_model, random_params
from tests.interop.theirs import open_theirs, write_folder
from tformer.inference.generating import until_stop

LINES = ["seventy-three", "two hundred and five"]


@pytest.fixture(scope="module")
def writer(letters):
    model = random_model(letters, encoder_layers=0, decoder_layers=1, **MODERN)
    model.params["embedding"]["output"][:260] *= 0.01  # Keeps the output to whole characters.
    model.params["embedding"]["output"][260:] *= 3
    return dataclasses.replace(model, decode=tformer.DecodeConfig(beam_size=1, max_new_tokens=12))


def test_a_stream_holds_back_what_may_start_a_stop_string():
    assert [*until_stop(["a", "b<", "e", "x<e", "nd>c"], ["<end>"])] == ["a", "b", "<ex"]
    assert "".join(until_stop(["a<", "e"], ["<end>"])) == "a<e"


def test_a_text_ends_before_its_first_stop_string_which_may_span_tokens(writer):
    prompts = ["ab", "a longer one"]
    whole = writer.generate(prompts)
    stops = [whole[0][5:7], whole[1][8:11], "never"]
    expected = [text[: min(text.index(x) for x in stops if x in text)] for text in whole]
    assert writer.generate(prompts, stop=stops) == expected
    assert "".join(writer.stream("ab", stop=stops)) == expected[0]


def test_samples_differ_and_each_has_its_own_log_probability(writer):
    [samples] = writer.generate(["ab"], num_outputs=3, temperature=0.3, max_new_tokens=4)
    texts = [each.text for each in samples]
    assert len({*texts}) > 1 and texts[:1] == writer.generate(
        ["ab"], temperature=0.3, max_new_tokens=4
    )
    expected = [each.log_prob for each in writer.score(texts, sources=["ab"] * 3)]
    np.testing.assert_allclose([each.score for each in samples], expected, atol=0.05)
    with pytest.raises(tformer.ConfigError, match="more than decode.beam_size=1"):
        writer.generate(["ab"], num_outputs=3)


def test_an_ensemble_has_the_mean_of_its_members_probabilities(writer, tmp_path):
    config = dataclasses.replace(writer.config, d_model=8)
    other = tformer.Model(random_params(tformer.init_model, config), config, writer.tokenizer)
    for name, model in {"a": writer, "b": other}.items():
        tformer.export(model, tmp_path / name)
    both = tformer.load(tmp_path / "a", ensemble=[tmp_path / "b"])
    each = [np.exp(model.score(["a cat"])[0].token_log_probs) for model in (writer, other)]
    np.testing.assert_allclose(
        np.exp(both.score(["a cat"])[0].token_log_probs), np.mean(each, 0), 1e-3
    )
    text = "ab"
    for _ in range(4):
        text += both.next_tokens([text], top=1)[0][0].token
    assert both.generate(["ab"], max_new_tokens=4) == [text[2:]]
    with pytest.raises(tformer.InputError, match="an ensemble cannot be exported"):
        tformer.export(both, tmp_path / "c")


@pytest.mark.slow
def test_an_ensemble_of_a_model_with_itself_gives_its_n_best_lists(trained, cli, writer, tmp_path):
    flags = "translate", f"--checkpoint={trained}", "--decode.num_outputs=3"
    alone, twice = (
        [*map(json.loads, cli(*flags, *more, stdin="\n".join(LINES).encode()).out.splitlines())]
        for more in ([], [f"--ensemble={trained}"])
    )
    assert twice == [[pytest.approx(output, abs=1e-4) for output in each] for each in alone]
    model = tformer.load(trained)
    assert [each[0]["text"] for each in alone] == model.translate(LINES)
    assert all(x[0]["score"] > x[1]["score"] > x[2]["score"] for x in alone)
    assert model.translate(LINES[:1], stop="zeven", beam_size=1) == ["drieën"]
    tformer.export(writer, tmp_path / "other")
    assert "cannot join the ensemble" in cli(*flags, f"--ensemble={tmp_path}/other").err


def test_bfloat16_weights_are_the_rounded_ones_and_translate_alike(trained, tmp_path):
    tformer.export(tformer.load(trained), tmp_path)
    for folder in (tmp_path, trained):
        wide, narrow = tformer.load(folder), tformer.load(folder, dtype="bfloat16")
        assert {x.dtype.name for x in jax.tree.leaves(narrow.params)} == {"bfloat16"}
        assert_trees_close(
            narrow.params, jax.tree.map(lambda x: x.astype("bfloat16"), wide.params), 0
        )
    assert narrow.translate(LINES) == wide.translate(LINES)
    with pytest.raises(tformer.ConfigError, match="float32 or bfloat16"):
        tformer.load(trained, dtype="int8")


@pytest.mark.torch
@pytest.mark.parametrize("model_type", ["gpt2", "t5"])
def test_an_n_best_list_is_that_of_transformers(model_type, tmp_path):
    ours, (theirs, tokenizer) = (
        tformer.load(write_folder(tmp_path, model_type, 1, 0)),
        open_theirs(tmp_path),
    )
    write = ours.translate if ours.config.encoder_layers else ours.generate
    [found] = write(["The cat"], num_outputs=4, beam_size=5, length_penalty=0, max_new_tokens=6)
    inputs = tokenizer("The cat", return_tensors="pt")
    search = dict(num_beams=5, num_return_sequences=4, length_penalty=0.0, early_stopping="never")
    expected = theirs.generate(
        **inputs, **search, max_new_tokens=6, return_dict_in_generate=True, output_scores=True
    )
    new = expected.sequences[:, 0 if ours.config.encoder_layers else len(inputs["input_ids"][0]) :]
    assert [x.text for x in found] == tokenizer.batch_decode(new, skip_special_tokens=True)
    np.testing.assert_allclose([x.score for x in found], expected.sequences_scores, atol=1e-4)


@pytest.mark.hub
@pytest.mark.parametrize("beams", [1, 3])
def test_gpt2_stops_where_transformers_does(beams):
    ours, (theirs, tokenizer) = tformer.load(name := "openai-community/gpt2"), open_theirs(name)
    stops, search = [".\n", "rench Rep", "the w"], dict(length_penalty=0.0, max_new_tokens=20)
    for prompt in ("The capital of France is", "Once upon a time"):
        inputs = tokenizer(prompt, return_tensors="pt")
        how = dict(stop_strings=stops, tokenizer=tokenizer, early_stopping="never", num_beams=beams)
        text = tokenizer.decode(theirs.generate(**inputs, **how, **search)[0])[len(prompt) :]
        expected = text[: min((text.index(x) for x in stops if x in text), default=None)]
        assert ours.generate([prompt], stop=stops, beam_size=beams, **search) == [expected]
