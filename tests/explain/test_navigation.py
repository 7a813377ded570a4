"""Moves about the page as a reader does: with Back, a finger, the keyboard and a turned phone."""

import numpy as np
import pytest

from tests.explain.reading import check_steps, choose, close, run, saved_svg, shown_weights
from tests.helpers import random_model
from tformer.explain.rendering import toy_page

pytestmark = pytest.mark.browser


def leave_and_return(page):
    page.goto("about:blank")
    page.go_back()
    # A browser restores the controls in a task of its own, after the page has loaded.
    next_frame(page)


def next_frame(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")


def chosen(page, group):
    return page.locator(f'[name="{group}"]:checked').input_value()


def test_after_back_the_numbers_and_the_saved_svg_are_those_of_the_controls(letters, show):
    model = random_model(letters, decoder_layers=0)
    page, seen = show(model.explain("abc")), run(model, letters.as_source(letters.encode("abc")))
    choose(page, "attention", "encoder/1/self_attention")
    choose(page, "heads", 1)
    choose(page, "words", 0)
    page.uncheck("#scaled")
    leave_and_return(page)
    name, head, at = chosen(page, "attention"), *(int(chosen(page, x)) for x in ("heads", "words"))
    q, k, v, weights = (seen[f"{name}/{x}"][head] for x in ("queries", "keys", "values", "weights"))
    close(shown_weights(page), weights.ravel(), 3)
    check_steps(page, q[at], k, v, 8**-0.5 if page.is_checked("#scaled") else 1, np.ones(4, bool))
    assert saved_svg(page)[0] == f"{name.replace('/', '-')}-head-{head}.svg"


def test_after_back_the_page_without_a_model_computes_with_the_numbers_it_shows(show):
    page = show(toy_page("a b c"))
    page.get_by_label("Word 2, number 1").fill("-2.5")
    choose(page, "words", 0)
    page.check("#causal")
    leave_and_return(page)
    values = page.locator('[type="number"]').evaluate_all("all => all.map(x => x.valueAsNumber)")
    x, (query, key, value) = np.reshape(values[:6], (3, 2)), np.reshape(values[6:], (3, 2, 2))
    at = int(chosen(page, "words"))
    allowed = np.arange(3) <= (at if page.is_checked("#causal") else 2)
    check_steps(page, x[at] @ query, x @ key, x @ value, 2**-0.5, allowed)
