import gzip
import importlib.metadata
import json
import sys

import pytest

import tformer
from tests.helpers import ROOT, rows_of
from tformer.config.experiment import specs


@pytest.mark.parametrize(
    "argv, message",
    [
        ("--model.dmodel=8", "Did you mean: model.d_model"),
        ("--model.d_model=wide", "model.d_model must be a whole number, not 'wide'"),
        ("--model.num_heads=7", "does not divide"),
        ("--model.decoder_layers=0", "reads one text"),
        ("--model.bias=maybe", "model.bias"),
        ("--experiment=grokking --options.modulo=5", "options.modulus"),
        ("--experiment=translation", "--data.train=FILE"),
        ("--data.source=", "both --data.source and --data.target"),
        ("--experiment=translation --data.train=hf:wmt14", "hf:NAME"),
        ("--data.train=pairs.csv", "add --experiment=translation"),
        ("translate --text=one", "has --help, --checkpoint, --step, --experiment, --dtype"),
        ("--tokenizer.file=missing.json", "cannot read the tokenizer"),
        ("fill --checkpoint=x --text=a --top=0", "flag --top=0: 0 is not a positive"),
        ("--model.vocab_size=999", "use --tokenizer.vocab_size"),
        ("--model.positions=learned --model.max_positions=8", "more than model.max_positions"),
        ("--train.batch_tokens=8", "must hold a row"),
        ("--learning_rate=1", "did you mean --optimizer.learning_rate"),
        ("--checkpoint=./nowhere translate", "not a run folder"),
        ("--train.steps", "Missing value"),
        ("--workdir=", "--workdir needs a value"),
        ("--experiment=numbres", "multi_token, numbers"),
        ("--experiment=missing.py", "missing.py does not exist"),
        ("--experiment=multi30k --data.dir=nowhere", "nowhere/raw/train.en"),
        ("--mesh.fsdp=7", "use --mesh.data="),
        ("--coordinator=127.0.0.1:1", "need --distributed"),
        ("--distributed --coordinator=127.0.0.1:1 --num_processes=2", "give all of"),
        ("--workdir=s3://bucket/run", "gs://BUCKET/PATH"),
        ("plan --platform=npu", "cpu, gpu or tpu"),
        ("translate --checkpoint=a --checkpoint=b", "--checkpoint is given more than once"),
        ("score --checkpoint=a --input=b --input=c", "--input is given more than once"),
        ("--data.train=x --data.valid=", "data.test is still numbers:test"),
        ("--experiment=multi30k --data.train=x", "clear it with --data.valid= --data.test="),
        ("--experiment=digits --optimizer.name=adamw", "own optimizer does not read it"),
        ("--experiment=grokking --train.label_smoothing=0.2", "own task does not read it"),
        ("--experiment=differential --model.attention_dropout=0.1", "would do nothing"),
        ("--train.mask_rate=0.3", "only a masked language model masks"),
        ("--train.select=f1", "--train.select=min:f1 or max:f1"),
        ("--flagfile=missing", "missing"),
        ("train stray", "'stray' is not a flag"),
        ("trnaslate", "did you mean translate"),
        ("translate", "--checkpoint needs a value"),
        ("translate --checkpoint=./nowhere", "not a run folder"),
        ("translate --checkpoint=x --train.seed=8", "Unknown command line flag 'train.seed'"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(cli, tmp_path, monkeypatch, argv, message):
    monkeypatch.chdir(tmp_path)
    result = cli(*argv.split())
    assert result.status != 0 and not result.out and not list(tmp_path.iterdir())
    assert result.err.splitlines()[-1].startswith("error: ") and result.err.count("error:") == 1
    assert message in result.err.splitlines()[-1]


def test_help_and_list(cli):
    assert all(f"--{name}" in cli("--help").out for name in specs(tformer.Experiment()))
    assert "--checkpoint" in cli("translate", "-h").out
    assert "--options.modulus=53" in cli("--experiment=grokking", "--help").out
    listed = [line.split()[0] for line in cli("list").out.splitlines() if line[0] != " "]
    assert listed == sorted(path.stem for path in ROOT.glob("experiments/[a-z]*.py"))


@pytest.mark.parametrize("command", [[], ["translate"], ["sweep"]])
def test_the_version_is_the_installed_one(cli, command):
    result = cli(*command, "--version")
    assert (result.status, result.out) == (0, f"tformer {importlib.metadata.version('tformer')}\n")


def test_print_config_takes_flagfiles_and_derives_anew_from_a_runs_config(cli, trained, tmp_path):
    (tmp_path / "flags").write_text("--model.num_heads=8\n--train.seed=5\n")
    flags = f"--experiment={trained}/config.json", f"--flagfile={tmp_path}/flags", "--print_config"
    config = json.loads(cli(*flags).out)
    assert (config["model"]["d_model"], config["model"]["d_k"], config["train"]["seed"]) == (
        32,
        4,
        5,
    )


@pytest.mark.slow
def test_a_run_repeats_from_its_config_into_a_relative_folder(cli, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli(f"--experiment={trained}/config.json", "--workdir=nog één/[b]", "--train.steps=3")
    assert rows_of(tmp_path / "nog één" / "[b]") == rows_of(trained)[:3]
    assert json.loads(result.out)["valid"]["step"] == 3 and "(reference: '" in result.err


def test_evaluate_repeats_the_results(cli, trained, corpus_dir):
    results = json.loads((trained / "results.json").read_text())
    for split, flags in (
        ("test", []),
        ("valid", ["--split=valid"]),
        ("valid", ["--data.test=valid", f"--data.dir={corpus_dir}"]),
    ):
        printed = json.loads(cli("evaluate", f"--checkpoint={trained}", *flags).out)
        assert printed.pop("seen_in_training", 0) == 0 and "valid" in printed.pop("data", "valid")
        assert "bleu_signature" in printed and printed.items() < results[split].items()
    assert "--split must be" in cli("evaluate", f"--checkpoint={trained}", "--split=dev").err


def test_translate_answers_every_line_from_stdin_or_a_file(cli, trained, tmp_path):
    lines = ["sixty", "", "a\0\x1b\u2028b", "forty-one"]
    data = "\r\n".join(lines).encode("utf-8-sig")
    expected = "".join(f"{line}\n" for line in tformer.load(trained).translate(lines))
    assert cli("translate", f"--checkpoint={trained}", stdin=data).out == expected
    (tmp_path / "in.gz").write_bytes(gzip.compress(data))
    cli(
        "translate",
        f"--checkpoint={trained}",
        f"--input={tmp_path}/in.gz",
        f"--output={tmp_path}/out",
    )
    assert (tmp_path / "out").read_text(encoding="utf-8") == expected


def test_a_failed_translation_leaves_the_output_file_alone(cli, trained, tmp_path):
    (tmp_path / "out").write_text("earlier")
    result = cli(
        "translate", f"--checkpoint={trained}", f"--output={tmp_path}/out", stdin=b"a\n\xe9\n"
    )
    assert result.status == 1 and "stdin, line 2" in result.err
    assert (tmp_path / "out").read_text() == "earlier"


def test_score_reads_tabbed_pairs_or_two_files(cli, trained, tmp_path):
    command = "score", f"--checkpoint={trained}"
    tabbed = cli(*command, stdin=b"sixty\tzestig\nsixty\tveertig\n").out
    right, wrong = map(json.loads, tabbed.splitlines())
    assert right["log_prob"] > wrong["log_prob"] and "".join(right["tokens"]) == " zestig</s>"
    (tmp_path / "en").write_text("sixty\nsixty\n")
    assert cli(*command, f"--sources={tmp_path}/en", stdin=b"zestig\nveertig\n").out == tabbed
    assert "line 1 of --input has 0 tabs" in cli(*command, stdin=b"zestig\n").err


def test_an_output_keeps_its_mode_and_a_stream_is_not_replaced(cli, trained, tmp_path):
    command, path = ("translate", f"--checkpoint={trained}"), tmp_path / "out"
    path.touch(0o600)
    cli(*command, f"--output={path}", stdin=b"sixty")
    with path.open("a") as file:
        cli(*command, f"--output=/dev/fd/{file.fileno()}", stdin=b"sixty")
    assert path.read_text() == "zestig\nzestig\n" and path.stat().st_mode & 0o777 == 0o600
    assert "plain text" in cli(*command, f"--output={path}.gz", stdin=b"sixty").err


@pytest.mark.slow
def test_a_run_saves_although_nobody_reads_its_log(cli, trained, tmp_path, monkeypatch):
    def broken(text):
        raise BrokenPipeError

    monkeypatch.setattr(sys.stderr, "write", broken)
    result = cli(f"--experiment={trained}/config.json", f"--workdir={tmp_path}", "--train.steps=2")
    assert result.status == 0 and (tmp_path / "checkpoints" / "2").is_dir()


def test_a_repeat_without_a_workdir_is_named_for_its_run(cli, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli(f"--experiment={trained}/config.json", "--train.steps=3").status == 0
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["één run_again"]


def test_a_setting_that_the_temperature_would_leave_idle_is_refused(cli, trained):
    command = "translate", f"--checkpoint={trained}", "--decode.top_k=3"
    refused = cli(*command)
    assert refused.status == 2 and "top_k does nothing at decode.temperature=0" in refused.err
    assert cli(*command, "--decode.temperature=1").err == ""
    assert (
        "beam_size does nothing"
        in cli(*command, "--decode.temperature=1", "--decode.beam_size=2").err
    )


@pytest.mark.slow
@pytest.mark.parametrize("at_once", [1, 2], ids=["as at a terminal", "in parts"])
def test_a_draw_depends_on_its_lines_number_in_the_whole_input(cli, trained, monkeypatch, at_once):
    expected = tformer.load(trained).translate(["sixty"] * 4, temperature=3.0, max_new_tokens=4)
    monkeypatch.setattr("tformer.cli.arrivals._MOST_ROWS", at_once)
    flags = "--decode.temperature=3", "--decode.max_new_tokens=4"
    found = cli("translate", f"--checkpoint={trained}", *flags, stdin=b"sixty\n" * 4).out
    assert found.split("\n")[:-1] == expected and len(set(expected)) == 4


@pytest.mark.parametrize(
    "argv",
    [
        ["--jax_disable_jit", "list"],
        ["--nojax_debug_nans", "list", "--accept_code_change"],
        ["--train.remat", "plan", "--experiment", "numbers"],
        ["--experiment", "grokking", "--options.modulus", "5", "plan"],
    ],
)
def test_the_command_may_stand_anywhere_among_the_flags(cli, argv):
    result = cli(*argv)
    assert result.status == 0 and ("Sweeps:" if "list" in argv else '"parameters"') in result.out


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--train.batch_tokens=8"], "must hold a row of data.max_length=32"),
        (["--data.train=mine.tsv"], "would validate your --data.train on number words"),
        (["--mesh.tensor=7"], "needs 7 devices"),
        (["--train.select=max:accuracy"], "no validation metric 'accuracy'"),
        (["--train.freeze=encoder/block"], "did you mean encoder/blocks?"),
    ],
)
def test_print_config_refuses_what_training_does(cli, tmp_path, flags, message):
    printed, trained = (
        cli(*flags, f"--workdir={tmp_path}/run", *x) for x in (["--print_config"], [])
    )
    assert printed.status == 2 and message in printed.err and printed.err == trained.err
