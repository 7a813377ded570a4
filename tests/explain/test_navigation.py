"""Moves about the page as a reader does: with Back, a finger, the keyboard and a turned phone."""

import string

import numpy as np
import pytest

from tests.explain.reading import check_steps, choose, close, numbers, run, saved_svg, shown_weights
from tests.helpers import random_model
from tformer.explain.rendering import toy_page

pytestmark = pytest.mark.browser

PHONE = {"is_mobile": True, "has_touch": True}
SCREENS = {
    "portrait": {"viewport": {"width": 390, "height": 844}, **PHONE},
    "landscape": {"viewport": {"width": 844, "height": 390}, **PHONE},
    "desktop": {"viewport": {"width": 1280, "height": 720}},
}
LONG = (string.ascii_lowercase * 3)[:59]  # With the start token, 60.
ROW_LABELS, COLUMN_LABELS = '#map text[text-anchor="end"]', "#map text[transform]"


@pytest.fixture(scope="module")
def long_text(letters):
    """A decoder's page for 60 tokens, and the weights of the head on which it opens."""
    model = random_model(letters, encoder_layers=0, decoder_layers=1)
    seen = run(model, letters.as_prompt(letters.encode(LONG)))
    return model.explain(LONG, compare="abc"), seen["decoder/0/self_attention/weights"][0]


def cell(page, row, column):
    return page.locator(f'#map [data-row="{row}"] rect').nth(column)


def centre(element):
    box = element.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def in_view(element):
    """Whether its centre is on the screen, and neither clipped nor covered."""
    return element.evaluate(
        "(it, [x, y]) => it.contains(document.elementFromPoint(x, y))", centre(element)
    )


def scroll_to(element):
    element.evaluate("it => it.scrollIntoView({block: 'center', inline: 'center'})")
    next_frame(element.page)


def scroll_page_to(element):
    """Leaves the scroll position of every box inside the page as it is."""
    element.page.evaluate("y => scrollBy(0, y - 0.6 * innerHeight)", centre(element)[1])


def next_frame(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")


def chosen(page, group):
    return page.locator(f'[name="{group}"]:checked').input_value()


def test_after_back_the_choices_and_their_numbers_are_as_they_were(letters, away_and_back):
    model = random_model(letters, decoder_layers=0)
    (page, leave_and_return), seen = (
        away_and_back(model.explain("abc").save),
        run(model, letters.as_source(letters.encode("abc"))),
    )
    choose(page, "attention", "encoder/1/self_attention")
    choose(page, "heads", 1)
    choose(page, "words", 0)
    page.uncheck("#scaled")
    page.locator('#map [data-row="0"] rect').nth(2).click()
    cell = page.inner_text("#cell")
    leave_and_return()
    name, head, at = chosen(page, "attention"), *(int(chosen(page, x)) for x in ("heads", "words"))
    assert (name, head, at) == ("encoder/1/self_attention", 1, 0) and not page.is_checked("#scaled")
    assert page.inner_text("#cell") == cell
    q, k, v, weights = (seen[f"{name}/{x}"][head] for x in ("queries", "keys", "values", "weights"))
    close(shown_weights(page), weights.ravel(), 3)
    check_steps(page, q[at], k, v, 1, np.ones(4, bool))
    assert saved_svg(page)[0] == f"{name.replace('/', '-')}-head-{head}.svg"
    (linked := page.context.new_page()).goto(page.url)
    linked.get_by_text("Encoder, layer 1, self-attention, head 1").wait_for()


def test_after_back_the_page_without_a_model_computes_with_the_numbers_it_shows(away_and_back):
    page, leave_and_return = away_and_back(toy_page("a b c").save)
    page.get_by_label("Word 2, number 1").fill("-2.5")
    choose(page, "words", 0)
    page.check("#causal")
    leave_and_return()
    values = page.locator(".entry").evaluate_all("all => all.map(x => +x.value)")
    x, (query, key, value) = np.reshape(values[:6], (3, 2)), np.reshape(values[6:], (3, 2, 2))
    assert x[1, 0] == -2.5 and chosen(page, "words") == "0" and page.is_checked("#causal")
    check_steps(page, x[0] @ query, x @ key, x @ value, 2**-0.5, np.arange(3) == 0)


def test_a_phone_opens_on_cells_that_are_not_masked_and_keeps_the_switches_near(long_text, show):
    page = show(long_text[0], **SCREENS["portrait"])
    scroll_page_to(page.locator("#columns"))
    assert in_view(cell(page, 3, 1))
    scroll_page_to(page.locator("#asking"))
    assert in_view(page.locator("#scaled"))
    assert "gradient" in page.locator(".scrolls:has(#offering)").evaluate(
        "x => getComputedStyle(x).background"
    )


@pytest.mark.parametrize("screen", SCREENS)
def test_a_cells_labels_are_in_view_wherever_it_lies(long_text, show, screen):
    page = show(long_text[0], **SCREENS[screen])
    for row, column in (58, 55), (30, 2), (40, 30):
        scroll_to(cell(page, row, column))
        left, top = page.locator(ROW_LABELS).nth(row), page.locator(COLUMN_LABELS).nth(column)
        assert in_view(cell(page, row, column)) and in_view(left) and in_view(top)
        x, y = centre(cell(page, row, column))
        assert abs(centre(left)[1] - y) < 4 and abs(centre(top)[0] - x) < 6


def test_a_long_token_leaves_room_for_the_cells_on_a_phone(letters, show, monkeypatch):
    monkeypatch.setattr(type(letters), "labels", lambda _, ids: ["w" * 80] * len(ids))
    page = show(random_model(letters, decoder_layers=0).explain("abc"), **SCREENS["portrait"])
    scroll_to(cell(page, 2, 1))
    assert in_view(cell(page, 2, 1)) and page.evaluate("innerWidth") == 390
    scroll_to(weight := page.locator("#arithmetic tbody td:last-child").nth(1))
    assert in_view(weight) and in_view(page.locator("#arithmetic tbody th").nth(1))


@pytest.mark.parametrize("screen", ["portrait", "landscape"])
def test_a_tap_prints_the_cells_weight(long_text, show, screen):
    page, weights = show(long_text[0], **SCREENS[screen]), long_text[1]
    printed = page.locator("#cell")
    column = np.argsort(weights[30])[-2]  # The largest would be printed without a tap.
    scroll_to(cell(page, 30, column))
    page.touchscreen.tap(*centre(cell(page, 30, column)))
    page.wait_for_selector('[name="words"][value="30"]:checked')
    pair = f"d (31) attends to {['<s>', *LONG][column]} ({column + 1})"
    assert printed.all_inner_texts() == [f"{pair}: {weights[30, column]:.3f}"]
    assert weights[30, column] > 0.01 and in_view(printed)
    scroll_to(cell(page, 28, 30))
    page.touchscreen.tap(*centre(cell(page, 28, 30)))
    page.wait_for_selector('[name="words"][value="28"]:checked')
    assert printed.inner_text() == "b (29) may not attend to d (31): masked"


@pytest.mark.parametrize("screen", ["portrait", "landscape"])
def test_the_arrow_keys_move_the_chosen_cell_and_keep_it_in_view(long_text, show, screen):
    page, weights = show(long_text[0], **SCREENS[screen]), long_text[1]
    page.focus('[name="glance"]:checked')
    page.keyboard.press("Tab")
    for keys, row, column in [
        (["End", "ArrowRight", "ArrowDown"], 59, 59),
        (["ArrowUp"] * 40 + ["Home", "ArrowLeft", "ArrowRight"], 19, 1),
        (["ArrowDown"] * 30, 49, 1),
    ]:
        for key in keys:
            page.keyboard.press(key)
        next_frame(page)
        close(numbers(page, "#cell"), [weights[row, column]], 3)
        assert f"({column + 1}):" in page.inner_text("#cell")
        assert chosen(page, "words") == str(row) and in_view(cell(page, row, column))
        assert in_view(page.locator(COLUMN_LABELS).nth(column)) and in_view(page.locator("#cell"))


def test_the_chosen_cell_stays_through_heads_but_not_into_another_sentence(letters, show):
    model = random_model(letters)
    page = show(model.explain("ab", target="uvwxyz"))
    seen = run(
        model,
        [letters.start_id, *letters.encode("uvwxyz")],
        letters.as_source(letters.encode("ab")),
    )
    choose(page, "attention", "decoder/0/self_attention")
    cell(page, 6, 5).click()
    choose(page, "heads", 1)
    close(numbers(page, "#cell"), [seen["decoder/0/self_attention/weights"][1, 6, 5]], 3)
    choose(page, "attention", "decoder/0/cross_attention")
    close(numbers(page, "#cell"), [seen["decoder/0/cross_attention/weights"][1, 6].max()], 3)


@pytest.mark.parametrize("screen", SCREENS)
def test_the_word_bar_and_the_tables_scroll_to_the_chosen_word(long_text, show, screen):
    page = show(long_text[0], **SCREENS[screen])

    def check(at):
        for table in "offering", "arithmetic":
            scroll_page_to(page.locator(f".tall:has(#{table})"))
            assert in_view(page.locator(f"#{table} tbody th").nth(at))
        assert in_view(page.locator("#words label").nth(at))

    check(59)
    for at in 2, 35:
        scroll_to(label := page.locator(ROW_LABELS).nth(at))
        before = centre(label)
        page.mouse.click(*before)
        assert centre(label)[1] == before[1]  # The page itself stays where it is.
        check(at)


def test_a_switch_or_another_head_leaves_each_box_where_the_reader_scrolled_it(long_text, show):
    page = show(long_text[0], **SCREENS["desktop"])
    cell(page, 58, 57).click()
    scroll_to(first_cell := cell(page, 5, 0))
    scroll_to(first_word := page.locator("#arithmetic tbody th").first)
    page.uncheck("#scaled")
    choose(page, "heads", 1)
    for element in first_cell, first_word:
        scroll_page_to(element)
        assert in_view(element)


def test_in_cross_attention_the_tables_scroll_to_the_chosen_source_word(letters, show):
    page = show(random_model(letters).explain(LONG, target="ab"))
    for column in 50, 20:
        cell(page, 1, column).click()
        scroll_page_to(page.locator(".tall:has(#arithmetic)"))
        assert in_view(page.locator("#arithmetic tbody th").nth(column))


def test_a_turned_phone_has_a_chart_of_its_width_and_the_chosen_word_in_view(long_text, show):
    page = show(long_text[0], **SCREENS["landscape"])
    for screen in "portrait", "landscape":
        page.set_viewport_size(size := SCREENS[screen]["viewport"])
        next_frame(page)
        assert page.evaluate("document.documentElement.scrollWidth") == size["width"]
        room = page.locator("#chart").bounding_box()["width"]
        line = page.locator("#chart polyline").first.bounding_box()
        assert 0.7 * min(room, 600) < line["width"] and line["x"] + line["width"] < size["width"]
        scroll_page_to(page.locator("#glance"))
        assert in_view(page.locator("#words label").nth(59))


def test_the_saved_svg_holds_the_whole_scrolled_map_with_its_labels(
    long_text, show, open_page, tmp_path
):
    page = show(long_text[0], **SCREENS["portrait"])
    cell(page, 50, 45).tap()
    with page.expect_download() as saving:
        page.click("#save")
    saving.value.save_as(tmp_path / "map.svg")
    page = open_page(tmp_path / "map.svg")
    frame, *boxes = page.locator("svg, text, rect").evaluate_all(
        "all => all.map((it) => it.getBoundingClientRect())"
    )
    assert all(frame[x] <= box[x] for box in boxes for x in ("left", "top"))
    assert all(frame[x] >= box[x] for box in boxes for x in ("right", "bottom"))
    rows, columns = (page.locator(x.removeprefix("#map ")) for x in (ROW_LABELS, COLUMN_LABELS))
    assert rows.all_text_contents()[1:] == columns.all_text_contents()[1:] == list(LONG)
    x, y = centre(saved := page.locator('[data-row="50"] rect').nth(45))
    assert abs(centre(rows.nth(50))[1] - y) < 4 and abs(centre(columns.nth(45))[0] - x) < 6
    full = float(page.get_by_text("≥").text_content()[1:])
    close(float(saved.get_attribute("fill-opacity")), long_text[1][50, 45] / full, 3)
    assert full == pytest.approx(np.quantile(long_text[1][np.tri(60) > 0], 0.95), abs=0.01)
    assert page.locator("svg > path").get_attribute("fill") == "#fff"
    assert page.get_by_text("Decoder, layer 0, self-attention, head 0").count() == 1
