import bz2
import gzip
import lzma

import pytest

from tformer import InputError
from tformer.data.readers.files import read_lines, zip_lines
from tformer.data.writing import write_atomically

LINES = ["één\u2028twee", "", "a\x85b\u2029c\rd\x0c", "\u0a0a 😀"]
TEXT = "\n".join(LINES) + "\n"


@pytest.mark.parametrize(
    "name, data",
    [
        ("clean", TEXT.encode()),
        ("crlf", TEXT.replace("\n", "\r\n").encode()),
        ("cr-cr-lf", TEXT.replace("\n", "\r\r\n").encode()),
        ("bom", TEXT.encode("utf-8-sig")),
        ("utf-16-le", ("\ufeff" + TEXT).encode("utf-16-le")),
        ("utf-16-be", ("\ufeff" + TEXT).encode("utf-16-be")),
        ("no-final-newline", TEXT.encode()[:-1]),
        ("a.gz", gzip.compress(TEXT.encode())),
        ("a.xz", lzma.compress(TEXT.encode())),
        ("a.bz2", bz2.compress(TEXT.encode())),
        ("gzip-without-suffix", gzip.compress(TEXT.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_as_people_save_it_gives_the_same_lines(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert list(read_lines(tmp_path / name, "utf-8")) == LINES


@pytest.mark.parametrize(
    "text, lines",
    [
        ("one\rtwo\rthree\r", ["one", "two", "three"]),
        ("one\rtwo\rthree\r\n", ["one", "two", "three"]),
        ("one\r\rthree\n\n\n", ["one", "", "three", "", ""]),
        ("word\r" * 300_000, ["word"] * 300_000),
        ("a stray\rone\n", ["a stray\rone"]),
        ("a\rb\rc\nd\re\n", ["a\rb\rc", "d\re"]),
        ("x" * 65_535 + "\r\r\ny", ["x" * 65_535, "y"]),
    ],
    ids=range(7),
)
def test_cr_ends_lines_only_in_a_file_that_has_no_lf_lines(tmp_path, text, lines):
    (tmp_path / "a").write_bytes(text.encode())
    assert list(read_lines(tmp_path / "a", "utf-8")) == lines


def test_bytes_of_another_encoding_name_the_file_the_line_and_the_flag(tmp_path):
    (tmp_path / "old.nl").write_bytes(b"a\n" * 70_000 + "één\n".encode("latin-1"))
    with pytest.raises(InputError, match="old.nl, line 70001.*--data.encoding"):
        list(read_lines(tmp_path / "old.nl", "utf-8"))
    assert list(read_lines(tmp_path / "old.nl", "latin-1"))[-1] == "één"


@pytest.mark.parametrize(
    "name, data, message",
    [
        ("cut.gz", gzip.compress(TEXT.encode() * 99)[:-20], "cannot read .*cut.gz"),
        ("fake.xz", b"plain text, not xz", "cannot read .*fake.xz"),
        ("long", b"a\n" + b"x" * 10_000_001, "line 2: a line may have at most 10,000,000"),
    ],
    ids=["cut", "fake", "long"],
)
def test_an_unreadable_file_is_named(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=message):
        list(read_lines(tmp_path / name, "utf-8"))


def test_parallel_files_must_be_equally_long_but_for_blank_lines_at_the_end(tmp_path):
    (tmp_path / "a").write_text("1\n2\n")
    (tmp_path / "b").write_text("x\ny\n\n")
    assert list(zip_lines(tmp_path / "a", tmp_path / "b", "utf-8")) == [("1", "x"), ("2", "y")]
    (tmp_path / "b").write_text("x\ny\n\nz\n")
    with pytest.raises(InputError, match="a has 2 lines and .*b has 4"):
        list(zip_lines(tmp_path / "a", tmp_path / "b", "utf-8"))


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "out").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "out") as file:
        file.write("new")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
