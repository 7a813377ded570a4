"""Quotes enclose cells where a CSV writer put them, and are text where a person did."""

import csv
import re

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import read_corpus as read
from tformer import InputError

NAMES = {"source": "en", "target": "nl"}
HARD = {
    "a line break": ("Dear all,\nthanks.", "Beste allen,\nbedankt."),
    "a quotation": ('Say "hi"', '"Hoi", zei hij'),
    "a tab": ("a\tb", "c"),
}


def from_pandas(pairs, **options):
    return pandas.DataFrame(pairs, columns=["en", "nl"]).to_csv(sep="\t", index=False, **options)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("cell", HARD)
def test_a_tsv_from_pandas_gives_its_pairs(tmp_path, cell, quoting):
    pairs = [HARD[cell], ("one, two", ""), ("three", "drie")]
    assert read(tmp_path, "a.tsv", from_pandas(pairs, quoting=quoting), **NAMES) == pairs
    assert read(tmp_path, "a.tsv", from_pandas(pairs, quoting=quoting, header=False)) == pairs


@pytest.mark.parametrize("cell", ["a line break", "a tab"])
def test_a_tsv_from_pandas_may_have_one_pair(tmp_path, cell):
    assert read(tmp_path, "a.tsv", from_pandas([HARD[cell]]), **NAMES) == [HARD[cell]]


@pytest.mark.parametrize(
    "text, enclosed",
    [
        ('"one"\t"een"\n"two"\t"twee"\n', ("one", "een")),
        ('"1984"\t"een"\t1e-05\n"two"\t"twee"\t0.5\n', ("1984", "een")),
        ('"5"" disk"\tschijf\ntwo\ttwee\n', ('5" disk', "schijf")),
        ('"Hi, Tom"\tHoi\ntwo\ttwee\n', ("Hi, Tom", "Hoi")),
        ('"a\tb\nc"\td\n', ("a\tb\nc", "d")),
        ('"Say ""hi"""\tHoi\n5" disk\tschijf\n', ('Say "hi"', "Hoi")),
        ('"Dear all,\nthanks."\tDank\n5" disk\tschijf\n', ("Dear all,\nthanks.", "Dank")),
    ],
    ids=[
        "all quoted",
        "all text quoted",
        "one quote",
        "a spreadsheet's comma",
        "two rows or one",
        "mixed",
        "broken",
    ],
)
def test_quotes_that_can_be_either_need_the_format_stated(tmp_path, text, enclosed):
    with pytest.raises(InputError, match="two ways.*--data.format=csv.*--data.format=tsv"):
        read(tmp_path, "a.tsv", text)
    assert (
        read(tmp_path, "a.tsv", format="tsv", source="1", target="1")[0][0]
        == re.split("[\t\n]", text)[0]
    )
    as_csv = {"format": "csv", "source": "1", "target": "2", "delimiter": "\t"}
    assert read(tmp_path, "a.tsv", **as_csv)[0] == enclosed


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Yes." "No."', '"Ja.""Nee."'), ('""', 'the "" string')],
        [('"a', "b"), ("c", 'd"')],
        [('"Hi," he said', "Hoi")],
        [('"Hello"', '"Hallo"'), ("two", "twee")],
        [('"Hi, Tom"', "Hoi"), ("one, two", "twee")],
    ],
    ids=range(5),
)
def test_quotes_that_no_csv_writer_put_there_are_text(tmp_path, pairs, caplog):
    text = "".join(f"{a}\t{b}\n" for a, b in pairs)
    assert read(tmp_path, "a.tsv", text) == pairs
    assert read(tmp_path, "a.tsv", f"en\tnl\n{text}", **NAMES) == pairs
    assert not caplog.text


CELLS = st.text('ab ,"\t\n', max_size=4).map("x{}".format)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=3))
def test_a_tsv_from_pandas_is_never_misread(tmp_path_factory, pairs):
    try:
        assert read(tmp_path_factory.mktemp("any"), "a.tsv", from_pandas(pairs), **NAMES) == pairs
    except InputError as error:
        assert "can be read in two ways" in str(error)


@pytest.mark.parametrize("header", ['"en", "nl"', "en, nl", "en,nl"])
def test_a_space_may_follow_each_comma(tmp_path, header):
    text = f'{header}\n"one, two", "een, twee"\n"a ""b"", c",  " x\ny"\n'
    pairs = [("one, two", "een, twee"), ('a "b", c', " x\ny")]
    assert read(tmp_path, "a.csv", text, **NAMES) == pairs


def test_a_space_opens_a_bare_cell_unless_the_header_has_it_too(tmp_path):
    rows = 'one, een\ntwo, "twee" zei hij\n'
    kept = [("one", " een"), ("two", ' "twee" zei hij')]
    assert read(tmp_path, "a.csv", f"en,nl\n{rows}", **NAMES) == kept
    assert read(tmp_path, "a.csv", "en, nl\none, een\n", **NAMES) == [("one", "een")]
