"""What the page says in words: the order of mixed scripts, its notes, and its refusals."""

import numpy as np
import pytest

from tests.explain.reading import check_steps, choose, column, numbers, saved_svg
from tests.helpers import random_model
from tformer.explain.rendering import toy_page

pytestmark = pytest.mark.browser

# Each is a sentence with a bar between its tokens.
MIXED = [
    "he| said| مر|حبا| بالعالم| to| us",
    "قال| لنا| good| mor|ning|,| friend| ثم| ذهب|.",
    "in| عام| 20|24| و| 3|.|5| שלום|,| עולם| 7| ok| 8| 9",
    "12| قال| Py|thon| (|version| 3|)| ثم| ١٢|٣٤| (|نعم|)|!",
]
LEFT_EDGES = "all => all.map((it) => it.getClientRects()[0].left)"


@pytest.fixture
def show_tokens(letters, show, monkeypatch):
    """Opens a page whose source, target and second sentence are split into the given tokens."""

    def show_tokens(tokens, **options):
        labels = lambda _, ids: [*tokens, "</s>"][: len(ids)]  # noqa: E731
        monkeypatch.setattr(type(letters), "labels", labels)
        text = "a" * len(tokens)
        model = random_model(letters, encoder_layers=1, decoder_layers=1)
        return show(model.explain(text, target=text, compare=text), **options)

    return show_tokens


@pytest.mark.parametrize("sentence", MIXED)
def test_the_word_buttons_lie_in_the_order_in_which_the_browser_sets_the_text(
    show_tokens, sentence
):
    tokens = sentence.split("|")
    page = show_tokens(tokens, viewport={"width": 1400, "height": 800})
    page.evaluate(
        """(tokens) => document.body.append(h("p", {id: "plain", dir: "auto"},
            tokens.map((it) => [it.startsWith(" ") ? " " : "", h("span", {}, it.trim())])))""",
        tokens,
    )
    choose(page, "attention", "decoder/0/self_attention")
    expected = np.argsort(page.locator("#plain span").evaluate_all(LEFT_EDGES)).tolist()
    for group in "words", "first", "second", "places":
        *found, end = page.locator(f"#{group} label").evaluate_all(LEFT_EDGES)
        assert np.argsort(found).tolist() == expected
        assert end > max(found) if expected[0] == 0 else end < min(found)


def test_a_run_of_arabic_that_wraps_starts_on_the_upper_line(show_tokens):
    page = show_tokens(["say", *[" مرحبا"] * 12], viewport={"width": 390, "height": 800})
    boxes = [each.bounding_box() for each in page.locator("#first label").all()][1:-1]
    reading_order = [(box["y"], -box["x"]) for box in boxes]
    assert reading_order == sorted(reading_order) and boxes[0]["y"] < boxes[-1]["y"]


def test_one_arrow_key_steps_through_a_mixed_sentence(show_tokens):
    page = show_tokens(tokens := MIXED[0].split("|"))
    page.focus('[name="words"]:checked')
    for at in range(1, len(tokens)):
        page.keyboard.press("ArrowRight")
        assert page.is_checked(f'[name="words"][value="{at}"]')


def test_tokens_that_share_a_character_are_explained_where_they_are_shown(letters, show):
    model, note = random_model(letters, decoder_layers=0), "bytes of one character"
    page = show(model.explain("a é b"))
    assert page.get_by_text(note).all_inner_texts() == [
        "Tokens marked 1/2, 2/2 and so on each hold some bytes of one character, such as é: "
        "the tokenizer cuts between bytes."
    ]
    assert page.get_by_text(note).is_visible() and note in "".join(saved_svg(page)[1].itertext())
    first, second = (page.locator("#words label").nth(at).bounding_box() for at in (2, 3))
    assert second["x"] <= first["x"] + first["width"]  # They touch, as the parts of a word do.


@pytest.mark.parametrize("compare, notes", [("a é", 1), ("a b", 0)])
def test_the_note_on_bytes_follows_the_second_sentence(letters, show, compare, notes):
    page = show(random_model(letters, decoder_layers=0).explain("a b", compare=compare))
    assert page.locator("section:has(#second)").get_by_text("bytes").count() == notes
    assert page.get_by_text("bytes").count() == notes
    assert "bytes" not in "".join(saved_svg(page)[1].itertext())


def test_a_large_number_is_computed_as_typed(show):
    page = show(toy_page("a b c"))
    page.get_by_label("Word 1, number 1").clear()
    page.keyboard.type("5000")
    choose(page, "words", 0)
    page.uncheck("#learned")
    x = np.array([[5000, 0.2], [0.2, 1.4], [-0.9, 0.7]])
    check_steps(page, x[0], x, x, 2**-0.5, np.ones(3, bool))
    assert page.locator(".notice:visible").count() == 0


@pytest.mark.parametrize(
    "label, typed, kept",
    [
        ("Word 1, number 1", "50000000", "500,000"),
        ("Word 3, number 2", "-", "0.7"),
        ("Matrix V, row 2, column 1", "-2e999", "−2"),
    ],
)
def test_a_number_that_cannot_be_used_is_refused_beside_its_field(show, label, typed, kept):
    page = show(toy_page("a b c"), viewport={"width": 390, "height": 844})
    (field := page.get_by_label(label)).clear()
    page.keyboard.type(typed)
    notice = page.locator(".notice:visible")
    assert notice.all_inner_texts() == [
        f"{label} must be a number from −1,000,000 to 1,000,000. Until it is, {kept} is used."
    ]
    assert 0 < notice.bounding_box()["y"] - field.bounding_box()["y"] < 150
    field.fill("2")
    assert notice.count() == 0


def test_the_mask_changes_the_first_view_and_says_when_it_cannot(show):
    page = show(toy_page("a b c"))
    page.check("#causal")
    assert column(page, "arithmetic", 4)[-1] == -np.inf
    assert (numbers(page, "#arithmetic tbody td:last-child") > 0).tolist() == [True, True, False]
    choose(page, "words", 2)
    assert page.inner_text("label:has(#causal) small") == "the last word has none"


def test_without_matrices_cross_attention_says_that_the_keys_are_the_encoders(letters, show):
    page = show(random_model(letters).explain("abc", target="wx"))
    page.uncheck("#learned")
    assert page.inner_text("#projection") == (
        "Here the query is that vector itself. The keys and values are the encoder’s output, m."
    )
    assert page.inner_text("label:has(#learned) small") == "off: q = x, and k = v = m"
    assert (
        numbers(page, "#offering td:nth-child(2)").tolist() == column(page, "offering", 3).tolist()
    )
    choose(page, "attention", "decoder/0/self_attention")
    assert page.inner_text("#projection") == "Here all three are that vector itself."


@pytest.mark.parametrize(
    "text, compare, shared",
    [
        ("ab cd", "wx yz", False),
        ("the cat.", "that hat.", False),  # Only parts of words, and punctuation.
        ("the cat", "Cat, sit", True),
        ("我爱北京", "北京很大", True),
    ],
)
def test_compare_says_when_no_word_is_shared(letters, show, text, compare, shared):
    model = random_model(letters, encoder_layers=0, decoder_layers=1)
    page = show(model.explain(text, compare=compare))
    assert page.get_by_text("share no word").is_visible() != shared
    assert not page.is_checked('[name="second"][value="0"]')  # That is the start token.


@pytest.mark.parametrize("typed, used", [("1,5", 1.5), ("−0,125", -0.125), ("1,500", None)])
def test_a_decimal_comma_is_a_point_unless_it_may_mark_thousands(show, typed, used):
    page = show(toy_page("a b c"))
    page.get_by_label("Word 1, number 1").clear()
    page.keyboard.type(typed)
    assert ("no comma for thousands" in page.inner_text("aside")) == (used is None)
    assert used is None or page.evaluate("data.vectors[0][0]") == used


def test_in_cross_attention_a_button_is_the_word_that_its_step_writes(letters, show):
    model = random_model(letters, encoder_layers=1, decoder_layers=1)
    page = show(model.explain("abc", target="xyz"))
    page.locator("#words label", has_text="y").click()
    assert page.locator("#rows .chosen").text_content().translate({8296: "", 8297: ""}) == "x → y"
    assert page.inner_text("#cell").startswith("The step that writes y")


@pytest.mark.parametrize("has_model", [False, True])
def test_a_long_word_does_not_widen_a_phones_page(show, show_tokens, has_model):
    word, phone = "Donaudampfschifffahrtsgesellschaftskapitän" * 2, {"width": 390, "height": 844}
    if has_model:
        page = show_tokens(["a", f" {word}"], viewport=phone)
    else:
        page = show(toy_page(f"a {word} b"), viewport=phone)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
