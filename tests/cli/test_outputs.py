"""No command replaces what it reads, or a page or report that it did not write."""

import sys

import pytest
import sacrebleu

import tformer
from tests.helpers import ROOT, contents
from tformer.cli.main import main


@pytest.mark.parametrize(
    "words",
    [
        "translate --input=text --output=text",
        "translate --input=text --output=link",
        "score --input=other --sources=text --output=./text",
        "translate --input=text --output=copy/config.json",
        "score --input=text --output=copy/results.json",
        "score --flagfile=flags --output=flags",
    ],
)
def test_an_output_that_is_also_an_input_is_refused(
    cli, copy_of_trained, tmp_path, monkeypatch, words
):
    monkeypatch.chdir(tmp_path)
    for name in ("text", "other"):
        (tmp_path / name).write_text("sixty\tzestig\n")
    (tmp_path / "flags").write_text("--input=text\n")
    (tmp_path / "link").symlink_to("text")
    before = contents(tmp_path)
    result = cli(*words.split(), "--checkpoint=copy")
    assert result.status == 1 and "also read as" in result.err and contents(tmp_path) == before


def test_nor_may_it_be_the_file_behind_stdin_but_it_may_lie_in_the_run(
    cli, copy_of_trained, monkeypatch
):
    command = ["translate", f"--checkpoint={copy_of_trained}", f"--output={copy_of_trained}/out"]
    assert [cli(*command, stdin=b"sixty").status for _ in range(2)] == [0, 0]
    with (copy_of_trained / "out").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert main(command) == 1
    assert (copy_of_trained / "out").read_text() == "zestig\n"


def test_a_page_replaces_only_a_page(cli, tmp_path):
    from tformer.explain.rendering import toy_page

    output = tmp_path / "index.html"
    assert [cli("explain", f"--output={output}").status for _ in range(2)] == [0, 0]
    output.write_text("<p>Mine</p>")
    assert "did not write it" in cli("explain", f"--output={output}").err
    with pytest.raises(tformer.InputError, match="did not write it"):
        toy_page("a").save(output)
    assert output.read_text() == "<p>Mine</p>"


@pytest.mark.parametrize("name", ["index.html", "table.csv", "table.md", "table.tex"])
def test_a_report_replaces_only_a_report(cli, trained, tmp_path, name):
    command = "report", f"--workdir={trained}", f"--output={tmp_path}/report"
    assert [cli(*command).status for _ in range(2)] == [0, 0]
    (tmp_path / "report" / name).write_text("rank,mine\n")
    before = contents(tmp_path)
    assert f"{name} exists, and tformer did not write it" in cli(*command).err
    with pytest.raises(tformer.InputError, match="did not write it"):  # Before any trial trains.
        tformer.sweep(ROOT / "tests" / "sweeps" / "line.py", tmp_path, [{}])
    assert contents(tmp_path) == before


def test_the_run_folder_keeps_the_translations_that_were_scored(cli, corpus_dir, trained):
    sources, outputs, references = (
        (trained / "scored" / f"test.{name}.txt").read_text("utf-8")
        for name in ("sources", "translations", "references")
    )
    assert [sources, references] == [
        (corpus_dir / f"test.{x}").read_text("utf-8") for x in ("en", "nl")
    ]
    assert cli("translate", f"--checkpoint={trained}", f"--input={corpus_dir}/test").out == outputs
    chrf = sacrebleu.corpus_chrf(outputs.splitlines(), [references.splitlines()]).score
    assert chrf == tformer.load(trained).results["test"]["chrf"]
    assert (trained / "scored").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "name, text, flags",
    [
        ("x.csv", 'A title\nNL;En\nx;sixty\n;\ny;\nz;"ninety"\n', []),
        ("x.jsonl", '{"t": {"en": "sixty"}}\n{"t": {}}\n{"t": {"en": "ninety"}}\n', []),
        ("x.tsv", "a\tsixty\nb\t\nc\tninety\n", ["--data.source=2"]),
        ("x.txt", "a|text\na|sixty\nb|\nc|ninety\n", ["--data.source=text", "--data.delimiter=|"]),
        ("x.csv", "sixty\n\nninety\n", ["--data.format=text"]),
    ],
)
def test_translate_reads_the_column_that_training_read(cli, trained, tmp_path, name, text, flags):
    (path := tmp_path / name).write_text(text)
    expected = cli("translate", f"--checkpoint={trained}", stdin=b"sixty\n\nninety\n").out
    assert cli("translate", f"--checkpoint={trained}", f"--input={path}", *flags).out == expected


def test_translate_never_writes_over_a_file_that_a_prefix_or_a_glob_names(cli, trained, tmp_path):
    (path := tmp_path / "mine.en").write_text("sixty\n")
    for name in ("mine", "*.en"):
        result = cli(
            "translate", f"--checkpoint={trained}", f"--input={tmp_path}/{name}", f"--output={path}"
        )
        assert "also read as --input" in result.err and path.read_text() == "sixty\n"
