import gzip
import json

import pytest

from tests.helpers import BRIEF_TRANSLATION, open_corpus_of, small_config, write_table
from tformer import DataConfig, Experiment, InputError

PAIRS = [(f"source {n}", f"target {n}") for n in range(40)]


def text_of(folder, split, **fields):
    data = DataConfig(dir=str(folder), train="books", **fields)
    corpus = open_corpus_of(Experiment(model=small_config(encoder_layers=0), data=data), split)
    return "".join(part for (part,) in corpus.examples())


def book(name, lines=100):
    return "".join(f"{name} {n}\n" for n in range(lines))


@pytest.fixture
def tables(tmp_path):
    write_table(tmp_path / "train.tsv", [*PAIRS, PAIRS[0]])
    write_table(tmp_path / "valid.tsv", [(" SOURCE 0", "Target 0"), ("source 1", "another")])
    write_table(tmp_path / "test.tsv", PAIRS[-3:])
    return {"dir": str(tmp_path), **{x: f"{x}.tsv" for x in ("train", "valid", "test")}}


def test_whole_pairs_of_the_other_splits_are_left_out_of_training(tables):
    def rows(**fields):
        return list(
            open_corpus_of(Experiment(data=DataConfig(**tables | fields)), "train").examples()
        )

    assert rows() == PAIRS[1:-3]
    assert not set(rows(valid="")) & set(PAIRS[-3:])
    with pytest.raises(InputError, match="100% of .* in data.valid.*--data.keep_overlap"):
        rows(valid="train.tsv")
    assert rows(valid="train.tsv", keep_overlap=True) == [*PAIRS, PAIRS[0]]


@pytest.mark.slow
def test_the_results_count_them(cli, tables, tmp_path):
    flags = [f"--data.{name}={value}" for name, value in tables.items()]
    results = json.loads(cli(*BRIEF_TRANSLATION, *flags, f"--workdir={tmp_path}/run").out)
    assert results["valid"]["dropped_overlap"] == 5


def test_a_second_copy_of_a_book_does_not_teach_its_held_out_end(tmp_path):
    (tmp_path / "books").mkdir()
    long = book("moby", 60_000)  # Several documents.
    (tmp_path / "books/a.txt").write_text(long)
    (tmp_path / "books/b.txt.gz").write_bytes(gzip.compress(long.replace("\n", "\r\n").encode()))
    train, valid = (text_of(tmp_path, split) for split in ("train", "valid"))
    assert train + valid == long and len(valid) > 1000


def test_a_copy_of_the_test_book_is_neither_trained_on_nor_held_out(tmp_path):
    (tmp_path / "books").mkdir()
    for path, name in {"books/a": "emma", "books/b": "moby", "test": "moby"}.items():
        (tmp_path / f"{path}.txt").write_text(book(name))
    train, valid = (text_of(tmp_path, split, test="test.txt") for split in ("train", "valid"))
    assert train + valid == book("emma")
    assert "moby" not in text_of(tmp_path, "train", valid="test.txt", max_rows=150)
