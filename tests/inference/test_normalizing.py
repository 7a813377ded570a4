"""Text that looks the same to a reader gets the same translation."""

import dataclasses
import json
import unicodedata
from pathlib import Path

import pytest

import tformer
from tests.helpers import (
    BRIEF_TRANSLATION,
    open_corpus_of,
    tiny_experiment,
    write_pairs,
    write_table,
)

FORMAT_1 = Path(__file__).parents[1] / "runs" / "format_1" / "run"
LINES = ["café forty-two", "sixty-één", "ninety"]


def decomposed(text):
    return unicodedata.normalize("NFD", text)


FORMS = [decomposed, "{}\n".format, "{} ".format, "\ufeff\xa0{}\t\u200e\r\n".format]


@pytest.mark.parametrize("form", FORMS, ids=["NFD", "newline", "space", "invisible"])
def test_a_translator_reads_every_form_of_a_text_alike(trained, form):
    model, others = tformer.load(trained), list(map(form, LINES))
    assert model.translate(others) == model.translate(LINES)
    assert model.score(others, sources=others) == model.score(LINES, sources=LINES)
    assert model.tokenizer.decode(model.tokenizer.encode(others[0])) == others[0]


@pytest.mark.parametrize("old", [False, True])
def test_a_line_with_nothing_visible_is_blank(trained, old):
    lines = ["\u200b", "\ufeff", "\u200e", " \u200d\u2060\x1b\ufe0f\u3164"]
    assert tformer.load(FORMAT_1 if old else trained).translate(lines) == [""] * 4


@pytest.mark.slow
def test_a_run_of_format_1_and_an_import_read_text_as_it_is(trained, tmp_path):
    model = tformer.load(trained)
    tformer.export(dataclasses.replace(model, normalizes=False), tmp_path / "exact")
    for exact in map(tformer.load, (FORMAT_1, tmp_path / "exact")):
        clean, spaced, parted = exact.score(["é"] * 3, sources=["é", "é ", decomposed("é")])
        assert len({clean.log_prob, spaced.log_prob, parted.log_prob}) == 3
    lines = ["one", "two", "three"]
    old = tformer.load(FORMAT_1)
    assert old.translate(f"{line}\r\n" for line in lines) == old.translate(lines)


def test_an_export_normalises_as_its_run_did(trained, tmp_path):
    tformer.export(model := tformer.load(trained), tmp_path / "export")
    exported = tformer.load(tmp_path / "export").tokenizer
    assert exported.encode(decomposed(" café ")) == model.tokenizer.encode("café")


@pytest.mark.parametrize("layers", [1, 0], ids=["translator", "language model"])
def test_two_forms_of_a_source_are_never_on_both_sides_of_the_split(tmp_path, layers):
    sources = [f"café {n}" for n in range(200)]
    both = [*sources, *map(decomposed, sources)]
    write_pairs(tmp_path / "train", [(source, f"{n}") for n, source in enumerate(both)])
    unnamed = {"data.valid": "", "data.test": "", "model.encoder_layers": layers}
    train, valid = (
        {decomposed(source) for source, _ in open_corpus_of(experiment, split).examples()}
        for experiment in [tiny_experiment(tmp_path, unnamed)]
        for split in ("train", "valid")
    )
    assert valid and not train & valid


@pytest.mark.slow
def test_training_learns_the_same_from_either_form_unless_it_is_verbatim(cli, tmp_path):
    def loss(name, form, *flags):
        write_table(tmp_path / f"{name}.tsv", [(form(f"café {n}"), form("één")) for n in range(40)])
        where = f"--data.train={tmp_path}/{name}.tsv", f"--workdir={tmp_path}/{name}"
        result = cli(*BRIEF_TRANSLATION, "--decode.max_new_tokens=2", *where, *flags)
        return json.loads(result.out)["valid"]["loss"]

    def untidy(text):
        return f"{decomposed(text)} "

    assert loss("clean", str) == loss("untidy", untidy) != loss("exact", untidy, "--data.verbatim")
