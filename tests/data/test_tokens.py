import collections

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.helpers import write_pairs
from tformer import DataConfig, InputError, TokenizerConfig
from tformer.data import token_cache
from tformer.data.corpus import open_split
from tformer.data.files import cache_folder
from tformer.data.packing import pack
from tformer.data.token_cache import PackedCorpus
from tformer.data.tokenizer import tokenizer_for


def corpus_of(folder, pairs):
    write_pairs(folder / "c", pairs)
    config = DataConfig(dir=str(folder), train="c", valid="c", source="en", target="nl")
    return open_split(config, "train")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    corpus = corpus_of(tmp_path_factory.mktemp("text"), [("the cat </s>", "de kat <pad>")] * 20)
    return tokenizer_for(corpus, TokenizerConfig(vocab_size=270))


def pairs_in(batch, tokenizer):
    def side(name, row, segment):
        ids = batch[name][row][batch[f"{name}_segment_ids"][row] == segment]
        assert ids[-1] == tokenizer.end_id
        return tokenizer.decode(ids)

    return [
        (side("source", row, segment), side("target", row, segment))
        for row, segments in enumerate(batch["target_segment_ids"])
        for segment in range(1, segments.max() + 1)
    ]


@given(st.text())
@example("a </s> b <pad><s>")
@example("  tabs\t and  x² 🦄 ")
@example(" ")
def test_any_text_comes_back_exactly_and_is_never_special(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert not {tokenizer.pad_id, tokenizer.start_id, tokenizer.end_id} & set(ids)


def test_an_id_outside_the_vocabulary_is_refused(tokenizer):
    with pytest.raises(InputError, match="id 270"):
        tokenizer.decode([5, 270])


def test_a_small_corpus_gives_a_smaller_vocabulary_and_a_warning(tmp_path, caplog):
    corpus = corpus_of(tmp_path, [("ab", "ab")] * 20)
    assert tokenizer_for(corpus, TokenizerConfig(vocab_size=32000)).vocab_size == 259 + 2
    assert "only 261 of tokenizer.vocab_size=32000" in caplog.text


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 12))))
def test_packing_places_every_pair_once_and_overfills_no_row(pairs):
    lengths = np.array(pairs, int).reshape(-1, 2)
    rows = pack(lengths, (9, 12))
    assert sorted(index for row in rows for index in row) == list(range(len(pairs)))
    assert all((lengths[row].sum(0) <= (9, 12)).all() for row in rows)


def test_sentences_of_natural_lengths_leave_under_five_percent_padding(tmp_path, tokenizer):
    random = np.random.default_rng(0)
    sizes = random.gamma(7, 2, 3000)
    pairs = [("x" * int(n + 1), "y" * int(n * random.uniform(0.9, 1.4) + 1)) for n in sizes]
    packed = PackedCorpus(corpus_of(tmp_path, pairs), tokenizer, 64)
    epoch = packed.batch(0, 1, len(packed))
    assert all((epoch[f"{side}_segment_ids"] == 0).mean() < 0.05 for side in ("source", "target"))


def test_an_epoch_holds_every_usable_pair_once_and_the_rest_is_counted(tmp_path, tokenizer):
    good = [(f"cat {n}", f"kat {n * n}") for n in range(60)]
    bad = [("", "kat"), ("cat", " "), ("cat", "x" * 99)]
    packed = PackedCorpus(corpus_of(tmp_path, bad + good), tokenizer, 20)
    assert "dropped 2 with an empty side, 1 too long" in packed.describe()
    first, second = (pairs_in(packed.batch(0, epoch, len(packed)), tokenizer) for epoch in (1, 2))
    assert collections.Counter(first) == collections.Counter(second) == collections.Counter(good)
    assert first != second and first != pairs_in(packed.batch(1, 1, len(packed)), tokenizer)
    in_steps = [
        pair for step in range(1, 99) for pair in pairs_in(packed.batch(0, step, 7), tokenizer)
    ]
    assert in_steps[:120] == first + second


def test_the_cache_is_reused_until_the_text_or_the_tokenizer_changes(tmp_path, tokenizer, caplog):
    def first_pair(text, tokenizer):
        caplog.clear()
        packed = PackedCorpus(corpus_of(tmp_path, [(text, "kat")]), tokenizer, 16)
        return pairs_in(packed.batch(0, 1, 1), tokenizer)[0][0], "Tokenizing" in caplog.text

    caplog.set_level("INFO", "tformer")
    other = tokenizer_for(corpus_of(tmp_path, [("dog", "hond")]), TokenizerConfig(vocab_size=262))
    assert first_pair("cat", tokenizer) == ("cat", True)
    assert first_pair("cat", tokenizer) == ("cat", False)
    assert first_pair("dog", tokenizer) == ("dog", True)
    assert first_pair("dog", other) == ("dog", True)
    for path in cache_folder("tokens").glob("*/members.npy"):
        path.unlink()
    assert first_pair("dog", other) == ("dog", True)


def test_an_interrupted_build_is_not_taken_for_a_whole_one(tmp_path, tokenizer, monkeypatch):
    corpus = corpus_of(tmp_path, [("interrupted", "gestopt")])
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(token_cache, "pack", None)
        PackedCorpus(corpus, tokenizer, 16)
    batch = PackedCorpus(corpus, tokenizer, 16).batch(0, 1, 1)
    assert pairs_in(batch, tokenizer) == [("interrupted", "gestopt")]
