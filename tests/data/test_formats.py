"""Files as people save them give the examples of the clean file, or a message with the cause."""

import csv
import gzip
import io
import json
import lzma

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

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
TABBED = "".join(f"{en}\t{nl}\tignored\n" for en, nl in PAIRS)
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in RECORDS)


def table(header=("id", "en", "nl"), rows=None, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *(rows or (("1", *pair) for pair in PAIRS))])
    return text.getvalue()


def read(folder, name, data=None, sides=2, **fields):
    if data is not None:
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    config = DataConfig(dir=str(folder), train=name, **fields)
    return list(open_corpus(config, "train", sides).examples())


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
        ("a.jsonl", "\n".join(map(json.dumps, PAIRS)), {}),
        ("a.jsonl", "\n".join(json.dumps({"q": en, "a": nl}) for en, nl in PAIRS), {}),
    ],
    ids=range(10),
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


@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
def test_a_tsv_with_the_quotes_of_csv_is_read_right_or_refused(tmp_path, quoting):
    pairs, text = [("one", "een"), ('Say "hi"', '"Hoi", zei hij')], io.StringIO()
    csv.writer(text, delimiter="\t", quoting=quoting).writerows([("en", "nl"), *pairs])
    if quoting == csv.QUOTE_ALL:
        assert read(tmp_path, "a.tsv", text.getvalue(), **NAMES) == pairs
    else:
        with pytest.raises(InputError, match="line 3: a cell's quotes are doubled"):
            read(tmp_path, "a.tsv", text.getvalue(), **NAMES)
        assert read(tmp_path, "a.tsv", format="tsv", **NAMES)[1][0] == '"Say ""hi"""'
    assert read(tmp_path, "a.tsv", format="csv", **NAMES) == pairs


def test_a_tsv_keeps_quotations_without_a_warning(tmp_path, caplog):
    pairs = [('"Yes." "No."', '"Ja.""Nee."'), ('""', 'the "" string')]
    assert read(tmp_path, "a.tsv", "".join(f"{a}\t{b}\n" for a, b in pairs)) == pairs
    assert not caplog.text


def test_a_tsv_keeps_a_quote_that_never_closes(tmp_path):
    assert read(tmp_path, "a.tsv", 'en\tnl\n"a\tb\nc\td"\n', **NAMES) == [('"a', "b"), ("c", 'd"')]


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
    "old-mac.csv": ("en,nl\ra,b\r", "CR alone"),
    "nul.csv": ("en,nl\na,\0", "nul.csv, line 2: a NUL"),
    "old.csv": ("en,nl\none,één".encode("cp1252"), "old.csv, line 2.*--data.encoding"),
    "cut.csv.gz": (gzip.compress(table().encode())[:-9], "cannot read .*cut.csv.gz"),
    "cut.json": (json.dumps(RECORDS)[:-1], "never closes"),
    "cut.jsonl": (JSON_LINES[:-9], "line 4: not JSON"),
    "broken.jsonl": (JSON_LINES + "{en: 1}\n" + JSON_LINES, "line 5: not JSON"),
    "surrogate.json": ('{"en": "a", "nl": "\\ud800"}', "line 1: 'nl' holds half"),
    "deep.json": ('{"a":' * 101 + "1" + "}" * 101, "nest at most 100"),
    "deeper.json": ("[" * 1_000_000, "nest at most 100"),
    "huge.json": ('{"en": "' + "x" * 30_000_000, "at most 10,000,000 characters"),
    "huge.csv": ('en,nl\n"' + "x" * 999 + "\n" + ("x" * 999 + "\n") * 11_000, "line 2.*limit"),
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
    ],
    ids=range(8),
)
def test_columns_are_never_guessed(tmp_path, name, data, fields, message):
    with pytest.raises((InputError, ConfigError), match=message):
        read(tmp_path, name, data, **fields)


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
