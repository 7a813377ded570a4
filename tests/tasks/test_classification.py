"""Classifiers that are trained here: their labels, loss and metrics, and their commands."""

import json

import jax
import numpy as np
import pytest
import scipy.special

import tformer
from tests.helpers import open_corpus_of, random_model, record_of
from tests.interop.samples import ENCODER, sample
from tests.interop.theirs import their_label_logits
from tformer.data.number_words import dutch, english
from tformer.tasks.text_data import with_labels

ROWS = [
    (speak(n), label) for n in range(20, 200) for speak, label in ((english, "en"), (dutch, "nl"))
]
SMALL = "--model.d_model=16 --model.d_ff=16 --model.encoder_layers=1 --data.max_length=32".split()
SMALL += "--train.steps=60 --train.batch_tokens=256 --optimizer.learning_rate=0.01".split()
SMALL += "--optimizer.warmup_steps=5 --tokenizer.vocab_size=300 --train.precision=float32".split()


def write_csv(path, rows, header="text,label"):
    path.write_text("\n".join([header, *map(",".join, rows)]), "utf-8")
    return path


def experiment_on(path, **overrides):
    return tformer.load_experiment("classification", {"data.train": str(path)} | overrides)


@pytest.mark.parametrize(
    "spellings, expected",
    [
        (["good", "Bad", " good ", "GOOD", "", "Bad"], ("Bad", "good")),
        (["10", "2.0", "2", "-3", "-1", "1.000e+01", "２"], ("-3", "-1", "2", "10")),
        (["pos", "neg", "pos.", '"""neg"""'], ("neg", "pos")),
        (["C", "C++", "C#", "none"], ("C", "C#", "C++", "none")),
    ],
)
def test_labels_are_one_whatever_their_case_and_numbers_rise(tmp_path, spellings, expected):
    path = write_csv(tmp_path / "a.csv", [(english(n), x) for n, x in enumerate(spellings)])
    assert with_labels(experiment_on(path)).model.labels == expected


@pytest.mark.parametrize(
    "header, rows, message",
    [
        ("text,class", ROWS, "no column 'label': choose --data.label"),
        ("text,label", ROWS[::2], "has only the label 'en'"),
        ("text,label", [("a", "0"), ("b", "1"), ("c", "two")], "'two' is no whole number"),
        ("text,label", [("a", "-1"), ("b", "1")], "'-1', which may be a class.*--model.labels"),
        ("text,label", [("a", "-1"), ("b", "0"), ("c", "1")], "'-1', which may be a class"),
        ("text,label", [("a", "-"), ("b", "+"), ("c", "0")], "'-', which may be a class"),
        ("text,label", [("a", "NA"), ("b", "EU"), ("c", "AS")], "as NA,as,eu or as as,eu"),
        ("text,label", [("a", "?"), ("b", "."), ("c", "!")], r"'\?', which may be a class"),
        ("text,label", [("a", "None"), ("b", "Mild"), ("c", "Bad")], "'None', which may be"),
        ("text,label", [("a", "3.8"), ("b", "2.5")], "There is no regression"),
        ("text,label", [("a", "en"), ("b", "fr")], "valid.csv has the label 'nl'"),
    ],
)
def test_unusable_labels_are_refused(tmp_path, header, rows, message):
    valid = {"data.valid": str(write_csv(tmp_path / "valid.csv", ROWS))}
    with pytest.raises(tformer.InputError, match=message):
        with_labels(experiment_on(write_csv(tmp_path / "a.csv", rows, header), **valid))


def labelled_task(path, labels, **overrides):
    write_csv(path, [(english(n), x) for n, x in enumerate(labels)])
    data = {"data.valid": str(path), "data.keep_overlap": True, "tokenizer.kind": "characters"}
    return tformer.text_task(experiment_on(path, **data | overrides))


def targets_of(task):
    batch = task.batch(1, rows=slice(task.rows_per_epoch))
    return sorted(batch["targets"][batch["weights"] > 0].tolist())


@pytest.mark.parametrize("classes", ["0 1 2", "bad good neutral"])
@pytest.mark.parametrize("mark", ["-1", "-1.0", "-", "N/A", "NA", "nan", "NULL", "#N/A"])
def test_a_row_that_is_marked_as_unlabelled_is_dropped_and_counted(tmp_path, caplog, classes, mark):
    with caplog.at_level("INFO", "tformer"):
        task = labelled_task(tmp_path / "a.csv", [*classes.split(), mark, mark])
    assert targets_of(task) == [0, 1, 2] and "dropped 2 with an empty side" in caplog.text


@pytest.mark.parametrize("labels, expected", [(("-1", "0", "1"), [0, 1, 2]), (("0", "1"), [0, 1])])
def test_the_models_labels_settle_what_is_a_class(tmp_path, labels, expected):
    task = labelled_task(tmp_path / "a.csv", ["-1", "0", "1"], **{"model.labels": labels})
    assert targets_of(task) == expected


def test_the_count_of_cut_texts_outlives_the_first_tokenizing(tmp_path, caplog):
    for _ in range(2):
        labelled_task(tmp_path / "a.csv", "ababa", **{"data.max_length": 4})
    assert caplog.text.count("3 training texts lose their end") == 2


def test_a_label_has_no_part_in_what_is_held_out_or_left_out(tmp_path):
    path = write_csv(tmp_path / "a.csv", [*ROWS, ("unique", "fr")])
    test = write_csv(tmp_path / "test.csv", [(ROWS[0][0], "nl")])
    experiment = with_labels(experiment_on(path, **{"data.test": str(test)}))
    trained_on = [*open_corpus_of(experiment, "train").examples()]
    assert ("unique", "fr") in trained_on and ROWS[0] not in trained_on


def test_a_pair_has_token_types_and_the_head_reads_its_first_token(letters):
    model = random_model(letters, **ENCODER, token_types=2, labels=("a", "b", "c"))
    ids = [*letters.encode("ab"), letters.end_id, *letters.encode("c"), letters.end_id]
    types, params = np.array([0, 0, 0, 1, 1]), model.params
    [x, *_] = tformer.hidden_states(params, model.config, np.array(ids), token_types=types)
    x = np.tanh(x @ params["pooler"]["kernel"] + params["pooler"]["bias"])
    expected = scipy.special.softmax(
        x @ params["classifier"]["kernel"] + params["classifier"]["bias"]
    )
    [found] = model.classify([("ab", "c")])
    assert [each.label for each in found] == ["abc"[at] for at in np.argsort(-expected)]
    np.testing.assert_allclose([x.probability for x in found], np.sort(expected)[::-1], atol=1e-5)
    with pytest.raises(tformer.InputError, match="a classifier cannot fill: use classify"):
        model.fill(["[MASK]"])


def test_classify_reads_the_named_columns_and_renames_an_ensembles_labels(cli, letters, tmp_path):
    model = random_model(letters, **ENCODER, token_types=2, labels=("a", "b"))
    tformer.export(model, folder := tmp_path / "hf")
    table = write_csv(tmp_path / "a.csv", [("one", "two")], "title,text")
    flags = "classify", f"--checkpoint={folder}", f"--input={table}"
    for more, text in {
        "--data.source=title": "one",
        "--data.source=title --data.target=text": ("one", "two"),
        f"--ensemble={folder} --model.labels=x,y": "two",
    }.items():
        [[expected, _]], [found, _] = (
            model.classify([text]),
            json.loads(cli(*flags, *more.split()).out),
        )
        assert found["logit"] == pytest.approx(expected.logit, abs=1e-5)
    assert "say with --data.source and --data.target" in cli(*flags, "--pairs").err


def test_embed_is_the_mean_of_an_encoders_vectors_or_a_decoders_last(letters):
    for name, pool in (("bert", lambda x: x.mean(0)), ("gpt2", lambda x: x[-1])):
        model, ids = sample(name, letters), letters.as_source(letters.encode("a cat"))
        expected = pool(
            jax.jit(tformer.hidden_states, static_argnums=1)(
                model.params, model.config, np.array(ids)
            )
        )
        np.testing.assert_allclose(model.embed(["other", "a cat"])[1], expected, atol=1e-5)


@pytest.mark.torch
def test_a_classifier_from_a_csv_learns_is_scored_and_survives_export(cli, tmp_path):
    import sklearn.metrics

    data, run = write_csv(tmp_path / "a.csv", ROWS), tmp_path / "run"
    result = cli("--experiment=classification", f"--data.train={data}", *SMALL, f"--workdir={run}")
    assert result.status == 0, result.err
    model, texts = tformer.load(run), ["three hundred and one", "driehonderdeen"]
    assert model.results["valid"]["accuracy"] > 0.9 and record_of(run)["model"]["labels"] == [
        "en",
        "nl",
    ]
    lines = cli("classify", f"--checkpoint={run}", stdin="\n".join(texts).encode()).out.splitlines()
    assert [json.loads(line)[0]["label"] for line in lines] == ["en", "nl"]

    noisy = [(english(n), "nl" if n % 5 == 0 else "en") for n in range(300, 330)] + ROWS[1:9:2]
    test = write_csv(tmp_path / "test.csv", noisy)
    scores = json.loads(cli("evaluate", f"--checkpoint={run}", f"--data.test={test}").out)
    found, right = model.classify([text for text, _ in noisy]), [label for _, label in noisy]
    chosen, of_dutch = [x[0].label for x in found], [max(x, key=lambda y: y.label) for x in found]
    assert scores["accuracy"] == pytest.approx(sklearn.metrics.accuracy_score(right, chosen))
    assert scores["macro_f1"] == pytest.approx(
        sklearn.metrics.f1_score(right, chosen, average="macro")
    )
    assert scores["loss"] == pytest.approx(
        sklearn.metrics.log_loss(right, [x.probability for x in of_dutch]), 1e-4
    )

    assert cli("export", f"--checkpoint={run}", f"--output={tmp_path}/hf").status == 0
    texts.append(("one", "twee"))
    logits = [
        [x.logit for x in sorted(each, key=lambda x: x.label)] for each in model.classify(texts)
    ]
    np.testing.assert_allclose(logits, their_label_logits(tmp_path / "hf", texts), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, flags", [("bert", []), ("llama", ["--train.lora_rank=4"]), ("t5", [])]
)
def test_a_pretrained_model_gets_a_head_for_pairs(name, flags, cli, letters, tmp_path):
    tformer.export(sample(name, letters), tmp_path / "hf")
    data = write_csv(
        tmp_path / "a.csv",
        [(str(at % 40 // 2), *row) for at, row in enumerate(ROWS)],
        "q,a,language",
    )
    flags = [*flags, "--data.source=q", "--data.target=a", "--data.label=language", *SMALL[3:7]]
    flags += [
        f"--train.init_from={tmp_path}/hf",
        f"--data.train={data}",
        f"--workdir={tmp_path}/run",
    ]
    result = cli("--experiment=finetune", *flags, "--train.steps=100")
    assert result.status == 0, result.err
    assert tformer.load(tmp_path / "run").results["valid"]["accuracy"] > 0.8
    found = cli("classify", f"--checkpoint={tmp_path}/run", f"--input={data}", "--top=1").out
    chosen = [json.loads(line)[0]["label"] for line in found.splitlines()]
    assert np.mean(np.array(chosen) == [label for _, label in ROWS]) > 0.8
    page = cli(
        "explain", f"--checkpoint={tmp_path}/run", "--text=ten", f"--output={tmp_path}/a.html"
    )
    assert page.status == 0, page.err
