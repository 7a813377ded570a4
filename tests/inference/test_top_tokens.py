"""Filling gaps, on random weights, against full passes of `apply_model`."""

import jax
import numpy as np
import pytest

import tformer
from tests.helpers import random_params, small_config
from tformer.config.objectives import objective_spec
from tformer.data.corpus import Corpus
from tformer.data.vocabulary import tokenizer_for
from tformer.tasks.objectives import objective_for


@pytest.fixture(scope="module")
def model():
    corpus = Corpus("cats", "cats", lambda: [("De kat zit op de mat.",)] * 9)
    tokenizer = tokenizer_for(
        corpus, tformer.TokenizerConfig(), objective_spec(small_config(decoder_layers=0))
    )
    config = small_config(vocab_size=tokenizer.vocab_size, decoder_layers=0)
    return tformer.Model(random_params(tformer.init_model, config), config, tokenizer, context=16)


def hidden(model, text, *places):
    """The text's ids, and the log-probabilities at `places` when those are gaps."""
    ids = np.array([*model.tokenizer.encode(text), model.tokenizer.end_id])
    shown = np.where(np.isin(np.arange(len(ids)), places), model.tokenizer.mask_id, ids)
    logits = jax.jit(tformer.apply_model, static_argnums=1)(model.params, model.config, shown)
    return ids, np.asarray(jax.nn.log_softmax(logits))[list(places)]


def test_a_gap_stands_for_a_word_with_its_space(model):
    [found] = model.fill(["De [mask] zit op de [MASK]."], top=3)
    _, expected = hidden(model, "De kat zit op de mat.", 1, 5)
    for candidates, row in zip(found.gaps, expected, strict=True):
        best = np.argsort(-row)[:3]
        assert [each.token for each in candidates] == model.tokenizer.pieces(best)
        np.testing.assert_allclose([c.probability for c in candidates], np.exp(row[best]), 1e-4)
    assert found.text == "De{} zit op de{}.".format(*(gap[0].token for gap in found.gaps))


def test_every_token_is_a_candidate_as_on_the_page(model):
    [[candidates]] = [each.gaps for each in model.fill(["[MASK]"], top=999)]
    assert len(candidates) == model.config.vocab_size
    assert sum(each.probability for each in candidates) == pytest.approx(1, abs=1e-4)


def test_a_score_hides_each_token_in_turn(model):
    text = "De kat zit op de mat."
    passes = [hidden(model, text, place) for place in range(7)]
    expected = [row[0, ids[place]] for place, (ids, row) in enumerate(passes)]
    empty, found = model.score(["", text])
    np.testing.assert_allclose(found.token_log_probs, expected, 1e-4)
    assert "".join(found.tokens) == text and empty.tokens == []


def test_evaluation_hides_every_token_once_and_the_baseline_guesses_the_commonest(model):
    texts = [("De kat kat kat.",), (" ",), (" kat" * 20,)]
    metrics = objective_for(model.config).evaluate(model, texts, tformer.Experiment(), final=True)
    assert metrics["baseline_accuracy"] == 23 / 25


@pytest.mark.parametrize(
    "text, message",
    [("De kat.", r"no masked token: write \[MASK\]"), ("[MASK]" * 20, "reads 16 at most")],
)
def test_a_text_that_cannot_be_filled_is_named(model, text, message):
    with pytest.raises(tformer.InputError, match=f"text 2 has .*{message}"):
        model.fill(["[MASK]", text])
