import dataclasses

import pytest

import tformer
from tests.helpers import random_model
from tformer.data.tokenizer import Tokenizer
from tformer.models import decoder

LONG = "word " * 200_001
USES = {
    "translate": ({}, lambda model: model.translate(["a", LONG]), "line 2"),
    "score": ({}, lambda model: model.score(["a"], sources=[LONG]), "source 1"),
    "explain": ({}, lambda model: model.explain(LONG), "--text"),
    "target": ({}, lambda model: model.explain("a", target=LONG), "--target"),
    "generate": ({"encoder_layers": 0}, lambda model: model.generate([LONG]), "prompt 1"),
    "stream": ({"encoder_layers": 0}, lambda model: model.stream(LONG), "prompt 1"),
    "next_tokens": ({"encoder_layers": 0}, lambda model: model.next_tokens([LONG]), "prompt 1"),
    "fill": ({"decoder_layers": 0}, lambda model: model.fill([LONG]), "text 1"),
}


@pytest.fixture
def no_long_text_is_tokenized(monkeypatch):
    def encode_batch(self, texts, real=Tokenizer.encode_batch):
        assert sum(map(len, texts)) < 1000
        return real(self, texts)

    monkeypatch.setattr(Tokenizer, "encode_batch", encode_batch)


@pytest.mark.parametrize("use", USES)
def test_a_text_past_the_limit_is_refused_untokenized(letters, no_long_text_is_tokenized, use):
    traits, call, name = USES[use]
    with pytest.raises(tformer.InputError, match=f"{name} has 1,000,005 characters.*1,000,000"):
        call(random_model(letters, **traits))


@pytest.mark.parametrize("name, line", [("translate", "{}\n"), ("score", "{}\tx\n")])
def test_the_commands_work_in_parts_and_name_the_line(cli, trained, monkeypatch, name, line):
    monkeypatch.setattr("tformer.cli.arrivals._MOST_ROWS", 2)
    text = "".join(map(line.format, ["sixty", "fifty", LONG]))
    result = cli(name, f"--checkpoint={trained}", stdin=text.encode())
    assert result.out.count("\n") == 2 and " 3 has 1,000,005 characters" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("traits", [{}, {"positions": "relative", "window": 3}], ids=["", "local"])
def test_a_wide_beam_finds_the_same_with_a_cache_for_each_beam(letters, monkeypatch, traits):
    model, lines = random_model(letters, **traits), ["a cat", "b", "the dog sat", "dd", "e e"]
    search = {"beam_size": 17, "max_new_tokens": 9, "length_penalty": 3, "batch_size": 5}
    own = model.translate(lines, **search)
    monkeypatch.setattr(decoder, "_MOST_SHARING_BEAMS", 17)
    compiled_anew = dataclasses.replace(model.config, dropout=0.2)
    assert own == dataclasses.replace(model, config=compiled_anew).translate(lines, **search)
    assert own != model.translate(lines, **search | {"beam_size": 1, "length_penalty": 0})


def test_a_wide_beam_decodes_fewer_lines_at_once():
    sizes = [tformer.DecodeConfig(beam_size=x).lines_at_once for x in (1, 8, 16, 1024)]
    assert sizes == [64, 64, 32, 1]
