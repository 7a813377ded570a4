import dataclasses

import jax
import numpy as np
import pytest
import scipy.special

import tformer
from tests.helpers import pair
from tformer import InputError
from tformer.inference import batching, predicting
from tformer.inference.searching import Searcher

LINES = [
    "two hundred forty-one",
    "sixty",
    "three hundred five",
    "ninety-nine",
    "x",
    "one " * 9,
    "b c",
]


@pytest.fixture(scope="module")
def model(trained):
    return tformer.load(trained)


def preferring(model, *tokens):
    """A model that ranks these tokens first, in this order, whatever it reads."""
    params = jax.tree.map(np.array, model.params)
    norm = params["decoder"]["blocks"]["feed_forward_norm"]
    norm["scale"][:], norm["bias"][:] = 0, 1
    params["embedding"]["tokens"][:] = 0
    for rank, token in enumerate(tokens):
        params["embedding"]["tokens"][token] = 1 - rank / 10
    return dataclasses.replace(
        model, params=jax.device_put(params, model.params["embedding"]["tokens"].sharding)
    )


def test_batch_size_and_order_do_not_change_a_translation(model):
    alone = [model.translate([line], batch_size=1)[0] for line in LINES]
    assert len(set(alone[:4])) == 4
    assert model.translate(LINES, batch_size=3) == model.translate(LINES, batch_size=7) == alone


def test_greedy_translation_equals_repeated_full_passes(model):
    tokenizer = model.tokenizer
    source, tokens = np.array([*tokenizer.encode(LINES[0]), tokenizer.end_id]), np.ones(16, int)
    apply = jax.jit(tformer.apply_model, static_argnums=1)
    for position in range(15):
        tokens[position + 1] = apply(model.params, model.config, tokens, source)[position].argmax()
    expected = tokenizer.decode(tokens[: list(tokens).index(tokenizer.end_id)])
    assert model.translate(LINES[:1], beam_size=1) == [expected]


def test_a_drawn_translation_follows_the_seed_and_not_the_batch(model):
    first = model.translate(LINES[:4], temperature=3.0)
    assert first == model.translate(LINES[:4], temperature=3.0, batch_size=1)
    assert first != model.translate(LINES[:4], temperature=3.0, seed=1)


def test_a_blank_line_stays_blank(model):
    assert [bool(line) for line in model.translate(["hi", "", "bye", " \t"])] == [1, 0, 1, 0]
    assert model.translate([]) == []


@pytest.mark.parametrize("settings", [{}, {"beam_size": 1}, {"max_new_tokens": 1}])
def test_a_model_that_prefers_to_say_nothing_still_writes_a_visible_line(model, settings):
    tokenizer = model.tokenizer
    blank = [tokenizer.encode(text)[-1] for text in (" ", "\n", "\x00")]
    for favourites in ([tokenizer.end_id, tokenizer.pad_id, *blank], blank):
        [line] = preferring(model, *favourites).translate(["hi"], **settings)
        assert any(letter.isprintable() for letter in line.strip())


def test_a_model_that_never_ends_is_cut_with_a_warning(model, caplog):
    endless = preferring(model, model.tokenizer.encode("q")[-1])
    by_hand = tformer.Model(endless.params, model.config, model.tokenizer)
    limit = len(model.tokenizer.encode("sixty")) + 1 + 50
    assert by_hand.translate(["", "sixty"]) == ["", "q" * limit]
    assert f"line 2: the translation was cut at {limit} tokens" in caplog.text


@pytest.mark.parametrize("line_break", ["\n", "\r", "\x0b"])
def test_a_model_that_emits_line_breaks_writes_one_line(model, line_break):
    breaking = preferring(model, *(model.tokenizer.encode(text)[-1] for text in (line_break, "q")))
    [line] = breaking.translate(["hi"])
    assert line.splitlines() == [line] and "q" in line


def test_every_sentence_of_a_huge_line_is_translated_and_its_neighbours_are_spared(model):
    sentences = ["sixty.", "two hundred five!", "ninety-nine?"]
    first, middle, last = model.translate([LINES[0], " ".join(sentences * 100), LINES[1]])
    assert middle == " ".join([each.strip() for each in model.translate(sentences)] * 100)
    assert [first, last] == model.translate(LINES[:2])


def test_a_source_is_read_in_pieces_if_it_is_longer_than_any_in_training(model, corpus_dir):
    sources = (corpus_dir / "train.en").read_text().splitlines()
    assert model.lengths.source == max(len(model.tokenizer.encode(each)) + 1 for each in sources)
    line = " ".join(["sixty."] * 6)
    pieces = " ".join(model.translate(["sixty."]) * 6)
    assert model.translate([line]) == [pieces] != model.translate([line], max_source_tokens=64)


def test_lines_of_every_length_need_a_handful_of_compilations(model):
    before = (run := Searcher.run.__wrapped__.jitted)._cache_size()
    lines = ["q" * length for length in range(1, 65)]
    assert len(model.translate(lines, max_new_tokens=2, beam_size=1, max_source_tokens=99)) == 64
    assert run._cache_size() - before <= 4


def test_learned_positions_bound_the_source_and_the_output(model, caplog):
    config = dataclasses.replace(model.config, positions="learned", max_positions=12)
    endless = preferring(model, model.tokenizer.encode("q")[-1])
    table = {"positions": {"table": np.zeros((12, 32), np.float32)}}
    stacks = {name: endless.params[name] | table for name in ("encoder", "decoder")}
    short = tformer.Model(endless.params | stacks, config, model.tokenizer)
    assert short.translate(["q" * 30]) == [" ".join(["q" * 12] * 4)]  # Halved twice, to fit.
    with pytest.raises(InputError, match="line 2 has 32 tokens; at most 12"):
        short.score(["a", "q" * 30], sources=["a", "b"])


def test_scores_are_the_log_softmax_of_the_unpacked_logits(model):
    tokenizer, texts = model.tokenizer, ["tweehonderdeenenveertig", "", "drie 🦄"]
    apply = jax.jit(tformer.apply_model, static_argnums=1)
    for source, text, score in zip(
        LINES, texts, model.score(texts, sources=LINES[:3]), strict=False
    ):
        source, target = ([*tokenizer.encode(each), tokenizer.end_id] for each in (source, text))
        inputs = np.array([tokenizer.start_id, *target[:-1]])
        logits = np.asarray(apply(model.params, model.config, inputs, np.array(source)), np.float64)
        expected = scipy.special.log_softmax(logits, -1)[np.arange(len(target)), target]
        np.testing.assert_allclose(score.token_log_probs, expected, atol=1e-4)
        assert score.log_prob == pytest.approx(expected.sum(), abs=1e-3)
        assert len(score.tokens) == len(target) and score.tokens[-1] == "</s>"


def test_ten_examples_score_the_same_in_batches_of_four_and_of_ten(model, monkeypatch):
    pairs = [pair([5 + n] * 40, [9 + n] * (33 + n)) for n in range(10)]

    def in_batches_of(rows):
        monkeypatch.setattr(batching, "BATCH_TOKENS", 64 * rows)
        return predicting.joined(predicting.predict(model, pairs)).log_probs

    in_fours, at_once = in_batches_of(4), in_batches_of(10)
    assert len(in_fours) == sum(len(each.targets) for each in pairs)
    np.testing.assert_allclose(in_fours, at_once, atol=1e-4)


def test_misuse_is_named(model):
    with pytest.raises(InputError, match="not one string"):
        model.translate("sixty")
    with pytest.raises(tformer.ConfigError, match="did you mean decode.beam_size"):
        model.translate(["sixty"], beam=2)
    with pytest.raises(InputError, match="sources="):
        model.score(["zestig"])
    with pytest.raises(InputError, match="holds a tuple"):
        model.translate([("a", "b")])
    assert len(model.score(np.array(["a", "b"]), sources=np.array(["c", "d"]))) == 2
