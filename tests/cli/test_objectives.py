"""The generic experiments, made small, on a user's own files."""

import json
import math

import pytest

import tformer

SMALL = "--model.d_model=32 --model.d_ff=64 --optimizer.name=adamw --optimizer.warmup_steps=10"
SMALL += " --optimizer.learning_rate=0.02 --train.steps=200 --train.batch_tokens=256"
SMALL += " --data.max_length=16 --train.precision=float32 --model.dropout=0"
FACTS = {"kat": "melk", "hond": "water", "koe": "thee", "één": "koffie"}


def train(cli, folder, name, text, flags):
    (folder / name).write_text(text, encoding="utf-8")
    data = f"--data.dir={folder}", f"--data.train={name}", f"--data.valid={name}"
    flags += " --data.keep_overlap"
    is_new = not (folder / "run").exists()
    result = cli(f"--workdir={folder}/run", *data, *SMALL.split(), *flags.split())
    assert result.status == 0, result.err
    assert result.err.count("In case you mean to export it") == is_new
    return f"--checkpoint={folder}/run", json.loads(result.out)["valid"]


@pytest.mark.slow
def test_a_language_model_learns_completions(cli, tmp_path):
    rows = [
        {"prompt": f"De {who} drinkt", "completion": f" {what}."} for who, what in FACTS.items()
    ]
    flags = "--experiment=language_model --model.decoder_layers=1"
    flags += " --data.source=prompt --data.target=completion"
    run, results = train(cli, tmp_path, "facts.json", json.dumps(rows), flags)
    assert cli("generate", run, "--prompt=De koe drinkt").out == " thee.\n"
    best, _ = cli("generate", run, "--prompt=De één drinkt", "--top=2").out.splitlines()
    assert best.split("\t")[1] == '" koffie"' and float(best.split("\t")[0]) > 0.9

    model = tformer.load(tmp_path / "run")
    texts = [row["completion"] for row in rows]
    scores = model.score(texts, sources=[row["prompt"] for row in rows], end=True)
    nats = -sum(each.log_prob for each in scores)
    assert results["perplexity"] == pytest.approx(math.exp(nats / 12), 1e-4)
    assert results["bits_per_byte"] == pytest.approx(nats / math.log(2) / len("".join(texts)), 1e-3)
    assert json.loads(cli("evaluate", run).out).items() < results.items()
    for flags, end in (([], []), (["--end"], ["</s>"])):
        assert json.loads(cli("score", run, *flags, stdin=b"De koe").out)["tokens"] == [
            "De",
            " koe",
            *end,
        ]
    assert "use generate" in cli("fill", run, "--text=[MASK]").err


@pytest.mark.slow
def test_a_masked_language_model_learns_from_both_sides(cli, tmp_path):
    text = "".join(f"De {who} drinkt {what}.\n" for who, what in FACTS.items())
    flags = "--experiment=cloze --model.encoder_layers=1"
    run, results = train(cli, tmp_path, "facts.txt", text * 8, flags)
    assert results["baseline_accuracy"] == 0.2 and results["accuracy"] > 0.9
    lines = cli("fill", run, "--text=De [MASK] drinkt water[MASK]", "--top=2").out.splitlines()
    assert lines[0] == "De hond drinkt water." and lines[1::4] == ["", ""] and len(lines) == 9
    assert "use fill" in cli("generate", run).err


@pytest.mark.slow
def test_a_run_keeps_a_users_tokenizer_after_its_file_is_gone(cli, letters, tmp_path):
    (own := tmp_path / "own.json").write_text(letters.to_json(), encoding="utf-8")
    flags = f"--experiment=language_model --model.decoder_layers=1 --tokenizer.file={own}"
    train(cli, tmp_path, "a.txt", "to be or not\n", f"{flags} --train.steps=1")
    own.unlink()
    train(cli, tmp_path, "a.txt", "to be or not\n", f"{flags} --train.steps=2")
    assert tformer.load(tmp_path / "run").tokenizer.encode("not 🦄") == letters.encode("not 🦄")
