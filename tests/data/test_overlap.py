import collections
import gzip
import json
import random
import re
import textwrap

import numpy as np
import pytest

from tests.data.test_as_generated import backend_of, task_on, tokenizer_in
from tests.helpers import BRIEF, BRIEF_TRANSLATION, open_corpus_of, small_config, write_table
from tformer import DataConfig, Experiment, InputError, TrainConfig
from tformer.data.mixture import open_splits

PAIRS = [(f"source {n}", f"target {n}") for n in range(40)]


def text_of(folder, split, **fields):
    data = DataConfig(dir=str(folder), train="books", **fields)
    corpus = open_corpus_of(Experiment(model=small_config(encoder_layers=0), data=data), split)
    return "".join(part for (part,) in corpus.examples())


def book(name, lines=100):
    return "".join(f"{name} {n}\n" for n in range(lines))


@pytest.fixture
def tables(tmp_path):
    write_table(tmp_path / "train.tsv", [*PAIRS, PAIRS[0]])
    write_table(tmp_path / "valid.tsv", [(" SOURCE 0", "Target 0"), ("source 1", "another")])
    write_table(tmp_path / "test.tsv", PAIRS[-3:])
    return {"dir": str(tmp_path), **{x: f"{x}.tsv" for x in ("train", "valid", "test")}}


def test_the_sources_of_the_other_splits_are_left_out_of_training(tables):
    def rows(**fields):
        return list(
            open_corpus_of(Experiment(data=DataConfig(**tables | fields)), "train").examples()
        )

    assert rows() == PAIRS[2:-3]
    assert not set(rows(valid="")) & set(PAIRS[-3:])
    with pytest.raises(InputError, match="100% of .* in data.valid.*--data.keep_overlap"):
        rows(valid="train.tsv")
    assert rows(valid="train.tsv", keep_overlap=True) == [*PAIRS, PAIRS[0]]


@pytest.mark.slow
def test_the_results_count_them(cli, tables, tmp_path):
    flags = [f"--data.{name}={value}" for name, value in tables.items()]
    results = json.loads(cli(*BRIEF_TRANSLATION, *flags, f"--workdir={tmp_path}/run").out)
    assert results["valid"]["dropped_overlap"] == 6


def test_a_second_copy_of_a_book_does_not_teach_its_held_out_end(tmp_path):
    (tmp_path / "books").mkdir()
    long = book("moby", 60_000)  # Several documents.
    (tmp_path / "books/a.txt").write_text(long)
    (tmp_path / "books/b.txt.gz").write_bytes(gzip.compress(long.replace("\n", "\r\n").encode()))
    train, valid = (text_of(tmp_path, split) for split in ("train", "valid"))
    assert train + valid == long and len(valid) > 1000


def test_a_copy_of_the_test_book_is_neither_trained_on_nor_held_out(tmp_path):
    (tmp_path / "books").mkdir()
    for path, name in {"books/a": "emma", "books/b": "moby", "test": "moby"}.items():
        (tmp_path / f"{path}.txt").write_text(book(name))
    train, valid = (text_of(tmp_path, split, test="test.txt") for split in ("train", "valid"))
    assert train + valid == book("emma")
    assert "moby" not in text_of(tmp_path, "train", valid="test.txt", max_rows=150)


def chat(prompt, *replies):
    turns = [x for reply in replies for x in (("user", prompt), ("assistant", reply))]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def around(before, prompt, reply):
    return {"messages": [*before, *chat(prompt, str(reply))["messages"]]}


def masked(prompt, reply):
    ids = [*map(ord, f"{prompt}{reply}")]
    return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}


# For each form of data: its rows about a key, the settings that read them, and the encoder layers.
FORMS = {
    "pairs": (lambda key, n: [{"q": key, "a": f"{n}"}], {"source": "q", "target": "a"}, 1),
    "prompts": (lambda key, n: [{"q": key, "a": f"{n}"}], {"source": "q", "target": "a"}, 0),
    "replies": (lambda key, n: [chat(key, f"{n}"), chat(key.upper(), f"{n}!")], {}, 0),
    "logs": (lambda key, n: [chat(key, *["so", f"{n}", "well"][:x]) for x in (1, 2, 3)], {}, 0),
    "greeted": (lambda key, n: [around(chat("Hi", "Yes?")["messages"], key, n)], {}, 0),
    "briefed": (lambda key, n: [around([{"role": "system", "content": key}], "Go.", n)], {}, 0),
    "labels": (lambda key, n: [{"text": key, "label": f"{n % 2}"}], {"label": "label"}, 0),
    "masked ids": (lambda key, n: [masked(key, n), masked(key, n + 1)], {}, 0),
    "texts": (lambda key, n: [{"text": key}], {}, 0),
    "documents": (lambda key, n: [{"text": f"{n}\n{key * 5}\n{n}"}], {}, 0),
    "running text": (lambda key, n: [f"{key * 5}\n"], {}, 0),
    "ids": (
        lambda key, n: [[*map(ord, key + "".join(random.Random(key).choices("ab", k=99)) + key)]],
        {},
        0,
    ),
}


def write_rows(path, rows):
    if isinstance(rows[0], list):
        np.save(path := path.with_suffix(".npy"), np.concatenate(rows))
    elif isinstance(rows[0], str):
        (path := path.with_suffix(".txt")).write_text("".join(rows))
    else:
        (path := path.with_suffix(".jsonl")).write_text("\n".join(map(json.dumps, rows)))
    return path.name


def keys_in(parts):
    """How often the texts or the ids of these parts spell each key."""
    texts = [cell for _, x in parts.values() for example in x.examples() for cell in example]
    arrays = [ids for _, x in parts.values() if x.mapped for ids in x.mapped.arrays]
    if all(x.holds_ids for _, x in parts.values()):
        arrays += [map(int, cell.replace("~", "").split()) for cell in texts]
    text = " ".join([*texts, *("".join(map(chr, ids)) for ids in arrays)])
    return collections.Counter(re.findall(r"<key \d+>", text.lower()))


@pytest.mark.parametrize("layout", ["joined", "weighted", "named"])
@pytest.mark.parametrize("form", FORMS)
def test_no_source_of_any_form_is_trained_on_a_key_that_is_scored(tmp_path, form, layout):
    rows_about, fields, encoder_layers = FORMS[form]
    draws = random.Random(f"{form} {layout}")
    keys = [f"<key {draws.randrange(10**9)}>" for _ in range(300)]

    def file(name, chosen):
        rows = [row for key in chosen for row in rows_about(key, draws.randrange(10**6))]
        return write_rows(tmp_path / name, rows)

    data = {"train": f"{file('a', keys[:200])},{file('b', keys[::-1])}", **fields}
    data |= {"weights": (1, 1)} if layout == "weighted" else {}
    data |= (
        {"valid": file("v", keys[50:60]), "test": file("t", keys[-9:])} if layout == "named" else {}
    )
    experiment = Experiment(
        model=small_config(encoder_layers=encoder_layers),
        data=DataConfig(dir=str(tmp_path), **data),
        train=TrainConfig(objective="classification" if form == "labels" else None),
    )
    trained, *scored = map(keys_in, open_splits(experiment).values())
    whole = {"running text": 5, "ids": 2}.get(form, 1)  # A border may cut one key's text in two.
    scored = {key for split in scored for key in split if split[key] >= whole}
    assert len(scored) >= 9 and not scored & trained.keys()
    assert len(trained) >= len(keys) - len(scored) - 2


def test_a_second_copy_of_a_shard_does_not_teach_its_held_out_end(tmp_path):
    ids = np.random.RandomState(0).permutation(100_000)
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", ids)
    data = DataConfig(dir=str(tmp_path), train="*.npy")
    splits = open_splits(Experiment(model=small_config(encoder_layers=0), data=data))
    train, valid = (np.concatenate(x[""].corpus.mapped.arrays).tolist() for x in splits.values())
    assert train == 2 * ids[:90_000].tolist() and valid == ids[90_000:].tolist()


def test_a_sample_of_a_books_lines_is_left_out_but_no_common_phrase(tmp_path):
    lines = [f"This is line number {n} of a rather dull book.\n" for n in range(200)]
    refrain = "And so they all lived happily ever after.\n"
    (tmp_path / "books").write_text("".join(lines) + 11 * refrain)
    (tmp_path / "valid.txt").write_text(refrain + "".join(lines[::10]).upper())
    kept = "".join(x for n, x in enumerate(lines) if n % 10) + 11 * refrain
    assert text_of(tmp_path, "train", valid="valid.txt") == kept


def test_a_list_of_short_lines_is_left_out_if_most_of_it_is_in_the_training_text(tmp_path):
    names = [f"name {n}\n" for n in range(200)]
    (tmp_path / "books").write_text("".join(names))
    (tmp_path / "valid.txt").write_text("".join(names[::10]).replace(" ", "  "))
    kept = "".join(x for n, x in enumerate(names) if n % 10)
    assert text_of(tmp_path, "train", valid="valid.txt") == kept
    (tmp_path / "valid.txt").write_text("name 7\nand two\nother lines\n")
    assert text_of(tmp_path, "train", valid="valid.txt") == "".join(names)


def prose(seed, words=300):
    draws = random.Random(seed)
    return " ".join("".join(draws.choices("abcdefg", k=draws.randint(2, 8))) for _ in range(words))


def test_a_passage_is_left_out_however_its_lines_are_broken_and_indented(tmp_path):
    kept, scored = f"{prose(0)}.", f"X{prose(1, 60)}X"
    (tmp_path / "books").write_text(f"{kept}{textwrap.fill(scored, 70)}:{kept}\n")
    (tmp_path / "valid.txt").write_text(textwrap.fill(scored, 50, subsequent_indent="   "))
    assert text_of(tmp_path, "train", valid="valid.txt") == f"{kept}:{kept}\n"


@pytest.mark.parametrize("copies, stays", [(1, False), (10, False), (11, True)])
def test_a_passage_that_the_scored_text_repeats_stays_only_if_training_has_it_often(
    tmp_path, copies, stays
):
    passage = prose("passage", 40)
    (tmp_path / "books").write_text("".join(f"{prose(n)}<{passage}>" for n in range(copies)))
    (tmp_path / "valid.txt").write_text("".join(f"{n}({passage})" for n in range(3)))
    assert text_of(tmp_path, "train", valid="valid.txt").count(passage) == copies * stays


def test_padding_that_both_arrays_have_is_no_overlap(tmp_path):
    for name, ids in {"a": np.arange(1, 500), "b": np.arange(500, 900)}.items():
        np.save(tmp_path / f"{name}.npy", np.pad(ids, 150))
    data = DataConfig(dir=str(tmp_path), train="a.npy", valid="b.npy")
    corpus = open_corpus_of(Experiment(model=small_config(encoder_layers=0), data=data), "train")
    assert len(corpus.mapped) == 799


def test_a_question_that_opens_a_chat_on_one_side_is_no_later_turn_on_the_other(tmp_path):
    def asking(*questions):
        return {"messages": [x for y in questions for x in chat(y, "so")["messages"]]}

    kept = [asking(f"Topic {n}", "Go on.", "Thanks!") for n in range(11)]
    lost = [asking("Topic", "More?", "who wrote EMMA?"), asking("Who wrote Ulysses?")]
    scored = [asking("Who wrote Emma?"), asking("Books", "Go on.", "Who wrote Ulysses?")]
    train = write_rows(tmp_path / "a", kept + lost)
    valid = write_rows(tmp_path / "b", [*scored, asking("Thanks!")])
    data = DataConfig(dir=str(tmp_path), train=train, valid=valid)
    corpus = open_corpus_of(Experiment(model=small_config(encoder_layers=0), data=data), "train")
    assert [{"messages": json.loads(cell)} for (cell,) in corpus.examples()] == kept


def test_rows_of_ids_that_mask_only_their_start_token_share_no_prompt(tmp_path):
    name = write_rows(tmp_path / "a", [masked("^", f"text {n}") for n in range(40)])
    data = DataConfig(dir=str(tmp_path), train=name)
    splits = open_splits(Experiment(model=small_config(encoder_layers=0), data=data))
    assert [len([*x[""].corpus.examples()]) for x in splits.values()] == [38, 2]


@pytest.mark.parametrize("row", [chat, masked])
def test_keep_overlap_holds_out_some_replies_to_a_prompt_that_all_share(tmp_path, row):
    name = write_rows(tmp_path / "a", [row("Tell a joke.", f"Joke {n}") for n in range(40)])
    data = DataConfig(dir=str(tmp_path), train=name, keep_overlap=True)
    splits = open_splits(Experiment(model=small_config(encoder_layers=0), data=data))
    assert [len([*x[""].corpus.examples()]) for x in splits.values()] == [38, 2]


@pytest.mark.slow
def test_the_ends_of_a_book_are_counted_as_left_out_and_as_seen(cli, tmp_path):
    lines = book("moby", 400).splitlines(keepends=True)
    for name, part in {"books": lines, "last.txt": lines[-40:], "first.txt": lines[:100]}.items():
        (tmp_path / name).write_text("".join(part))
    assert text_of(tmp_path, "train", valid="last.txt") == "".join(lines[:-40])
    data = f"--data.dir={tmp_path}", "--data.train=books", "--data.valid=last.txt"
    results = cli("--experiment=language_model", *BRIEF, *data, f"--workdir={tmp_path}/run").out
    assert json.loads(results)["valid"]["dropped_overlap"] == 1
    found = cli("evaluate", f"--checkpoint={tmp_path}/run", f"--data.test={tmp_path}/first.txt")
    assert json.loads(found.out)["seen_in_training"] == 100


@pytest.mark.parametrize("scored", ["text", "rows", "array"])
@pytest.mark.parametrize("trained", ["text", "rows", "array"])
def test_shuffled_documents_are_left_out_whether_a_side_has_text_or_ids(tmp_path, trained, scored):
    backend, end = backend_of("bytes"), tokenizer_in(tmp_path, "bytes").end_id
    texts = [prose(n, 3 if n % 2 else 40) for n in range(40)]

    def file(name, form, chosen):
        ids = [[*backend.encode(text).ids, end] for text in chosen]
        records = {"text": [{"text": x} for x in chosen], "rows": [{"input_ids": x} for x in ids]}
        return write_rows(tmp_path / name, records.get(form, ids))

    files = {"train": file("t", trained, texts), "valid": file("v", scored, texts[::-5])}
    _, task = task_on(tmp_path, [], **files, keep_overlap=False)
    rows = [task.batch(step)["targets"][0] for step in range(1, 3 * task.rows_per_epoch)]
    learned = "".join(backend.decode(row.tolist()) for row in rows)
    assert [x for x in texts if x[:9] in learned] == [x for x in texts if x not in texts[::-5]]
