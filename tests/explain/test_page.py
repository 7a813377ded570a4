"""Clicks through the page in Chromium, and compares what it shows with NumPy."""

import html

import numpy as np
import pytest

import tformer
from tests.explain.reading import (
    check_steps,
    choose,
    close,
    column,
    numbers,
    run,
    saved_svg,
    shown_weights,
    softmax,
)
from tests.helpers import MODERN, ROOT, random_model, small_config
from tests.interop.samples import RELATIVE, sample

pytestmark = pytest.mark.browser

HOSTILE = '</script><img src=x onerror="throw 1"> שלום 😀 \x01&amp;'


@pytest.mark.parametrize("traits", [{}, MODERN | {"window": 2}, RELATIVE | {"attention_scale": 1}])
def test_every_attention_and_head_shows_the_models_numbers(letters, show, traits):
    model = random_model(letters, **traits)
    page = show(model.explain("abc", target="wx yz"))
    target = [letters.start_id, *letters.encode("wx yz")]
    seen = run(model, target, letters.as_source(letters.encode("abc")))
    names = page.locator('[name="attention"]').evaluate_all("all => all.map(x => x.value)")
    assert {f"{name}/weights" for name in names} == {x for x in seen if x.endswith("weights")}
    for name in names:
        choose(page, "attention", name)
        for group, head in ("glance", 1), ("heads", 0):
            choose(page, group, head)
            choose(page, "words", 2)
            query, weights = (seen[f"{name}/{x}"][head] for x in ("queries", "weights"))
            keys, values = (seen[f"{name}/{x}"][-head] for x in ("keys", "values"))
            close(shown_weights(page), np.where(weights > 0, weights, np.nan).ravel(), 3)
            scale = traits.get("attention_scale", 8**-0.5)
            bias = seen[f"{name}/scores"][head, 2] - keys @ query[2] * scale
            check_steps(page, query[2], keys, values, scale, weights[2] > 0, bias)
            assert page.locator('#lines path[stroke*="blue"]').count() == sum(weights[2] >= 0.005)


def test_the_switches_recompute_the_formula(letters, show):
    model = random_model(letters, encoder_layers=0)
    page, seen = show(model.explain("abcd")), run(model, letters.as_prompt(letters.encode("abcd")))
    x, places = seen["decoder/input"], np.arange(5)
    page.click('#map text[data-row="3"]')
    page.uncheck("#learned")
    check_steps(page, x[3], x, x, 16**-0.5, places <= 3)
    page.uncheck("#scaled")
    check_steps(page, x[3], x, x, 1, places <= 3)
    page.check("#learned")
    page.check("#alone")
    close(numbers(page, "#context p:last-child"), seen["decoder/0/self_attention/values"][0, 3, :4])
    assert page.inner_text("#context p") == "y4 = w44v4"


def test_a_word_is_followed_through_two_sentences_and_without_positions(letters, show):
    model = random_model(letters, decoder_layers=0)
    page = show(model.explain("abc", compare="cba"))
    choose(page, "first", 0)
    assert page.is_checked('[name="second"][value="2"]') and page.is_hidden("#unlike")

    def journey(text, place, positions):
        config = small_config(vocab_size=letters.vocab_size, decoder_layers=0, positions=positions)
        seen = run(model, letters.as_source(letters.encode(text)), config=config)
        vectors = np.stack([seen[f"encoder/{x}"][place] for x in ("input", "0/output", "1/output")])
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    own = journey("abc", 0, "sinusoidal")
    between, without, unplaced, mean = numbers(page, "#cosines tbody").reshape(4, 3)
    close(between, (own * journey("cba", 2, "sinusoidal")).sum(-1))
    close(unplaced, (own * journey("abc", 0, "none")).sum(-1))
    firsts, seconds = (sum(journey(x, at, "sinusoidal") for at in range(4)) for x in ("abc", "cba"))
    close(mean, (firsts * seconds).sum(-1) / 16)
    assert without.tolist() == [1, 1, 1] and between.max() < 0.99


def test_the_last_step_and_each_layers_guess_are_those_for_the_gap(letters, show):
    model = random_model(letters, decoder_layers=0)
    page = show(model.explain("a[MASK]c"))
    seen = run(
        model, letters.as_source([*letters.encode("a"), letters.mask_id, *letters.encode("c")])
    )
    for place in 1, 2:
        best = np.argsort(-seen["logits"][place])[:8]
        shown = zip(
            page.locator("#candidates q").all_text_contents(), letters.pieces(best), strict=True
        )
        letter_pairs = [(found, token) for found, token in shown if token.isalnum()]
        assert letter_pairs and all(found == token for found, token in letter_pairs)
        close(column(page, "candidates", 2), seen["logits"][place, best])
        close(column(page, "candidates", 3), 100 * softmax(seen["logits"][place])[best], 1)
        early = softmax(model.params["embedding"]["tokens"] @ seen["encoder/0/output"][place])
        close(numbers(page, "#lens tbody tr:nth-child(2)"), 100 * np.sort(early)[:-4:-1], 1)
        choose(page, "places", 2)


def test_three_word_vectors_can_be_edited(cli, open_page, tmp_path):
    assert cli("explain", f"--output={tmp_path}/toy.html").status == 0
    page = open_page(tmp_path / "toy.html")
    choose(page, "words", 2)
    page.get_by_label("Word 2, number 1").fill("-2.5")
    page.get_by_label("Matrix K, row 1, column 2").fill("3")
    values = page.locator(".entry").evaluate_all("all => all.map(x => +x.value)")
    x, (query, key, value) = np.reshape(values[:6], (3, 2)), np.reshape(values[6:], (3, 2, 2))
    page.get_by_label("Word 1, number 1").fill("")  # Half typed: the last number holds.
    check_steps(page, x[2] @ query, x @ key, x @ value, 2**-0.5, np.ones(3, bool))
    assert page.inner_text("#context p") == "y3 = w31v1 + w32v2 + w33v3"
    page.uncheck("#learned")
    page.check("#causal")
    choose(page, "words", 1)
    check_steps(page, x[1], x, x, 2**-0.5, np.arange(3) <= 1)


def test_text_stays_text_on_a_phone_and_in_the_saved_heat_map(trained, show):
    explained = tformer.load(trained).explain(HOSTILE, target=HOSTILE, compare=HOSTILE)
    page = show(explained, viewport={"width": 360, "height": 700}, color_scheme="dark")
    assert [page.text_content(x) for x in ("h1", "#target bdi", "#compare")] == [HOSTILE] * 3
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    labels = [each.text for each in saved_svg(page)[1].findall(".//{*}text")]
    assert {"<", "😀 1/4", "😀 4/4", "␁"} <= set(labels) and "\ufffd" not in "".join(labels)


def test_the_keyboard_chooses_and_a_notebook_shows_the_page(letters, open_page, tmp_path):
    inline = sample("gpt2", letters).explain("abc", layers=[1])._repr_html_()
    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8">{inline}', "utf-8")
    page = open_page(tmp_path / "notebook.html")
    frame = page.frame_locator("iframe")
    assert frame.get_by_label("layer 0, self").is_disabled()
    frame.locator('[name="heads"]:checked').focus()
    # The frame is a process of its own, so each key's effect is awaited before the next.
    for key, selector in [
        ("ArrowRight", '[name="heads"][value="1"]'),
        ("Tab", '[name="attention"]:checked'),
        ("Tab", '[name="words"][value="3"]'),
        ("ArrowLeft", '[name="words"][value="2"]'),
    ]:
        frame.locator(":focus").press(key)
        frame.locator(f"{selector}:focus").wait_for()
    frame.locator("#choice").get_by_text("layer 1, self-attention, head 1").wait_for()
    frame.locator("#asking tbody th", has_text="3 b").wait_for()
    assert html.unescape(inline).count("decoder/0/self_attention") == 0


@pytest.mark.parametrize("taps", [True, False])
def test_an_attention_of_ones_own_shows_its_weights_or_says_that_it_cannot(letters, show, taps):
    [layer] = tformer.load_experiment(ROOT / "experiments/differential.py").model.own_layers
    if not taps:
        layer = tformer.Layer("differential", layer.init, lambda _, config, query, *rest: query)
    model = random_model(letters, decoder_layers=0, attention="differential", own_layers=[layer])
    page, seen = show(model.explain("abc")), run(model, letters.as_source(letters.encode("abc")))
    own = {name.split("/")[-1]: x[0] for name, x in seen.items() if "/0/self_attention" in name}
    expected = own["weights"] if taps else softmax(own["queries"] @ own["keys"].T / 8**0.5)
    close(shown_weights(page), abs(expected).ravel(), 3)
    assert page.is_visible("#own") and page.is_visible("#untapped") != taps
