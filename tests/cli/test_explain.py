import json
import re

import pytest

import tformer
from tests.helpers import random_params, small_config
from tests.interop.samples import sample


def data_of(html):
    return json.loads(re.search(r'id="data">(.*?)</script>', html)[1])


@pytest.mark.slow
def test_a_translator_is_followed_through_its_own_output(cli, trained, tmp_path):
    path = tmp_path / "page.html"
    result = cli("explain", f"--checkpoint={trained}", "--text=forty-two", f"--output={path}")
    assert (result.status, result.out) == (0, f"{path}\n")
    start, *written = data_of(path.read_text("utf-8"))["stacks"]["decoder"]["words"]
    assert ["".join(written).strip()] == tformer.load(trained).translate(["forty-two"])


@pytest.mark.slow
def test_an_output_that_never_ends_is_cut_to_the_page(letters):
    config = small_config(vocab_size=letters.vocab_size, logit_bias=True, encoder_layers=1)
    params = random_params(tformer.init_model, config)
    params["embedding"]["bias"][letters.end_id] = -1e4
    page = tformer.Model(params, config, letters).explain("a", beam_size=1, max_new_tokens=999)
    assert len(data_of(page.html)["stacks"]["decoder"]["words"]) == 256
    assert "(cut here)" in page.html


def test_a_long_sentence_is_refused_until_the_layers_are_few(letters):
    config = small_config(vocab_size=letters.vocab_size, encoder_layers=0, decoder_layers=5)
    model = tformer.Model(random_params(tformer.init_model, config), config, letters)
    with pytest.raises(tformer.InputError, match="129 tokens.* 128, or 256 if --layers"):
        model.explain("a" * 128)
    shown = data_of(model.explain("a" * 128, layers=[4, 0]).html)["attentions"]
    assert [each["layer"] for each in shown] == ["0", "4"]
    with pytest.raises(tformer.InputError, match="only an encoder-decoder"):
        sample("gpt2", letters).explain("a", target="b")


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--checkpoint=RUN"], "--text needs a value"),
        (["--checkpoint=RUN", "--text= "], "a word in it"),
        (["--checkpoint=RUN", "--text=one", "--layers=1"], "among 0 to 0"),
        (["--checkpoint=RUN", "--text=one", "--layers=a"], "whole numbers"),
        (["--checkpoint=RUN", "--text=one", f"--target={'x ' * 999}"], "--target has"),
        (["--compare=two"], "--compare needs a --checkpoint"),
        (["--text=\udcff"], "surrogates"),
    ],
)
def test_bad_input_leaves_the_old_page(cli, trained, tmp_path, flags, message):
    (path := tmp_path / "page.html").write_text("old")
    result = cli("explain", *(x.replace("RUN", str(trained)) for x in flags), f"--output={path}")
    assert result.status and message in result.err and path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]
