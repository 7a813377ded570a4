import json
import tracemalloc

import numpy as np
import pandas
import pytest

import tformer
from tests.helpers import BRIEF, random_model, small_config
from tformer import DataConfig, Experiment, TformerError

IDS = np.random.RandomState(0).randint(50, size=1000)
TEXTS = [f"{'ab ' * (n % 7)}c{'d' * n}" for n in range(40)]


def task_on(folder, vocab_size=50, tokenizer=None, stacks=(0, 1), **data):
    if tokenizer:
        (folder / "mine.json").write_text(tokenizer.to_json())
    model = small_config(
        vocab_size=None if tokenizer else vocab_size,
        encoder_layers=stacks[0],
        decoder_layers=stacks[1],
    )
    return tformer.text_task(
        Experiment(
            model=model,
            data=DataConfig(dir=str(folder), max_length=10, **data),
            tokenizer=tformer.TokenizerConfig(file=str(folder / "mine.json") if tokenizer else ""),
            train=tformer.TrainConfig(batch_tokens=950, eval_samples=0),
        )
    )


def write_llm_c(path):
    header = np.zeros(256, np.int32)
    header[:3] = 20240520, 1, len(IDS)
    path.write_bytes(header.tobytes() + IDS.astype(np.uint16).tobytes())


def write_shards(path):
    path.mkdir()
    IDS[:333].astype(np.uint16).tofile(path / "0.bin")
    np.save(path / "1.npy", IDS[333:])


@pytest.mark.parametrize(
    "name, write, flags",
    [
        ("x.bin", IDS.astype(np.uint16).tofile, {}),
        ("x.BIN", IDS.astype(np.uint32).tofile, {"format": "uint32"}),
        ("x.bin", IDS.astype(np.int64).tofile, {"format": "int64"}),
        ("x.bin", write_llm_c, {}),
        ("x.npy", lambda path: np.save(path, IDS.reshape(-1, 8).astype(">i4")), {}),
        ("shards", write_shards, {}),
    ],
)
def test_an_epoch_of_an_array_predicts_each_id_before_the_held_out_end(
    tmp_path, name, write, flags
):
    write(tmp_path / name)
    task = task_on(tmp_path, train=name, **flags)
    batch = task.batch(1)
    found = sorted(zip(batch["tokens"].ravel(), batch["targets"].ravel(), strict=True))
    assert found == sorted(zip(np.roll(IDS[:950], 1), IDS[:950], strict=True))
    assert task.tokenizer is None and (batch["segment_ids"] == 1).all()


def test_an_array_is_mapped_and_not_read_whole(tmp_path):
    with (tmp_path / "x.bin").open("wb") as file:
        file.truncate(200_000_000)
    tracemalloc.start()
    task_on(tmp_path, train="x.bin", max_rows=10**6).batch(1)
    assert tracemalloc.get_traced_memory()[1] < 30_000_000 and not tracemalloc.stop()


@pytest.mark.parametrize("stacks", [(0, 1), (1, 0)], ids=["next token", "masked"])
@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv", "bin"])
def test_ids_train_and_score_as_the_text_that_they_spell(tmp_path, letters, kind, stacks):
    for split, texts in (("train", TEXTS[:34]), ("valid", TEXTS[34:])):
        (tmp_path / f"{split}.txt").write_text("\n".join(texts))
        rows, path = letters.encode_batch(texts), tmp_path / f"{split}.{kind}"
        if kind == "bin":
            np.array([x for row in rows for x in (*row, 2)], np.uint16).tofile(path)
        elif kind == "csv":
            pandas.DataFrame({"input_ids": rows}).to_csv(path)
        else:  # Framed and padded, as a tokenizer of `transformers` may leave them.
            ids, mask = [[1, *x, 2, 0] for x in rows], [[1] * (len(x) + 2) + [0] for x in rows]
            table = pandas.DataFrame({"attention_mask": mask, "input_ids": ids, "labels": ids})
            table.to_json(
                path, orient="records", lines=True
            ) if kind == "jsonl" else table.to_parquet(path)
    shared = {"tokenizer": letters, "stacks": stacks, "documents": "lines"}
    named = {"target": "input_ids"} if kind == "csv" else {}
    of_ids = task_on(tmp_path, train=f"train.{kind}", valid=f"valid.{kind}", **shared, **named)
    of_text = task_on(tmp_path, train="train.txt", valid="valid.txt", **shared)
    np.testing.assert_equal(of_ids.batch(3), of_text.batch(3))
    params = random_model(letters, encoder_layers=stacks[0], decoder_layers=stacks[1]).params
    assert of_ids.evaluate(params, "valid", False) == of_text.evaluate(params, "valid", False)


@pytest.mark.parametrize(
    "name, contents, flags, message",
    [
        (
            "x.npy",
            IDS,
            {"vocab_size": None},
            "up to 49: give the --tokenizer.file .*model.vocab_size",
        ),
        ("x.npy", IDS, {"vocab_size": 49}, "has the id 49, and the vocabulary only 49"),
        ("x.npy", IDS - 100, {}, "has the id -100"),
        ("x.npy", IDS / 2, {}, "holds float64"),
        ("x.npy", IDS.reshape(8, -1).T, {}, "in Fortran's order"),
        ("x.npy", np.array([[1], [2, 3]], object), {}, "cannot read .* as token ids"),
        ("x.npy", IDS, {"valid": "x.npy"}, "100% of .* is in data.valid too"),
        ("x.npy", IDS, {"stacks": (1, 1)}, "train a model with one stack"),
        ("x.npy", IDS, {"stacks": (1, 0)}, "to mask them, give their --tokenizer.file"),
        ("x.bin", IDS.astype(np.uint32).tobytes(), {}, "--data.format=uint32"),
        ("x.bin", IDS.astype(np.int64).tobytes(), {}, "--data.format=int64"),
        ("x.bin", IDS.astype(np.int64).tobytes(), {"format": "uint32"}, "--data.format=int64"),
        ("x.bin", b"", {}, "cannot read .* as token ids"),
        ("x.bin", b"abc", {}, "cannot read .* as token ids"),
        ("x.bin.gz", b"ab", {}, "unpack"),
        (
            "x.jsonl",
            b'{"input_ids": [1, 2.5]}\n{"input_ids": [3]}',
            {},
            "'2.5' among its input_ids",
        ),
        (
            "x.jsonl",
            b'{"input_ids": [1, 2], "labels": [2, -100]}\n' * 2,
            {},
            "line 1: its labels differ",
        ),
    ],
)
def test_ids_that_cannot_be_right_are_refused(tmp_path, name, contents, flags, message):
    path = tmp_path / name
    path.write_bytes(contents) if isinstance(contents, bytes) else np.save(path, contents)
    with pytest.raises(TformerError, match=message):
        task_on(tmp_path, train=name, **flags)


@pytest.mark.slow
def test_a_run_without_a_tokenizer_opens_resumes_and_is_scored(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    IDS.astype(np.uint16).tofile("train.bin")
    np.save("test.npy", IDS[:9])
    flags = "--experiment=language_model", *BRIEF, "--data.train=train.bin", "--workdir=run"
    flags += "--data.max_length=8", "--train.batch_tokens=16", "--model.vocab_size=50"
    assert cli(*flags).status == cli(*flags, "--train.steps=3").status == 0
    assert "model.vocab_size was 50 and is 60" in cli(*flags, "--model.vocab_size=60").err
    model = tformer.load("run")
    logits = np.asarray(tformer.apply_model(model.params, model.config, IDS[:8]), float)
    expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(8), IDS[1:9]])
    found = json.loads(cli("evaluate", "--checkpoint=run", "--data.test=test.npy").out)
    assert found["loss"] == pytest.approx(expected, abs=1e-5)
    assert "no tokenizer.json" in cli("generate", "--checkpoint=run").err
