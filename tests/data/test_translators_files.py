"""Workbooks and translation memories."""

import datetime
import gzip
import tracemalloc

import openpyxl
import pytest

from tests.helpers import read_corpus as read
from tformer import InputError

NAMES = {"source": "en", "target": "nl"}
ROWS = [["EN", "nl "], ["one", "één"], [" a\nb ", "007"]]
PAIRS = [("one", "één"), (" a\nb ", "007")]


def workbook(folder, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(folder / "a.XLSX")
    return "a.XLSX"


def test_a_workbook_gives_the_rows_under_each_visible_sheets_header(tmp_path, caplog):
    moved = [["My pairs"], [], [None, "id", "nl", "en"], [], [None, 1, "twee", "two"]]
    name = workbook(tmp_path, notes=[["Read me"]], first=ROWS, hidden=ROWS, empty=[], more=moved)
    assert read(tmp_path, name, **NAMES) == [*PAIRS, ("two", "twee")]
    assert "sheet 'notes', which lacks" in caplog.text and "row 3 is the header" in caplog.text


def test_cells_that_are_no_text_read_as_a_spreadsheet_shows_them(tmp_path):
    rows = [[7, 1.5], [datetime.date(2020, 1, 2), True], [123456789012, None]]
    expected = [("7", "1.5"), ("2020-01-02", "TRUE"), ("123456789012", "")]
    assert read(tmp_path, workbook(tmp_path, only=rows), source="1", target="2") == expected


@pytest.mark.parametrize(
    "fields, message",
    [
        ({}, "say with --data.source.*'EN', 'nl '"),
        ({"source": "en", "target": "de"}, "sheet 'first' has no column 'de'.*'EN', 'nl '"),
        ({"source": "1", "target": "2"}, "text in the sheets 'first', 'second'"),
    ],
)
def test_a_workbooks_columns_are_never_guessed(tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, workbook(tmp_path, first=ROWS, second=ROWS), **fields)


@pytest.mark.parametrize("corner", ["CL1048576", "XFD1048576"])
def test_a_stray_cell_far_down_costs_little_and_changes_no_other(tmp_path, corner):
    rows = [["My pairs"], [], *ROWS, [datetime.date(2020, 1, 2), True], [1.5, "#N/A"]]
    name = workbook(tmp_path, first=rows, hidden=ROWS)
    expected, book = read(tmp_path, name, **NAMES), openpyxl.load_workbook(tmp_path / name)
    book["first"][corner] = " "
    book.save(tmp_path / name)
    tracemalloc.start()
    assert read(tmp_path, name, **NAMES) == expected
    assert tracemalloc.get_traced_memory()[1] < 10_000_000 and not tracemalloc.stop()


TMX = """<?xml version="1.0" encoding="{}"?>
<!DOCTYPE tmx SYSTEM "tmx14.dtd">
<tmx version="1.4"><header srclang="en-GB"><note>Mine</note></header><body>
<tu><prop type="x">no</prop>
  <tuv xml:lang="NL-nl"><note>no</note><seg>één &amp; <hi>twee</hi></seg></tuv>
  <tuv xml:lang="en-GB"><seg>one &amp; <bpt i="1">&lt;b&gt;</bpt>two<ept i="1">x</ept></seg></tuv>
</tu>
<tu><tuv lang="en-GB"><seg>alone<ph>{{1}}<sub>no</sub></ph>!</seg></tuv></tu>
</body></tmx>"""
UNITS = [("one & two", "één & twee"), ("alone!", "")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "iso-8859-1"])
@pytest.mark.parametrize("fields", [NAMES, {"source": "en_gb", "target": "nl-NL"}, {}])
def test_a_translation_memory_gives_its_segments_without_markup(tmp_path, encoding, fields):
    data = gzip.compress(TMX.format(encoding).encode(encoding))
    assert read(tmp_path, "a.tmx.gz", data, **fields) == UNITS


@pytest.mark.parametrize(
    "segment, text",
    [
        ('one<ph type="lb">&lt;br/&gt;</ph>two', "one two"),
        ("one.<ut>\\tab</ut><ph/>Two <ph/>three", "one. Two three"),
        ("un<bpt>b</bpt>like<ept>b</ept>ly", "unlikely"),
    ],
)
def test_markup_that_stands_between_words_parts_them(tmp_path, segment, text):
    memory = TMX.format("utf-8").replace("alone", segment)
    assert read(tmp_path, "a.tmx", memory, **NAMES)[1] == (f"{text}!", "")


def test_the_source_language_may_be_given_without_its_region(tmp_path):
    assert (
        read(tmp_path, "a.tmx", TMX.format("utf-8").replace('srclang="en-GB', 'srclang="en'))
        == UNITS
    )


def test_a_language_may_first_appear_late(tmp_path):
    others = '<tu><tuv lang="fr"><seg>un</seg></tuv></tu>' * 200
    text = TMX.format("utf-8").replace("<body>", f"<body>{others}")
    assert read(tmp_path, "a.tmx", text, **NAMES) == UNITS


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.tmx", TMX.replace("NL-nl", "de"), "no language 'nl', only de, en-gb"),
        ("a.tmx", TMX.replace("NL-nl", "en-US"), "'en' as en-gb and en-us"),
        ("a.tmx", TMX[:-9], "as TMX: .*line 9"),
        ("a.xlsx", "en,nl", "cannot read .*a.xlsx as a workbook"),
    ],
    ids=range(4),
)
def test_a_fault_is_named(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, text.format("utf-8"), **NAMES)
