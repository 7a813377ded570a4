import collections
import os
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import write_pairs
from tformer import DataConfig, ModelConfig, TokenizerConfig
from tformer.config.objectives import objective_spec
from tformer.data import cache
from tformer.data.corpus import Corpus, open_corpus
from tformer.data.packing import examples
from tformer.data.packing.bin_packing import pack
from tformer.data.packing.documents import PackedDocuments
from tformer.data.packing.pairs import PackedPairs
from tformer.data.vocabulary import tokenizer_for


def batch_of(packed, seed, step, rows, part=slice(None)):
    return packed.batch(seed, step, range((step - 1) * rows, step * rows), part)


def corpus_of(folder, pairs):
    write_pairs(folder / "c", pairs)
    return open_corpus(DataConfig(dir=str(folder), train="c", source="en", target="nl"), "train", 2)


def documents_of(texts):
    return Corpus("texts", cache.fingerprint(texts), lambda: zip(texts))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    corpus = corpus_of(tmp_path_factory.mktemp("text"), [("the cat </s>", "de kat <pad>")] * 20)
    return tokenizer_for(corpus, TokenizerConfig(vocab_size=270), objective_spec(ModelConfig()))


def pairs_in(batch, tokenizer):
    def side(name, row, segment):
        segment_ids = batch["source_segment_ids" if name == "source" else "segment_ids"]
        ids = batch[name][row][segment_ids[row] == segment]
        assert ids[-1] == tokenizer.end_id
        return tokenizer.decode(ids)

    return [
        (side("source", row, segment), side("targets", row, segment))
        for row, segments in enumerate(batch["segment_ids"])
        for segment in range(1, segments.max() + 1)
    ]


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 12))))
def test_packing_places_every_pair_once_and_overfills_no_row(pairs):
    lengths = np.array(pairs, int).reshape(-1, 2)
    rows = list(pack(lengths, (9, 12)))
    assert sorted(index for row in rows for index in row) == list(range(len(pairs)))
    assert all((lengths[row].sum(0) <= (9, 12)).all() for row in rows)


def test_sentences_of_natural_lengths_leave_under_five_percent_padding(tmp_path, tokenizer):
    random = np.random.default_rng(0)
    sizes = random.gamma(7, 2, 3000)
    pairs = [("x" * int(n + 1), "y" * int(n * random.uniform(0.9, 1.4) + 1)) for n in sizes]
    packed = PackedPairs(corpus_of(tmp_path, pairs), tokenizer, 64, True)
    epoch = batch_of(packed, 0, 1, len(packed))
    assert all((epoch[f"{side}segment_ids"] == 0).mean() < 0.05 for side in ("source_", ""))


def test_an_epoch_holds_every_usable_pair_once_and_the_rest_is_counted(tmp_path, tokenizer):
    good = [(f"cat {n}", f"kat {n * n}") for n in range(60)]
    bad = [("", "kat"), ("cat", " "), ("cat", "x" * 99)]
    packed = PackedPairs(corpus_of(tmp_path, bad + good), tokenizer, 20, True)
    assert "dropped 2 with an empty side, 1 too long" in packed.describe()
    first, second = (
        pairs_in(batch_of(packed, 0, epoch, len(packed)), tokenizer) for epoch in (1, 2)
    )
    assert collections.Counter(first) == collections.Counter(second) == collections.Counter(good)
    assert first != second and first != pairs_in(batch_of(packed, 1, 1, len(packed)), tokenizer)
    in_steps = [
        pair for step in range(1, 99) for pair in pairs_in(batch_of(packed, 0, step, 7), tokenizer)
    ]
    assert in_steps[:120] == first + second


def test_the_cache_is_reused_until_the_text_or_the_tokenizer_changes(tmp_path, tokenizer, caplog):
    def first_pair(text, tokenizer):
        caplog.clear()
        packed = PackedPairs(corpus_of(tmp_path, [(text, "kat")]), tokenizer, 16, True)
        return pairs_in(batch_of(packed, 0, 1, 1), tokenizer)[0][0], "Tokenizing" in caplog.text

    caplog.set_level("INFO", "tformer")
    dogs = corpus_of(tmp_path, [("dog", "hond")])
    other = tokenizer_for(dogs, TokenizerConfig(vocab_size=262), objective_spec(ModelConfig()))
    assert first_pair("cat", tokenizer) == ("cat", True)
    assert first_pair("cat", tokenizer) == ("cat", False)
    assert first_pair("dog", tokenizer) == ("dog", True)
    assert first_pair("dog", other) == ("dog", True)
    for path in cache.cache_folder("tokens").glob("*/members.npy"):
        path.unlink()
    assert first_pair("dog", other) == ("dog", True)
    for path in cache.cache_folder("tokens").glob("*/tokens.bin"):
        shorter = path.read_bytes()[:-2]
        path.unlink()  # Other tests may still have it mapped.
        path.write_bytes(shorter)
    assert first_pair("dog", other) == ("dog", True)


def test_an_interrupted_build_is_not_taken_for_a_whole_one(tmp_path, tokenizer, monkeypatch):
    corpus = corpus_of(tmp_path, [("interrupted", "gestopt")])
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(examples, "pack", None)
        PackedPairs(corpus, tokenizer, 16, True)
    batch = batch_of(PackedPairs(corpus, tokenizer, 16, True), 0, 1, 1)
    assert pairs_in(batch, tokenizer) == [("interrupted", "gestopt")]


def test_a_large_file_is_hashed_again_when_it_changes_behind_its_old_date(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(time, "time", lambda: 2.0**40)
    path = tmp_path / "text"
    path.write_text("one")
    first, date = cache.file_fingerprint(path), path.stat().st_mtime_ns
    with monkeypatch.context() as patch:
        patch.setattr(cache.hashlib, "file_digest", None)
        assert cache.file_fingerprint(path) == first
    time.sleep(0.05)
    path.write_text("two")
    os.utime(path, ns=(date, date))
    assert cache.file_fingerprint(path) != first


def test_only_a_completion_and_its_end_are_scored(tmp_path, letters):
    packed = PackedPairs(corpus_of(tmp_path, [("abc", "de"), ("a" * 7, "b")]), letters, 8, False)
    batch = batch_of(packed, 0, 1, 1)
    assert "1 too long" in packed.describe() and "source" not in batch
    assert letters.pieces(batch["tokens"][0, :6]) == ["<s>", *"abcde"]
    assert batch["weights"].tolist() == [[0, 0, 0, 1, 1, 1, 0, 0]]
    assert letters.pieces(batch["targets"][0, 3:6]) == ["d", "e", "</s>"]


def test_an_epoch_predicts_each_token_of_each_document_once_from_its_own_past(letters):
    packed = PackedDocuments(documents_of(["abcde", " ", "fg", "h"]), letters, 11)
    cuts = set()
    for step in range(1, 9):
        batch = batch_of(packed, 0, step, 1)
        read, wanted = (letters.pieces(batch[name][0]) for name in ("tokens", "targets"))
        expected = ["<s>a", "ab", "bc", "cd", "de", "e</s>", "<s>f", "fg", "g</s>", "<s>h", "h</s>"]
        assert sorted(map(str.__add__, read, wanted)) == sorted(expected)
        opens = np.diff(batch["segment_ids"][0], prepend=0) == 1
        assert opens.tolist() == [at == 0 or token == "<s>" for at, token in enumerate(read)]
        cuts.add(wanted[0])
    assert len(cuts) > 3 and "dropped 1 empty" in packed.describe()


def test_gaps_follow_berts_shares_and_never_hide_an_end(letters):
    texts = documents_of(["abcdefgh"] * 500)
    batch = batch_of(PackedDocuments(texts, letters, 40, 0.15), 0, 1, 1000)
    text = batch_of(PackedDocuments(texts, letters, 40), 0, 1, 1000)["targets"]
    shown, hidden = (np.take_along_axis(x, batch["places"], 1) for x in (batch["tokens"], text))
    assert batch["weights"].sum() == 0.15 * text.size and (batch["targets"] == hidden).all()
    assert (batch["tokens"] != text).sum() == (shown != hidden).sum()
    assert letters.end_id not in hidden
    assert (shown == letters.mask_id).mean() == pytest.approx(0.8, abs=0.02)
    assert (shown == hidden).mean() == pytest.approx(0.1 + 0.1 / 9, abs=0.02)


def test_a_part_of_a_batch_equals_those_rows_of_the_whole(tmp_path, letters):
    texts = [("abcdefgh" * 3)[n % 7 : n % 11 + 8] for n in range(50)]
    for packed in (
        PackedPairs(corpus_of(tmp_path, zip(texts, texts[::-1], strict=True)), letters, 32, True),
        PackedDocuments(documents_of(texts), letters, 16),
        PackedDocuments(documents_of(texts), letters, 16, 0.5),
    ):
        for part in (slice(0, 2), slice(3, 8), slice(6, 8)):
            whole, own = batch_of(packed, 1, 9, 5), batch_of(packed, 1, 9, 5, part)
            assert {name: x.tolist() for name, x in own.items()} == {
                name: x[part].tolist() for name, x in whole.items()
            }
