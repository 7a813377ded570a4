"""`evaluate` scores the text that was asked for, or refuses."""

import json
import shutil

import pytest

from tests.helpers import BRIEF, write_pairs


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (folder := tmp_path / "an[other]").mkdir()
    monkeypatch.chdir(folder)


@pytest.mark.parametrize("split", ["test", "valid", "train"])
def test_a_typed_name_starts_here_and_is_what_is_scored(cli, trained, tmp_path, split):
    write_pairs("test", [("sixty", "qqq")])
    found = json.loads(cli("evaluate", f"--checkpoint={trained}", f"--data.{split}=test").out)
    assert found["chrf"] == 0 and found["data"].startswith(f"{tmp_path}/an[other]/test.en")


def test_the_output_counts_the_named_sources_that_were_trained_on(cli, trained, corpus_dir):
    sides = ((corpus_dir / f"train.{x}").read_text().splitlines()[:2] for x in ("en", "nl"))
    write_pairs("mixed", [*zip(*sides, strict=True), ("sixty", "qqq"), ("nil", "nul")])
    found = json.loads(cli("evaluate", f"--checkpoint={trained}", "--data.test=mixed").out)
    assert found["seen_in_training"] == 3


def test_a_typed_pattern_starts_here_too(cli, trained, tmp_path):
    (tmp_path / "an[other]" / "a.csv").write_text("en,nl\nsixty,qqq\n")
    found = json.loads(cli("evaluate", f"--checkpoint={trained}", "--data.test=*.csv").out)
    assert found["chrf"] == 0


def test_a_name_that_is_only_beside_the_runs_data_or_is_not_scored_is_refused(cli, trained):
    assert "no file" in cli("evaluate", f"--checkpoint={trained}", "--data.test=test").err
    flags = "--data.test=numbers:test", "--split=valid"
    assert "would not score --data.test" in cli("evaluate", f"--checkpoint={trained}", *flags).err


def test_training_takes_a_typed_name_from_here_before_the_experiments_folder(
    cli, trained, tmp_path
):
    write_pairs("train", [("sixty", "zestig")])
    flags = f"--experiment={trained}/config.json", "--data.train=train", "--data.valid=valid"
    data = json.loads(cli(*flags, "--data.test=", "--print_config").out)["data"]
    assert (data["train"], data["valid"]) == (f"{tmp_path}/an[other]/train", "valid")


@pytest.mark.slow
def test_a_split_that_has_changed_is_refused_until_it_is_named(cli, trained, corpus_dir):
    shutil.copytree(corpus_dir, "data")
    command = "evaluate", f"--checkpoint={trained}", "--data.dir=data"
    assert cli(*command).out == cli("evaluate", f"--checkpoint={trained}").out
    shutil.copy("data/valid.nl", "data/test.nl")
    result = cli(*command)
    assert (result.status, result.out) == (1, "") and "not what it was" in result.err
    assert json.loads(cli(*command, "--data.test=test").out)["exact_match"] == 0


@pytest.mark.slow
def test_text_is_never_held_out_anew(cli, corpus_dir):
    shutil.copytree(corpus_dir, "books")
    results = cli("--experiment=language_model", "--data.train=books", *BRIEF).out
    command = "evaluate", "--checkpoint=runs/language_model"
    assert json.loads(cli(*command).out).items() < json.loads(results)["valid"].items()
    assert (
        "cannot be told from text that was trained on" in cli(*command, "--data.held_out=0.5").err
    )
    shutil.move("books/valid.nl", ".")
    for flags in ([], ["--data.train=books"]):
        assert "cannot be told from text that was trained on" in cli(*command, *flags).err
