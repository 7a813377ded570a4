"""A language model's methods, on random weights, against full passes of `apply_model`."""

import dataclasses

import jax
import numpy as np
import pytest

import tformer
from tests.helpers import MODERN, random_model, random_params, small_config
from tformer.inference.generating import Prompt, continue_prompts

LEARNED = {"positions": "learned", "max_positions": 24}
PROMPTS = ["ab", "", "a rather longer one"]


@pytest.fixture(scope="module", params=[MODERN, pytest.param(LEARNED, marks=pytest.mark.slow)])
def model(request, letters):
    config = small_config(vocab_size=letters.vocab_size, encoder_layers=0, **request.param)
    params = random_params(tformer.init_model, config)
    for table in params["embedding"].values():  # Keeps the output to whole, seen characters.
        table[:260] *= 0.01
    decode = tformer.DecodeConfig(beam_size=1, max_new_tokens=12)
    return tformer.Model(params, config, letters, decode=decode, context=24)


_apply = jax.jit(tformer.apply_model, static_argnums=1)


def log_probs(model, ids):
    """After each of `ids`. Causality lets every call have one length."""
    logits = _apply(model.params, model.config, np.pad(ids, (0, 24 - len(ids))))
    return np.asarray(jax.nn.log_softmax(logits))[: len(ids)]


def test_greedy_equals_full_passes_and_reads_a_full_context_anew_from_its_end(model):
    tokenizer = model.tokenizer
    for prompt, output in zip(PROMPTS, model.generate(PROMPTS, max_new_tokens=30), strict=True):
        read, new = [tokenizer.start_id, *tokenizer.encode(prompt)], []
        for _ in range(30):
            read = read if len(read) <= 24 else read[-18:]
            new.append(int(log_probs(model, read)[-1].argmax()))
            read.append(new[-1])
        assert output == tokenizer.decode(new) and len(output) == 30


def test_draws_follow_the_seed_and_not_the_batch_and_a_stream_gives_the_same(model):
    how = {"temperature": 0.7, "top_k": 8}
    drawn = model.generate(PROMPTS, **how)
    assert drawn == model.generate(PROMPTS, batch_size=1, **how)
    assert drawn != model.generate(PROMPTS, seed=1, **how)
    pieces = list(model.stream(PROMPTS[0], **how))
    assert "".join(pieces) == drawn[0] and len(pieces) == 12


def test_a_beam_as_wide_as_the_vocabulary_finds_the_best_two_tokens(model):
    tokenizer = model.tokenizer
    read = [tokenizer.start_id, *tokenizer.encode("ab")]
    first = log_probs(model, read)[-1]
    both = first[:, None] + [log_probs(model, [*read, each])[-1] for each in range(len(first))]
    best = np.unravel_index(both.argmax(), both.shape)
    how = {"max_new_tokens": 2, "batch_size": 2, "length_penalty": 30}  # Ending at once loses.
    found = model.generate(["ab", "other"], beam_size=len(first), **how)
    assert found[0] == tokenizer.decode(best)


@pytest.mark.parametrize("beam_size", [1, 2])
def test_the_end_token_ends_a_text_and_no_other_special_token_is_written(model, beam_size):
    config = small_config(vocab_size=model.config.vocab_size, encoder_layers=0, decoder_layers=1)
    params, tokenizer = random_params(tformer.init_model, config), model.tokenizer
    params["decoder"]["blocks"]["feed_forward_norm"]["bias"][:] = 10
    params["embedding"]["tokens"][[tokenizer.pad_id, tokenizer.end_id]] = [[6], [3]]
    ending = dataclasses.replace(model, params=params, config=config)
    assert log_probs(ending, [tokenizer.start_id])[0].argmax() == tokenizer.pad_id
    ending = dataclasses.replace(
        ending, decode=dataclasses.replace(model.decode, beam_size=beam_size)
    )
    [draft] = continue_prompts(ending, [Prompt.of(tokenizer, tokenizer.encode("ab"))])
    assert draft.new == [] and draft.ended  # As ids, because padding would decode to no text.
    assert list(ending.stream("ab")) == []


def test_next_tokens_are_the_most_probable(model):
    tokenizer = model.tokenizer
    for prompt, found in zip(PROMPTS, model.next_tokens(PROMPTS, top=3), strict=True):
        expected = np.exp(log_probs(model, [tokenizer.start_id, *tokenizer.encode(prompt)])[-1])
        best = np.argsort(-expected)[:3]
        assert [each.token for each in found] == [tokenizer.decode([token]) for token in best]
        np.testing.assert_allclose([each.probability for each in found], expected[best], 1e-4)


def test_a_score_covers_the_text_and_its_end_only_if_asked_but_no_prompt(model):
    ids = [model.tokenizer.start_id, *model.tokenizer.encode("one two"), model.tokenizer.end_id]
    expected = log_probs(model, ids[:-1])[np.arange(8), ids[1:]]
    [whole, empty], [completion] = (
        model.score(["one two", ""]),
        model.score(["two"], sources=["one "]),
    )
    np.testing.assert_allclose(whole.token_log_probs, expected[:7], 1e-4)
    np.testing.assert_allclose(completion.token_log_probs, expected[4:7], 1e-4)
    assert completion.tokens == ["t", "w", "o"] and (empty.log_prob, empty.tokens) == (0, [])
    [ended] = model.score(["two"], sources=["one "], end=True)
    np.testing.assert_allclose(ended.token_log_probs, expected[4:], 1e-4)
    assert len(model.score(["x" * 100])[0].token_log_probs) == 100


def test_a_score_reads_all_of_its_prompt_or_refuses(model):
    first, second = model.score(["two"] * 2, sources=[start + "x" * 20 for start in "ab"])
    ids = [model.tokenizer.start_id, *model.tokenizer.encode("a" + "x" * 20 + "two")]
    expected = log_probs(model, ids[:-1])[np.arange(21, 24), ids[22:]]
    assert first.log_prob == pytest.approx(expected.sum(), 1e-4) and first != second
    with pytest.raises(tformer.InputError, match="line 2 .* 22 tokens .* context of 24"):
        model.score(["two"] * 2, sources=["a", "x" * 22])


def test_generation_says_how_much_of_a_long_prompt_it_read(model, caplog):
    model.generate(["x" * 23, "x" * 40], max_new_tokens=1)
    assert "prompt 2" in caplog.text and "the last 18 of its 41 tokens" in caplog.text
    assert "prompt 1" not in caplog.text


def test_a_beam_size_asks_for_a_search_of_a_model_that_draws(model):
    drawing = dataclasses.replace(model, decode=dataclasses.replace(model.decode, temperature=9.0))
    assert drawing.generate(PROMPTS, beam_size=1) == model.generate(PROMPTS)


def test_misuse_is_named(model):
    with pytest.raises(tformer.InputError, match="cannot translate: use generate"):
        model.translate(["a"])
    with pytest.raises(tformer.InputError, match="not one string"):
        model.generate("a")
    with pytest.raises(tformer.ConfigError, match="did you mean decode.temperature"):
        model.generate(["a"], temprature=1)


def test_a_model_made_by_hand_reads_no_further_than_its_positions(letters):
    model = random_model(letters, encoder_layers=0, positions="learned", max_positions=8)
    [candidates] = model.next_tokens(["a prompt of more than eight letters"])
    assert candidates == model.next_tokens(["other letters"])[0]
    assert all(0 < each.probability < 1 for each in candidates)


def test_a_model_made_by_hand_refuses_the_weights_of_another_config(letters):
    model = random_model(letters, encoder_layers=0, feed_forward="gated")
    dense = dataclasses.replace(model.config, feed_forward="dense")
    with pytest.raises(tformer.InputError, match="another config"):
        tformer.Model(model.params, dense, letters).next_tokens(["a"])
