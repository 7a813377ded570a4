import functools
import gzip
import hashlib
import http.server

import pytest

from tests.helpers import open_corpus_of, read_corpus, small_config, write_pairs, write_table
from tests.servers import serving
from tformer import DataConfig, Experiment, InputError, TokenizerConfig, text_task
from tformer.data.number_words import dutch, english, split_numbers


def pairs_of(folder, split="train", **fields):
    config = DataConfig(dir=str(folder), train="c", source="en", target="nl", **fields)
    return list(open_corpus_of(Experiment(data=config), split).examples())


def test_a_held_out_split_shares_no_source_with_training(tmp_path):
    pairs = [(f"source {n % 100}", f"target {n}") for n in range(300)]
    write_pairs(tmp_path / "c", pairs)
    train, valid = pairs_of(tmp_path), pairs_of(tmp_path, "valid")
    assert sorted(train + valid) == sorted(pairs) and len(valid) == 15
    assert not {source for source, _ in train} & {source for source, _ in valid}


def test_nor_does_it_share_a_target_or_a_source_in_other_letter_case(tmp_path):
    pairs = [(f"source {n}", f"target {n // 2 if n < 150 else n}") for n in range(200)]
    write_pairs(tmp_path / "c", pairs + [(a.upper(), f"{b}!") for a, b in pairs])
    train, valid = (pairs_of(tmp_path, split, held_out=0.2) for split in ("train", "valid"))
    assert (len(train), len(valid)) == (320, 80)
    assert not {text.lower() for row in train for text in row} & {
        text.lower() for row in valid for text in row
    }


def test_targets_that_are_labels_do_not_empty_either_side(tmp_path):
    write_pairs(tmp_path / "c", [(f"{n}", ["even", "odd"][n % 2]) for n in range(100)])
    assert [len(pairs_of(tmp_path, split)) for split in ("train", "valid")] == [95, 5]


def test_the_end_of_running_text_is_held_out(tmp_path):
    text = "".join(f"line {n}\n" for n in range(60_000))
    (tmp_path / "a.txt").write_text(text)
    data = DataConfig(train=str(tmp_path / "a.txt"), held_out=0.1)
    experiment = Experiment(model=small_config(encoder_layers=0), data=data)
    train, valid = (
        "".join(part for (part,) in open_corpus_of(experiment, split).examples())
        for split in ("train", "valid")
    )
    assert (train, valid) == (text[: int(0.9 * len(text))], text[int(0.9 * len(text)) :])


def test_max_rows_caps_the_training_data_alone(tmp_path):
    write_pairs(tmp_path / "c", [(f"a{n}", f"b{n}") for n in range(9)])
    fields = {"valid": "c", "max_rows": 2, "keep_overlap": True}
    assert [len(pairs_of(tmp_path, split, **fields)) for split in ("train", "valid")] == [2, 9]


def test_max_rows_changes_nothing_that_is_held_out(tmp_path):
    write_pairs(tmp_path / "c", pairs := [(f"a{n}", f"b{n}") for n in range(200)])
    valid = pairs_of(tmp_path, "valid")
    assert pairs_of(tmp_path, "valid", max_rows=100) == valid
    assert pairs_of(tmp_path, max_rows=100) == [each for each in pairs[:100] if each not in valid]

    def text(split, most):
        data = DataConfig(train=str(tmp_path / "c.en"), max_rows=most)
        corpus = open_corpus_of(Experiment(model=small_config(encoder_layers=0), data=data), split)
        return "".join(part for (part,) in corpus.examples())

    whole = (tmp_path / "c.en").read_text()
    assert text("valid", 3) == text("valid", None) and text("train", 3) == "a0\na1\na2\n"
    assert text("train", 199) + text("valid", 199) == whole


def test_only_its_owner_can_open_the_cache_of_held_out_rows(tmp_path, monkeypatch):
    (tmp_path / "tformer").mkdir(0o755)  # As an earlier version left it.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write_pairs(tmp_path / "c", [(f"secret {n}", f"geheim {n}") for n in range(40)])
    pairs_of(tmp_path, "valid")
    assert any("secret" in path.read_text() for path in tmp_path.glob("tformer/*/*.json"))
    assert (tmp_path / "tformer").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "pairs, message",
    [
        ([("", "a"), ("b", " ")], "no row with text on both sides"),
        ([("a", "b"), ("c", "d\0")], r"c\.nl, line 2: a NUL"),
        ([("a", "b")], "too small to hold a part out"),
    ],
)
def test_a_useless_corpus_is_named(tmp_path, pairs, message):
    write_pairs(tmp_path / "c", pairs)
    with pytest.raises(InputError, match=message):
        pairs_of(tmp_path)


def test_downloads_are_checked_and_then_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    files = {"c.en.gz": gzip.compress(b"one\n"), "c.nl": b"een\n"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    sums = [f"{name}={hashlib.sha256(data).hexdigest()}" for name, data in files.items()]
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with serving(handler) as url:
        with pytest.raises(InputError, match="c.nl.*does not match"):
            pairs_of(url, valid="c", checksums=[sums[0], f"c.nl={'0' * 64}"])
        with pytest.raises(InputError, match="but no c.nl"):
            pairs_of(url, valid="c", checksums=sums[:1])
        assert pairs_of(url, "valid", valid="c", checksums=sums) == [("one", "een")]
    assert pairs_of(url, "valid", valid="c", checksums=sums) == [("one", "een")]


@pytest.mark.parametrize(
    "number, in_english, in_dutch",
    [
        (0, "zero", "nul"),
        (22, "twenty-two", "tweeëntwintig"),
        (73, "seventy-three", "drieënzeventig"),
        (88, "eighty-eight", "achtentachtig"),
        (100, "one hundred", "honderd"),
        (314, "three hundred fourteen", "driehonderdveertien"),
        (1001, "one thousand one", "duizend een"),
        (40_000, "forty thousand", "veertigduizend"),
        (101_150, "one hundred one thousand one hundred fifty", "honderdeenduizend honderdvijftig"),
    ],
)
def test_number_words(number, in_english, in_dutch):
    assert (english(number), dutch(number)) == (in_english, in_dutch)


def test_training_never_sees_a_held_out_number_and_short_ones_are_held_out_too():
    train, valid, test = (set(split_numbers()[split]) for split in ("train", "valid", "test"))
    assert not (train & valid or train & test or valid & test)
    assert {len(str(number)) for number in test} == {2, 3, 4, 5, 6}
    assert set(range(21)) <= train and max(train) <= 999_999


def test_a_source_with_most_of_the_rows_stays_in_training(tmp_path):
    write_pairs(tmp_path / "c", [(f"p{n}" if n < 3 else "Poem:", f"t{n}") for n in range(100)])
    data = DataConfig(dir=str(tmp_path), train="c", source="en", target="nl", held_out=0.45)
    assert len(list(open_corpus_of(Experiment(data=data), "valid").examples())) == 1


def test_a_list_of_names_may_be_longer_than_a_files_name(tmp_path):
    names = [f"a rather long name for part number {n} of the corpus.tsv" for n in range(10)]
    for number, name in enumerate(names):
        (tmp_path / name).write_text(f"{number}\tx")
    assert read_corpus(tmp_path, ",".join(names)) == [(str(n), "x") for n in range(10)]


def test_a_huge_pair_is_dropped_and_shapes_neither_the_vocabulary_nor_validation(tmp_path):
    def task(name, pairs):
        write_table(tmp_path / name, pairs)
        data = DataConfig(dir=str(tmp_path), train=name, held_out=0.5, max_length=32)
        return text_task(Experiment(data=data, tokenizer=TokenizerConfig(vocab_size=270)))

    pairs = [("one", "een"), ("two", "twee")]
    for word in "qrs":  # By its text alone, one of these would be held out.
        found = task("huge.tsv", [*pairs, (f"{word}z " * 400_000, "x")]).tokenizer
        assert found.to_json() == task("small.tsv", pairs).tokenizer.to_json()
