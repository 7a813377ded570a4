import collections
import gzip
import json
import tracemalloc

import numpy as np
import pytest

import tformer
from tests.helpers import BRIEF, BRIEF_TRANSLATION, record_of, rows_of, small_config, write_table
from tformer import ConfigError, DataConfig, Experiment, InputError
from tformer.data import cache
from tformer.data.mixture import open_splits
from tformer.data.number_words import dutch, english

BOTH_WAYS = [{"prefix": "nl: "}, {"source": "2", "target": "1", "prefix": "en: "}]
PAIRS = [(english(n), dutch(n)) for n in range(400)]


def experiment_on(folder, encoder_layers=0, batch_tokens=96, **data):
    return Experiment(
        model=small_config(vocab_size=None, encoder_layers=encoder_layers),
        data=DataConfig(dir=str(folder), **{"max_length": 32} | data),
        tokenizer=tformer.TokenizerConfig(kind="characters"),
        train=tformer.TrainConfig(batch_tokens=batch_tokens),
    )


@pytest.fixture
def texts(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 3000)
    (tmp_path / "b.txt").write_text("b" * 9000)
    write_table(
        tmp_path / "short.tsv", [(f"{n} " + "x" * 20, "a" * (1 + n % 3)) for n in range(300)]
    )
    write_table(tmp_path / "long.tsv", [(f"{n}", "b" * (9 + n % 17)) for n in range(300)])
    return tmp_path


def counts_of(task, steps):
    """The targets of each source. An end token belongs to the letter before it."""
    counts, end = dict.fromkeys("ab", 0), task.tokenizer.end_id
    for batch in map(task.batch, steps):
        letters = np.where(batch["targets"] == end, batch["tokens"], batch["targets"])
        for letter in counts:
            counts[letter] += batch["weights"][letters == task.tokenizer.encode(letter)[0]].sum()
    return counts


@pytest.mark.parametrize(
    "encoder_layers, data",
    [
        (0, {"train": "a.txt,b.txt"}),
        (1, {"train": "short.tsv,long.tsv"}),
        (
            0,
            {"mixture": [{"train": "short.tsv", "source": "1", "target": "2"}, {"train": "b.txt"}]},
        ),
    ],
    ids=["documents", "pairs", "prompts beside documents"],
)
def test_a_mixture_at_three_to_one_is_within_a_hundredth_in_tokens(texts, encoder_layers, data):
    task = tformer.text_task(experiment_on(texts, encoder_layers, weights=(3, 1), **data))
    counts = counts_of(task, range(1, 2001))
    assert counts["a"] / counts["b"] == pytest.approx(3, rel=0.01)
    for step in (1, 7, 1234):  # A process of a cluster asks for its own rows alone.
        parts = [task.batch(step, rows=x) for x in (slice(0, 1), slice(1, 4), slice(4, 8))]
        for name, whole in task.batch(step).items():
            assert np.array_equal(np.concatenate([part[name] for part in parts]), whole)


def test_each_source_has_its_epochs_and_without_weights_they_keep_pace(texts):
    weighted = tformer.text_task(experiment_on(texts, train="a.txt,b.txt", weights=(3, 1)))
    counts, sizes = counts_of(weighted, range(1, 401)), {"a": 0.95 * 3000, "b": 0.95 * 9000}
    expected = {f"epochs/{x}": counts[x] / sizes[x] for x in sizes}
    assert weighted.progress(400) == pytest.approx(expected, rel=0.02)
    even = tformer.text_task(experiment_on(texts, mixture=[{"train": "a.txt"}, {"train": "b.txt"}]))
    assert even.progress(even.rows_per_epoch) == {"epochs/a": 3, "epochs/b": 3}
    one = tformer.text_task(experiment_on(texts, train="a.txt,b.txt", weights=(0, 1)))
    assert (
        counts_of(one, range(1, 50))["a"] == 0 and one.tokenizer.files() == even.tokenizer.files()
    )


def test_mixing_keeps_no_table_of_steps_or_rows(texts):
    task = tformer.text_task(experiment_on(texts, train="a.txt,b.txt", weights=(3, 1)))
    task.batch(1)
    tracemalloc.start()
    for step in (*range(2, 200), 10**9):
        task.batch(step)
    assert tracemalloc.get_traced_memory()[1] < 100_000 and not tracemalloc.stop()


@pytest.mark.parametrize("valid", ["", "valid.tsv"])
def test_no_direction_trains_on_a_pair_that_the_other_is_scored_on(tmp_path, valid):
    write_table(tmp_path / "pairs.tsv", PAIRS)
    write_table(tmp_path / "valid.tsv", PAIRS[::20])
    mixture = [BOTH_WAYS[0], BOTH_WAYS[1] | {"valid": ""}]
    data = {"train": "pairs.tsv", "valid": valid, "source": "1", "target": "2", "mixture": mixture}
    splits = open_splits(experiment_on(tmp_path, 1, **data))
    trained, scored = (
        {frozenset(x) for _, corpus in splits[split].values() for x in corpus.examples()}
        for split in ("train", "valid")
    )
    assert [*splits["valid"]] == [*splits["train"]] == ["1-2", "2-1"]
    assert not trained & scored and len(trained | scored) == len(PAIRS)


def test_named_sets_are_left_out_of_training_and_a_path_may_hold_an_equals_sign(tmp_path):
    for name, pairs in {"all": PAIRS, "x": PAIRS[:5], "y": PAIRS[5:9], "k=v": PAIRS[9:11]}.items():
        write_table(tmp_path / f"{name}.tsv", pairs)
    data = {"train": "all.tsv", "valid": "one=x.tsv, two = y.tsv,k=v.tsv", "test": "k=v.tsv"}
    splits = open_splits(experiment_on(tmp_path, 1, **data))
    found = {x: {name: [*each.examples()] for name, (_, each) in splits[x].items()} for x in splits}
    assert found == {
        "train": {"": PAIRS[11:]},
        "valid": {"one": PAIRS[:5], "two": PAIRS[5:11]},
        "test": {"": PAIRS[9:11]},
    }


@pytest.mark.parametrize(
    "data, message",
    [
        ({"train": "a.txt", "weights": (3, 1)}, "2 numbers, and data.train 1 names"),
        ({"mixture": [{"train": "a.txt"}], "weights": (3, 1)}, "2 numbers for 1 sources"),
        ({"train": "a.txt,b.txt", "weights": (0, 0)}, "cannot all be 0"),
        ({"mixture": [{"weight": 3}]}, "cannot set 'weight'.*data.weights"),
        ({"mixture": [{"name": "../up"}]}, "a name has letters"),
        ({"mixture": [{"target": 2}]}, "in data.mixture, data.target must be text"),
        ({"train": "a.txt", "mixture": [{"name": "x"}, {"name": "x"}]}, "have one name"),
        ({"train": "a.txt", "mixture": [{"prefix": "x"}]}, "data.prefix is for translation"),
        ({"train": "a.txt", "valid": "x=b.txt,x=a.txt"}, "are named x"),
        ({"train": "a.txt", "valid": "b.txt,x=a.txt"}, "b.txt needs a name too"),
        ({"mixture": [{"train": "a.txt"}, {"name": "x", "valid": "b.txt"}]}, 'x has no "train"'),
    ],
)
def test_a_mixture_that_cannot_be_meant_is_refused(texts, data, message):
    with pytest.raises((ConfigError, InputError), match=message):
        tformer.text_task(experiment_on(texts, **data))


@pytest.mark.parametrize(
    "first, second, is_shared",
    [
        ({"train": "a.txt"}, {"train": "copy.txt.gz"}, True),
        ({"train": "a.txt", "documents": "lines"}, {"train": "a.txt"}, True),
        ({"train": "a.txt"}, {"train": "a.txt", "documents": "lines"}, True),
        ({"train": "a.txt"}, {"train": "both.txt"}, True),
        ({"train": "licence.txt,a.txt"}, {"train": "licence.txt,b.txt"}, False),
    ],
)
def test_no_source_trains_on_running_text_that_another_holds_out(
    tmp_path, first, second, is_shared
):
    a, b = ("".join(f"{pair[side]}\n" for pair in PAIRS) for side in (0, 1))
    for name, text in {"a": a, "b": b, "both": a + b, "licence": "Free.", "v": "Other."}.items():
        (tmp_path / f"{name}.txt").write_text(text, "utf-8")
    (tmp_path / "copy.txt.gz").write_bytes(gzip.compress(a.encode()))
    splits = open_splits(experiment_on(tmp_path, mixture=[first, second | {"valid": "v.txt"}]))
    trained, scored = (
        {line for _, x in parts.values() for (text,) in x.examples() for line in text.splitlines()}
        for parts in splits.values()
    )
    assert len(scored) > 10 and not trained & scored and len(trained) > 370
    assert any(corpus.overlap for _, corpus in splits["train"].values()) == is_shared


def test_a_mistyped_set_or_a_field_that_no_source_reads_is_refused_at_once(cli, texts):
    flags = "--experiment=language_model", f"--data.dir={texts}", "--print_config"
    flags += ('--data.mixture=[{"train": "a.txt"}, {"train": "b.txt", "valid": "x=a.txt"}]',)
    assert cli(*flags, "--train.select=b/x/loss").status == 0
    assert "no validation set: there are a, b, x" in cli(*flags, "--train.select=c/loss").err
    assert "each source in data.mixture has its own" in cli(*flags, "--data.train=b.txt").err


@pytest.mark.slow
def test_each_set_has_its_metrics_and_a_budget_of_epochs_resumes(cli, texts, monkeypatch):
    monkeypatch.chdir(texts)
    (texts / "x.txt").write_text("aaab " * 9)
    (texts / "y.txt").write_text("bbba " * 30)
    flags = "--experiment=language_model", *BRIEF, "--data.train=a.txt,b.txt", "--data.weights=3,1"
    flags += "--data.valid=few=x.txt,many=y.txt", "--train.select=few/loss", "--data.max_length=8"
    flags += (
        "--train.batch_tokens=32",
        "--optimizer.schedule=constant",
        "--tokenizer.kind=characters",
    )
    cli(*flags, "--train.epochs=0.01", "--workdir=parts")
    valid = json.loads(cli(*flags, "--train.epochs=0.02", "--workdir=parts").out)["valid"]
    cli(*flags, "--train.epochs=0.02", "--workdir=whole")
    assert rows_of("parts") == rows_of("whole") and len(rows_of("whole")) == 8
    printed = json.loads(cli(*flags, "--train.epochs=0.02", "--print_config").out)
    assert printed["train"]["steps"] == record_of("whole")["train"]["steps"] == 8
    alone = json.loads(cli("evaluate", "--checkpoint=parts", "--data.test=y.txt").out)
    assert valid["many/loss"] == alone["loss"] != valid["few/loss"]
    assert valid["loss"] == pytest.approx((valid["few/loss"] + alone["loss"]) / 2)
    assert json.loads(cli("evaluate", "--checkpoint=parts").out).items() < valid.items()


@pytest.mark.slow
def test_one_model_translates_both_ways_by_its_prefixes(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table("pairs.tsv", PAIRS[:100])
    flags = *BRIEF_TRANSLATION, "--data.train=pairs.tsv", "--data.source=1", "--data.target=2"
    flags += "--model.d_model=32", "--model.d_ff=64", "--train.steps=250", "--data.max_length=32"
    flags += "--train.batch_tokens=320", "--tokenizer.vocab_size=330", "--train.log_every=250"
    result = cli(*flags, f"--data.mixture={json.dumps(BOTH_WAYS)}", "--workdir=run")
    assert {"bleu", "1-2/chrf", "2-1/chrf"} < json.loads(result.out)["valid"].keys()
    model = tformer.load("run")
    english_words, dutch_words = zip(*PAIRS[:100], strict=True)
    there, back = model.translate(english_words), model.translate(dutch_words, prefix="en: ")
    assert len({*there} & {*dutch_words}) > 50 < len({*back} & {*english_words})
    command = "translate", "--checkpoint=run", "--input=pairs.tsv"  # The prefix chooses the column.
    assert cli(*command, "--data.prefix=en: ").out.splitlines() == back
    assert cli(*command, "--data.source=2").out.splitlines() == back
    assert "knows the prefixes 'nl: ', 'en: '" in cli(*command, "--data.prefix=en:").err
    references = (tmp_path / "run" / "scored" / "valid.2-1.references.txt").read_text().splitlines()
    assert references and set(references) < {en for en, _ in PAIRS}


@pytest.mark.parametrize("columns", [{"target": "b"}, {"source": "a", "target": "b"}])
@pytest.mark.parametrize(
    "names",
    [
        {"train": "t.csv", "valid": "one=v.csv,two=w.csv"},
        {"train": "t.csv", "valid": "v.csv", "test": "one=v.csv,two=w.csv"},
        {"train": "t.csv,t2.csv", "weights": (1, 1), "valid": "v.csv,w.csv"},
    ],
)
def test_labelled_text_of_any_set_is_left_out_of_every_source(tmp_path, columns, names):
    for name, numbers in {"t": range(9), "t2": range(9), "v": [0], "w": [1]}.items():
        rows = [f"first {n},second {n},{'yes' if name < 'v' else 'no'}" for n in numbers]
        (tmp_path / f"{name}.csv").write_text("\n".join(["a,b,label", *rows]))
    experiment = experiment_on(tmp_path, **columns, **names)
    experiment = tformer.load_experiment(experiment, {"train.objective": "classification"})
    for _, corpus in open_splits(experiment)["train"].values():
        assert [each[-2] for each in corpus.examples()] == [f"second {n}" for n in range(2, 9)]


def test_a_mixture_reads_each_validation_set_no_more_often_for_having_more_sources(
    tmp_path, monkeypatch
):
    reads, real = collections.Counter(), cache._read_entry
    monkeypatch.setattr(cache, "_read_entry", lambda x: reads.update([x.parent.name]) or real(x))
    counts = []
    for sources in (2, 8):
        names = [f"{sources} {n}.tsv" for n in range(sources)]
        for name in names:
            write_table(tmp_path / name, [(f"{name} {x}", f"{name} {y}") for x, y in PAIRS[:40]])
        reads.clear()
        open_splits(experiment_on(tmp_path, 1, train=",".join(names), weights=(1,) * sources))
        counts.append(reads["splits"] / sources)
    assert counts[0] == counts[1] > 0
