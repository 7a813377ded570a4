"""Continuous batching and the shared cache, against a search over full passes of the model."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tformer
from tests.helpers import MODERN, random_model
from tests.interop.samples import RELATIVE
from tformer.inference.continuous_batching import Line, search_continuously
from tformer.inference.translating import search_lines

CAPACITY = 8


def model_with(letters, **traits):
    model = random_model(letters, encoder_layers=1, logit_bias=True, **traits)
    allowed = [*letters.encode("abcde"), letters.end_id]
    model.params["embedding"]["bias"][:] = np.where(
        np.isin(range(letters.vocab_size), allowed), 0, -50
    )
    return dataclasses.replace(model, decode=tformer.DecodeConfig(batch_size=3))


@pytest.mark.parametrize(
    "traits", [dict(positions="learned", max_positions=CAPACITY), MODERN | {"window": 3}, RELATIVE]
)
def test_lines_that_come_and_go_get_what_a_search_without_a_cache_finds(letters, traits):
    model, random = model_with(letters, **traits), np.random.default_rng(0)
    lengths, limits = random.integers(1, 6, 11), random.integers(1, CAPACITY + 1, 11)
    real = np.arange(5) < lengths[:, None]
    sources = np.where(real, random.choice(letters.encode("klmnopq"), real.shape), 0)

    def step(written, last, position):
        written = written.at[..., position].set(last)
        logits = tformer.apply_model(
            model.params, model.config, written, sources[:, None], source_segment_ids=real[:, None]
        )
        log_probs = jax.nn.log_softmax(logits[..., position, :])
        never_blank = jnp.where(position == 0, -jnp.inf, 0)
        return log_probs.at[..., letters.end_id].add(never_blank), written

    state, first = jnp.zeros((11, CAPACITY), int), jnp.full(11, letters.start_id)
    how = dict(end_id=letters.end_id, max_new_tokens=CAPACITY, limits=limits)
    expected = jax.device_get(tformer.beam_search(step, state, first, **how))
    lines = [Line(at, sources[at, : lengths[at]].tolist(), limits[at]) for at in range(11)]
    found = sorted((at, *x[0][:2]) for at, x in search_continuously(model, lines, CAPACITY))
    assert found == [
        (at, expected.tokens[at, : expected.lengths[at]].tolist(), expected.ended[at])
        for at in range(11)
    ]
    assert len({str(ids) for _, ids, _ in found}) > 4


def test_a_line_that_outgrows_the_capacity_gets_the_same_as_with_more(letters):
    model = model_with(letters)
    model.params["embedding"]["bias"][letters.end_id] = -50
    line = Line(0, letters.as_source(letters.encode("k")), 52)
    assert search_continuously(model, [line], 32) == [(0, None)]
    [(_, [found])] = search_continuously(model, [line], 64)
    assert search_lines(model, [line]) == [[found]] and len(found.ids) == 52 and not found.ended


@pytest.mark.parametrize("short, searches", [(2, [(3, 64)]), (3, [(3, 32), (1, 64)])])
def test_short_lines_that_fill_no_batch_join_longer_ones(letters, monkeypatch, short, searches):
    found = []

    def search(model, lines, capacity):
        found.append((len(lines), capacity))
        return [(line.number, []) for line in lines]

    monkeypatch.setattr("tformer.inference.translating.search_continuously", search)
    lines = [Line(at, [5] * length, 99) for at, length in enumerate([40] + [4] * short)]
    assert len(search_lines(model_with(letters), lines)) == len(lines) and found == searches


@pytest.mark.slow
def test_batches_on_several_threads_lose_no_line_and_change_none(letters, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 3)
    model, lines = model_with(letters), [a + b for a in "klmnopqrst" for b in "uvwxyzabcd"]
    how = {"max_new_tokens": 4, "temperature": 1.0}
    assert model.translate(lines, batch_size=48, **how) == model.translate(lines, **how)
