"""Files as people save them give the examples of the clean file, or a message with the cause."""

import csv
import gzip
import io
import json
import lzma

import pandas
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import read_corpus as read
from tests.helpers import write_pairs
from tformer import ConfigError, DataConfig, InputError
from tformer.data.corpus import open_corpus

PAIRS = [
    ("null", "NA"),
    ("007", "2020-01-01"),
    ('"Hi," he said; twice', "één\u2028a\u2029b\x85c\rd"),
    ("a </s> b <pad>", " x² 🦄"),
]
NAMES = {"source": "en", "target": "nl"}
RECORDS = [{"id": 1, "en": en, "nl": nl} for en, nl in PAIRS]
FRAME = pandas.DataFrame(RECORDS)
TABBED = "".join(f"{en}\t{nl}\tignored\n" for en, nl in PAIRS)
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in RECORDS)


def table(header=("id", "en", "nl"), rows=None, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *(rows or (("1", *pair) for pair in PAIRS))])
    return text.getvalue()


SAME = {
    "clean.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "sep.csv": "sep=|\r\n" + table(delimiter="|"),
    "title.csv": 'My "best, en pairs\n,,\n\n' + table() + ",,\n\n",
    "title-of-one-name.csv": "NL\n" + table(delimiter=";"),
    "spaces.csv": table(("ID", "EN ", " Nl")),
    "CAPITALS.CSV": table(),
    "bom.csv": table().encode("utf-8-sig"),
    "packed.CSV.GZ": gzip.compress(table().encode()),
    "no-final-newline.csv": table().rstrip(),
    "trailing-commas.csv": table(rows=[("1", *pair, "", "") for pair in PAIRS]),
    "unicode-text.txt": table(delimiter="\t").encode("utf-16"),
    "header.tsv": "en\tnl\tnote\n" + TABBED,
    "lines.jsonl": JSON_LINES,
    "blank-lines.jsonl": "\n" + JSON_LINES.replace("}\n", "}\r\n\r\n"),
    "lines.json": JSON_LINES,
    "lines.jsonl.xz": lzma.compress(JSON_LINES.encode()),
    "array.json": json.dumps(RECORDS),
    "pretty.json": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "wrapped-lists.json": json.dumps({"columns": ["en", "nl"], "data": PAIRS}),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    **{f"pandas-{x}.json": FRAME.to_json(orient=x) for x in ("columns", "index", "split", "table")},
    "lists-beside-a-title.json": json.dumps({"title": "x"} | FRAME.to_dict("list")),
    "lists-inside.json": json.dumps({"version": 1, "data": FRAME.to_dict("list")}),
    "rows-inside.json": json.dumps({"data": {"rows": RECORDS}}),
    "named-rows.json": FRAME.set_axis([*"abcd"]).to_json(),
    "named-rows-by-index.json": FRAME.set_axis([*"abcd"]).to_json(orient="index"),
    "cr-cr-lf.csv": table(lineterminator="\r\r\n"),
    "cr-cr-lf.tsv": ("en\tnl\tnote\n" + TABBED).replace("\n", "\r\r\n"),
    "nested.json": json.dumps([{"translation": {"NL": nl, "en": en}} for en, nl in PAIRS]),
}


@pytest.mark.parametrize("name", SAME)
def test_columns_by_name(tmp_path, name):
    assert read(tmp_path, name, SAME[name], **NAMES) == PAIRS


@pytest.mark.parametrize(
    "name, data, fields",
    [
        ("a.txt", TABBED, {}),
        ("a.tsv", "\n" + TABBED.replace("\n", "\r\n\t\t\r\n"), {"source": "1", "target": "2"}),
        ("a.csv", table().partition("\n")[2], {"source": "2", "target": "3"}),
        ("a.csv", table(delimiter=";").partition("\n")[2], {"source": "2", "target": "3"}),
        ("a.csv", TABBED, {"format": "tsv"}),
        ("a.txt", TABBED.replace("\t", "|"), {"delimiter": "|"}),
        ("a.dat", JSON_LINES, {"format": "json", "source": "2", "target": "3"}),
        ("a.json", json.dumps(PAIRS), {}),
        ("a.json", FRAME[["en", "nl"]].to_json(), {}),
        ("a.json", FRAME[["en", "nl"]].set_axis([*"abcd"]).to_json(), {}),
        ("a.json", pandas.DataFrame(PAIRS).to_json(orient="index"), {}),
        ("a.jsonl", "\n".join(map(json.dumps, PAIRS)), {}),
        ("a.jsonl", "\n".join(json.dumps({"q": en, "a": nl}) for en, nl in PAIRS), {}),
    ],
    ids=range(13),
)
def test_columns_by_number(tmp_path, name, data, fields):
    assert read(tmp_path, name, data, **fields) == PAIRS


def test_parquet(tmp_path):
    rows = [{"id": 1, "translation": {"en": en, "nl": nl}} for en, nl in PAIRS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    (tmp_path / "a.parquet").rename(tmp_path / "[a].parquet")
    assert read(tmp_path, "[a].parquet", **NAMES) == PAIRS
    packed = gzip.compress((tmp_path / "[a].parquet").read_bytes())
    assert read(tmp_path, "b.parquet.gz", packed, **NAMES) == PAIRS


def test_a_title_that_is_a_columns_name_is_left_out_with_a_warning(tmp_path, caplog):
    assert read(tmp_path, "a.csv", "Dutch,\nEnglish,Dutch\none,een\n", 1, target="dutch") == [
        ("een",)
    ]
    assert "line 2 is the header" in caplog.text


def test_files_may_list_their_fields_in_different_orders(tmp_path):
    (tmp_path / "a.json").write_text('{"en": "one", "nl": "een"}')
    (tmp_path / "b.json").write_text('{"nl": "twee", "en": "two"}')
    assert read(tmp_path, "*.json") == [("one", "een"), ("two", "twee")]


def test_json_numbers_stay_as_written_and_missing_cells_are_empty(tmp_path):
    data = '{"en": 1.50, "nl": true}\n{"en": null, "nl": NaN}\n{"nl": "b"}'
    assert read(tmp_path, "a.json", data, **NAMES) == [("1.50", "true"), ("", ""), ("", "b")]


CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\0\r")).map("x{}".format)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1), st.sampled_from(",;\t"))
def test_whatever_the_standard_library_writes_comes_back(tmp_path_factory, pairs, delimiter):
    folder = tmp_path_factory.mktemp("any")
    assert read(folder, "a.csv", table(("en", "nl"), pairs, delimiter=delimiter), **NAMES) == pairs
    assert read(folder, "a.json", json.dumps(pairs)) == pairs


@pytest.mark.parametrize("indent", [None, 1])
def test_json_rows_and_csv_cells_may_span_many_blocks(tmp_path, indent):
    pairs = [(f"é{n}" * (n % 97), "\\n\n" * (200_000 if n == 900 else 1)) for n in range(3000)]
    pairs = [(f"a{en}", f"b{nl}") for en, nl in pairs]
    rows = [{"n": [1e-7, None, False], "en": en, "nl": nl} for en, nl in pairs]
    assert read(tmp_path, "a.json", json.dumps(rows, indent=indent), **NAMES) == pairs
    assert read(tmp_path, "a.csv", table(("en", "nl"), pairs), **NAMES) == pairs


REFUSED = {
    "open-quote.csv": ('en,nl\na,b\n"c,d\ne,f\n', "line 3: a quoted cell does not close"),
    "late-quote.csv": ('en,nl\n"c,d\n"e",f\n', "line 2: a quoted cell does not close"),
    "extra.csv": ('Title\nen,nl\n"a\na",b\nc,d,e\n', "line 5: 3 cells"),
    "extra.tsv": ("en\tnl\na\tb\tc\n", "line 2: 3 cells"),
    "unknown.csv": ("Title\n\nen;de;fr\na;b;c\n", "no column 'nl'.*'en', 'de', 'fr'"),
    "neither.csv": ("Title\nsource,target\na,b\n", "no column 'en'.*'source', 'target'"),
    "twice.csv": ("en,nl,NL\na,b,c\n", "several columns named 'nl'"),
    "unknown.json": ('{"translation": {"en": "a", "ro": "b"}}', "'nl'.*'translation.ro'"),
    "empty.csv": ("", "empty.csv has no row with text"),
    "header-only.csv": ("en,nl\n", "header-only.csv has no row with text"),
    "empty.json": ("[]", "empty.json has no row with text"),
    "binary.txt": (b"\x89PNG\r\n\x1a\n\0\0", "binary.txt, line 1.*binary"),
    "markup.xliff": ('<?xml version="1.0"?>\n<xliff>', "is XML, not a table"),
    "book.pdf": (b"%PDF-1.7\n\xe2\xe3", "book.pdf: unpack it or save it as text"),
    "ragged.json": ('{"en": ["a", "b"], "nl": ["c", "d", "e"]}', "columns of 2 and of 3 cells"),
    "nul.csv": ("en,nl\na,\0", "nul.csv, line 2: a NUL"),
    "old.csv": (
        "en,nl\none,één".encode("cp1252"),
        "line 2.*--data.encoding=cp1252. That applies to every file",
    ),
    "cut.csv.gz": (gzip.compress(table().encode())[:-9], "cannot read .*cut.csv.gz"),
    "cut.json": (json.dumps(RECORDS)[:-1], "never closes"),
    "cut.jsonl": (JSON_LINES[:-9], "line 4: not JSON"),
    "broken.jsonl": (JSON_LINES + "{en: 1}\n" + JSON_LINES, "line 5: not JSON"),
    "surrogate.json": ('{"en": "a", "nl": "\\ud800"}', "line 1: 'nl' holds half"),
    "deep.json": ('{"a":' * 101 + "1" + "}" * 101, "nest at most 100"),
    "deeper.json": ("[" * 1_000_000, "nest at most 100"),
    "huge.json": ('{"en": "' + "x" * 30_000_000, "at most 10,000,000 characters"),
    "huge.csv": (
        'en,nl\n"' + "x" * 999 + "\n" + ("x" * 999 + "\n") * 11_000,
        "line 2: a quoted cell runs on past",
    ),
    "fake.parquet": ("en,nl\n", "cannot read .*fake.parquet as Parquet"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_fault_is_named(tmp_path, name):
    with pytest.raises(InputError, match=REFUSED[name][1]):
        read(tmp_path, name, REFUSED[name][0], **NAMES)


@pytest.mark.parametrize(
    "name, data, fields, message",
    [
        ("a.csv", table(), {}, "say with --data.source.*'id', 'en', 'nl'"),
        ("a.json", JSON_LINES, {}, "say with --data.source.*'id', 'en', 'nl'"),
        ("a.txt", TABBED, {"source": "1", "target": "4"}, "no column '4'"),
        ("a.txt", TABBED, NAMES, "no column 'en': choose by name, or by number"),
        ("a.txt", "a,b\n", {}, "--data.delimiter.*no column '2'"),
        ("a.txt", TABBED, {"source": "0", "target": "1"}, "from 1, not from 0"),
        ("a.csv", "Hi, Tom;Hoi, Tom\n", {"source": "1", "target": "2"}, "set --data.delimiter"),
        ("a.csv", "id,nl\n1,example.en\n", NAMES, "no column 'en'"),
        ("a.tsv", "\ten\tnl\n0\tone\teen\n", {}, "say with --data.source.*'', 'en', 'nl'"),
        ("a.tsv", "\ten\tnl\nfirst\tone\teen\n", {}, "say with --data.source.*'', 'en', 'nl'"),
        ("a.tsv", "id\ten\tnl\n7\tone\teen\n", {}, "say with --data.source.*'id', 'en', 'nl'"),
        ("a.txt", "0\tone\teen\n1\ttwo\ttwee\n", {}, "say with --data.source.*'0', 'one', 'een'"),
        ("a.tsv", "en\tnl\n1\tone\teen\n", {}, "say with --data.source.*'en', 'nl'"),
        ("a.tsv", "a\tb\n" * 200 + "c\td\re\tf\r", {}, "line 201: rows end in CR alone"),
    ],
    ids=range(14),
)
def test_columns_are_never_guessed(tmp_path, name, data, fields, message):
    with pytest.raises((InputError, ConfigError), match=message):
        read(tmp_path, name, data, **fields)


def test_a_file_of_one_record_is_that_record(tmp_path):
    for record in (
        {"en": "a", "nl": "b", "tags": ["x", "y"]},
        {"translation": {"en": "a", "nl": "b"}},
    ):
        assert read(tmp_path, "a.json", json.dumps(record), **NAMES) == [("a", "b")]
    assert read(tmp_path, "a.json", FRAME["en"].to_json(), 1) == [(en,) for en, _ in PAIRS]


def test_numbers_may_be_the_sources_of_a_table_with_two_columns(tmp_path):
    assert read(tmp_path, "a.tsv", "1\teen\n2\ttwee\n") == [("1", "een"), ("2", "twee")]


@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_lines_may_end_in_cr_alone_for_every_reader(tmp_path, ending):
    pairs = [("one", "een"), ("two", "twee")]
    assert read(tmp_path, "a.csv", f"en,nl\rone,een\rtwo,twee\r{ending}", **NAMES) == pairs
    assert read(tmp_path, "a.tsv", f"one\teen\rtwo\ttwee\r{ending}") == pairs
    [(text,)] = read(tmp_path, "a.txt", f"one\rtwo\rthree\r{ending}", 1)
    assert text.split("\n")[:3] == ["one", "two", "three"] and "\r" not in text


def test_an_object_around_the_rows_may_be_longer_than_a_row(tmp_path):
    rows = [{"en": f"{n} " * 40, "nl": f"{n}"} for n in range(60_000)]
    found = read(tmp_path, "a.json", json.dumps({"data": rows, "version": 1}), **NAMES)
    assert (tmp_path / "a.json").stat().st_size > 15_000_000
    assert found == [(row["en"], row["nl"]) for row in rows]


def test_the_parts_of_a_long_list_are_no_columns(tmp_path):
    row = json.dumps({"vector": [0] * 1000, "en": "one", "nl": "een"})
    assert read(tmp_path, "a.jsonl", f"{row}\n{row}", **NAMES) == [("one", "een")] * 2
    with pytest.raises(InputError, match="no column 'vector.101'"):
        read(tmp_path, "a.jsonl", source="en", target="vector.101")


def test_commas_part_several_names_unless_one_name_holds_them(tmp_path):
    for name in ("b.tsv", "a.tsv", "c,d.tsv"):
        (tmp_path / name).write_text(f"{name[0]}\tx\n")
    for name in ("real", "made"):
        write_pairs(tmp_path / name, [(name, "x")])
    assert read(tmp_path, "b.tsv, a.tsv,c,d.tsv") == [("b", "x"), ("a", "x"), ("c", "x")]
    assert read(tmp_path, "real,made", **NAMES) == [("real", "x"), ("made", "x")]
    assert read(tmp_path, "*.tsv", valid="a.tsv,b.tsv") == [("c", "x")]
    with pytest.raises(InputError, match="no file [^ ]*/typo.tsv,"):
        read(tmp_path, "a.tsv,typo.tsv")
    with pytest.raises(InputError, match="real is the prefix of line-aligned files and a.tsv is"):
        read(tmp_path, "real,a.tsv", **NAMES)


def test_files_that_hold_no_text_are_passed_over_and_change_no_fingerprint(tmp_path, caplog):
    (tmp_path / "book.txt").write_text("Once\n")
    before = open_corpus(DataConfig(train=str(tmp_path)), "train", 1).fingerprint
    for name in ("Thumbs.db", "cover.JPG", "desktop.ini", "~$book.xlsx"):
        (tmp_path / name).write_bytes(b"\xd0\xcf\x11\xe0\0")
    corpus = open_corpus(DataConfig(train=str(tmp_path)), "train", 1)
    assert (list(corpus.examples()), corpus.fingerprint) == ([("Once\n",)], before)
    assert "Passing over" in caplog.text and "Thumbs.db" in caplog.text


def test_a_text_alone_comes_from_its_column_or_language(tmp_path):
    dutch = [(nl,) for _, nl in PAIRS]
    assert read(tmp_path, "a.txt", TABBED, 1, target="2") == dutch
    assert read(tmp_path, "a.csv", table(), 1, source="nl") == dutch
    assert read(tmp_path, "a.json", json.dumps([nl for (nl,) in dutch]), 1) == dutch
    rows = [{"url": "x", "text": nl} for (nl,) in dutch]
    assert read(tmp_path, "b.json", json.dumps(rows), 1) == dutch
    (tmp_path / "c.nl").write_bytes("\n".join(nl for (nl,) in dutch).encode())
    assert read(tmp_path, "c", None, 1, target="nl") == dutch
    assert read(tmp_path, "c.nl", None, 1, documents="lines") == dutch


def test_a_folder_and_a_glob_give_their_files_in_order(tmp_path):
    root = tmp_path / "my [books]"
    (root / "b").mkdir(parents=True)
    files = {"b/c.txt.gz": gzip.compress(b"c\n"), "a.txt": b"a\r\nb", ".DS_Store": b"\0", "d": b"d"}
    for name, data in files.items():
        (root / name).write_bytes(data)
    assert read(tmp_path, root.name, None, 1) == [("a\nb\n",), ("c\n",), ("d\n",)]
    assert read(root, "**/*.txt*", None, 1) == [("a\nb\n",), ("c\n",)]
    assert read(root, ".", None, 1, valid="b", test="d") == [("a\nb\n",)]
    assert read(root, ".", None, 1, max_rows=1) == [("a\n",)]
    with pytest.raises(InputError, match=r"no file .*\*.md"):
        read(root, "*.md", None, 1)


@pytest.mark.parametrize("unit", ["abcd\r\n", "word ", "日"])
def test_running_text_of_any_size_is_cut_up_and_nothing_is_lost(tmp_path, unit):
    parts = [text for (text,) in read(tmp_path, "a.txt", unit * 300_000 + "\n", 1)]
    assert "".join(parts) == unit.replace("\r", "") * 300_000 + "\n"
    assert len(parts) > 1 and all(part[-1] == unit[-1] for part in parts[:-1])
