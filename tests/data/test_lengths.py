"""Pairs that are too long to train on, sources that are too long to read, and long outputs."""

import dataclasses
import json
import re

import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given

import tformer
from tests.helpers import BRIEF_TRANSLATION, write_table
from tformer.data.lengths import Lengths, in_pieces
from tformer.data.scripts import joined

LETTERS = {"tokenizer.kind": "characters"}


@pytest.fixture
def corpus(tmp_path):
    """Of its 100 training pairs, 10 have targets of 150 characters."""
    write_table(
        tmp_path / "train.tsv", [(f"{n}", "x" * (150 if n < 10 else 5)) for n in range(100)]
    )
    write_table(tmp_path / "valid.tsv", [("a", "b")])
    return {"dir": str(tmp_path), "train": "train.tsv", "valid": "valid.tsv"}


def recipe(corpus, overrides=None):
    data = {f"data.{name}": value for name, value in corpus.items()}
    return tformer.load_experiment("translation", data | LETTERS | (overrides or {}))


def test_a_length_that_the_user_did_not_choose_may_not_drop_many_pairs(corpus):
    by_default = tformer.Experiment(
        data=tformer.DataConfig(**corpus), tokenizer=recipe(corpus).tokenizer
    )
    for experiment in (recipe(corpus), by_default):
        with pytest.raises(tformer.InputError, match="10 of the 100 .*max_length=151 to keep all"):
            tformer.text_task(experiment)


def test_a_length_that_the_user_chose_may_though_it_is_the_recipes_own(corpus):
    replaced = dataclasses.replace(recipe(corpus).data, max_length=96)
    for experiment in (
        recipe(corpus, {"data.max_length": 96}),
        dataclasses.replace(recipe(corpus), data=replaced),
        dataclasses.replace(recipe(corpus), data=tformer.DataConfig(**corpus, max_length=128)),
    ):
        assert tformer.text_task(experiment).lengths.source == 3


@pytest.mark.slow
def test_the_results_count_the_pairs_that_were_too_long(cli, corpus, tmp_path):
    flags = [f"--data.{name}={value}" for name, value in corpus.items()]
    flags += ["--tokenizer.kind=characters", "--data.max_length=96", f"--workdir={tmp_path}/run"]
    assert json.loads(cli(*BRIEF_TRANSLATION, *flags).out)["valid"]["dropped_too_long"] == 10


@pytest.mark.slow
def test_targets_much_longer_than_their_sources_come_out_whole(cli, tmp_path):
    pairs = [(word, " ".join(f"{word}{n}" for n in range(25))) for word in ("a", "b")]
    write_table(tmp_path / "pairs.tsv", pairs)
    flags = "--data.train=pairs.tsv --data.valid=pairs.tsv --data.keep_overlap --train.steps=300"
    flags += " --model.d_model=32 --model.d_ff=64 --model.dropout=0 --tokenizer.kind=characters"
    where = f"--data.dir={tmp_path}", f"--workdir={tmp_path}/run", "--train.batch_tokens=192"
    results = json.loads(cli(*BRIEF_TRANSLATION, *flags.split(), *where).out)["valid"]
    assert (results["exact_match"], results["cut_outputs"]) == (1, 0)
    assert tformer.load(tmp_path / "run").translate(["b"]) == [pairs[1][1]]


@given(st.lists(st.tuples(st.integers(1, 500), st.integers(1, 500)), min_size=1))
def test_no_pair_of_training_would_be_cut(pairs):
    lengths = Lengths.of_pairs(*np.transpose(pairs), ["One."])
    assert all(
        source <= lengths.source and target <= lengths.output(source) for source, target in pairs
    )


@pytest.mark.parametrize(
    "text, most, sentences, expected",
    [
        ('He left. "Why?" She knew!', 20, 1, ["He left.", '"Why?"', "She knew!"]),
        (
            "Dr. J. Doe paid 3.50, e.g. today. Yes.",
            40,
            1,
            ["Dr. J. Doe paid 3.50, e.g. today.", "Yes."],
        ),
        ("Am 3. Mai, z. B. in Fig. 2. ja.", 40, 1, ["Am 3. Mai, z. B. in Fig. 2.", "ja."]),
        ("a dog runs . a cat sits .", 20, 1, ["a dog runs .", "a cat sits ."]),
        ("狗跑了。「为什么？」猫坐着。", 9, 1, ["狗跑了。", "「为什么？」", "猫坐着。"]),
        ("वह गया। वह आई।", 9, 1, ["वह गया।", "वह आई।"]),
        ("One. Two. Six. Ten.", 10, None, ["One. Two.", "Six. Ten."]),
        ("if so, then it is all well", 20, 1, ["if so,", "then it is all well"]),
    ],
)
def test_a_long_source_is_split_at_sentence_ends_first(text, most, sentences, expected):
    assert in_pieces(text, lambda piece: len(piece) <= most, sentences) == expected


@given(st.text("ab .,!\n。猫").filter(str.strip), st.integers(1, 9), st.sampled_from([1, 2, None]))
def test_the_pieces_fit_and_leave_no_text_out(text, most, sentences):
    pieces = in_pieces(text, lambda piece: len(piece) <= most, sentences)
    assert all(0 < len(piece) <= most for piece in pieces)
    assert re.sub(r"\s", "", "".join(pieces)) == re.sub(r"\s", "", text)


def test_translated_pieces_are_joined_as_their_script_joins_sentences():
    assert (
        joined(["Ja.", " Nee. "]) == "Ja. Nee."
        and joined(["“好。”", "不！", "行"]) == "“好。”不！行"
    )
