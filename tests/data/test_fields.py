"""Whatever a record holds that could change what is learned is read, or refused by name."""

import json

import numpy as np
import pytest

import tformer
from tests.data.test_as_generated import TURNS, backend_of, task_on, tokenizer_in
from tests.helpers import random_model, read_corpus
from tformer import InputError

TEMPLATE = TURNS.replace("BODY", "{{ m.content }}<|done|>")
THINKING = TURNS.replace(
    "BODY",
    "{{ '<think>%s</think>' % m.reasoning_content if m.reasoning_content }}{{ m.content }}<|done|>",
)


def exchange(asked, reply, **fields):
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": reply, **fields}]


def learned(folder, records, template=TEMPLATE, **data):
    """The text of each example's targets that carry loss."""
    tokenizer_in(folder, "bytes", template)
    examples, _ = task_on(folder, records, **data)
    scored = ([x for x, weight in zip(*each, strict=True) if weight] for each in examples)
    return sorted(backend_of("bytes").decode(ids, False) for ids in scored)


@pytest.mark.parametrize(
    "off", [{"train": False}, {"loss_mask": 0}, {"weight": False}, {"weight": 0}, {"Weight": 0.0}]
)
def test_a_reply_that_is_switched_off_is_read_and_not_learned(tmp_path, off):
    messages = exchange("Legs?", "Nine.", **off) + exchange("Again.", "Eight.", weight=1)
    assert learned(tmp_path, [{"messages": messages}]) == ["Eight.<|done|>"]
    ignore = (*off,)
    assert learned(tmp_path, [{"messages": messages}], ignore=ignore) == [
        "Nine.<|done|>Eight.<|done|>"
    ]


@pytest.mark.parametrize("off", [{"label": False}, {"weight": 0}, {"train": "False"}])
def test_a_row_that_is_switched_off_is_dropped_in_any_form(tmp_path, off):
    on = dict.fromkeys(off, True)
    rows = [{"messages": exchange("a", "no"), **off}, {"messages": exchange("b", "yes"), **on}]
    assert learned(tmp_path, rows) == ["yes<|done|>"]
    rows = [{"q": "a", "a": "no", **off}, {"q": "b", "a": "yes", **on}]
    assert learned(tmp_path, rows, source="q", target="a") == ["yes</s>"]
    table = "\n".join(",".join(map(str, x)) for x in [rows[0], *map(dict.values, rows)])
    assert read_corpus(tmp_path, "a.csv", table, source="q", target="a") == [("", ""), ("b", "yes")]


def test_a_lone_texts_label_is_its_class_and_a_models_input_has_no_switch(cli, trained, tmp_path):
    assert read_corpus(tmp_path, "a.csv", "text,label\na,false", 1, target="text") == [("a",)]
    (tmp_path / "b.csv").write_text("en,weight\nsixty,0")
    assert cli("translate", f"--checkpoint={trained}", f"--input={tmp_path}/b.csv").out.strip()


def test_the_template_gets_the_whole_message(tmp_path):
    rows = [{"id": 7, "messages": exchange("Legs?", "Eight.", reasoning_content="Four each.")}]
    assert learned(tmp_path, rows, THINKING) == ["<think>Four each.</think>Eight.<|done|>"]


@pytest.mark.parametrize(
    "record, name",
    [
        ({"messages": exchange("a", "b", reasoning_content="c")}, "reasoning_content"),
        ({"messages": exchange("a", "b", masked=False)}, "masked"),
        ({"messages": exchange("a", "b", weight=0.5)}, "weight"),
        ({"messages": exchange("a", "b"), "system_prompt": "c"}, "system_prompt"),
        ({"messages": exchange("a", "b"), "label": 0}, "label"),
        ({"input_ids": [7, 8], "prompt_mask": [1, 0]}, "prompt_mask"),
    ],
)
def test_a_field_that_nothing_reads_is_refused_until_it_is_ignored(tmp_path, record, name):
    with pytest.raises(InputError, match=f"a.jsonl, line 1: .*'{name}'.*--data.ignore={name}"):
        learned(tmp_path, [record] * 2)
    assert learned(tmp_path, [record] * 2, ignore=(name,))


@pytest.mark.parametrize(
    "masks",
    [
        {"labels": [-100, -100, -100, 9, 10, 2, -100]},
        {"loss_mask": [0, 0, 0, 1, 1, 1, 1]},
        {"completion_mask": [False] * 3 + [True] * 4},
        {"assistant_masks": [1, 1, 0, 1, 1, 1, 1], "weights": [0.0, 0.0, 1, 1, 1, 1, 1]},
    ],
)
def test_a_mask_beside_token_ids_takes_their_loss_away(tmp_path, masks):
    tokenizer = tokenizer_in(tmp_path, "bytes")
    row = {"input_ids": [1, 7, 8, 9, 10, 2, 0], "attention_mask": [1] * 6 + [0], **masks}
    examples, task = task_on(tmp_path, [row] * 2)
    assert examples == 2 * [([1, 7, 8, 9, 10, 2], [0, 0, 0, 1, 1, 1])]
    model = random_model(tokenizer, encoder_layers=0, decoder_layers=1)
    logits = np.asarray(tformer.apply_model(model.params, model.config, np.array([1, 7, 8, 9, 10])))
    expected = np.mean(np.log(np.exp(logits[2:]).sum(1)) - logits[[2, 3, 4], [9, 10, 2]])
    assert task.evaluate(model.params, "valid", False)["loss"] == pytest.approx(expected, 1e-5)


def test_a_row_with_a_mask_is_read_whole_and_as_given_even_beside_its_text(tmp_path):
    tokenizer_in(tmp_path, "bytes")
    ids = [3, 7, 8, 2, 3, 9, 10, 2]  # The end token closes the question too.
    row = {"text": "ab", "input_ids": ids, "labels": [-100] * 5 + ids[5:]}
    examples, _ = task_on(tmp_path, [row] * 8)
    assert examples == 8 * [(ids, [0] * 5 + [1] * 3)]


@pytest.mark.parametrize("name, value", [("weight", "0.5"), ("train", "no")])
def test_a_switch_that_is_neither_on_nor_off_is_refused(tmp_path, name, value):
    with pytest.raises(InputError, match=f"'{name}', which can only be 1 or 0"):
        read_corpus(tmp_path, "a.csv", f"q,a,{name}\nx,y,{value}", source="q", target="a")
    assert read_corpus(tmp_path, "a.csv", source="q", target="a", ignore=(name,)) == [("x", "y")]


def test_a_reply_keeps_its_space_where_the_template_moves_the_system_prompt(tmp_path):
    moving = (
        "{% for m in messages if m.role != 'system' %}"
        "{{ messages[0].content if loop.last and m.role == 'user' and messages[1:] }}"
        "{{ m.content + '=' if m.role == 'user' else ' ' + m.content + eos_token }}{% endfor %}"
    )
    messages = [{"role": "system", "content": "Be brief."}, *exchange("Legs?", "Eight.")]
    assert learned(tmp_path, [{"messages": messages}], moving) == [" Eight.</s>"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_side_joins_columns_and_alpacas_input_is_never_lost(tmp_path, name):
    header, rows = ["instruction", "input", "output"], [["Add.", "1 2", "3"], ["Greet.", "", "Hi"]]
    records = (json.dumps(dict(zip(header, row, strict=True))) for row in rows)
    text = "\n".join(map(",".join, [header, *rows]) if name == "a.csv" else records)
    joined = read_corpus(tmp_path, name, text, source="instruction+input", target="output")
    assert joined == [("Add.\n\n1 2", "3"), ("Greet.", "Hi")]
    with pytest.raises(InputError, match=r"--data.source=instruction\+input"):
        read_corpus(tmp_path, name, source="instruction", target="output")


def test_a_column_may_have_a_plus_in_its_name(tmp_path):
    found = read_corpus(tmp_path, "a.csv", "a,b,a+b,c++\n1,2,3,4", source="a+b", target="c++")
    assert found == [("3", "4")]


def test_a_file_of_one_row_of_ids_is_no_object_of_columns(tmp_path):
    text = json.dumps({"input_ids": [7, 8, 9], "labels": [-100, 8, 9]})
    assert read_corpus(tmp_path, "a.jsonl", text, sides=1) == [("~7 8 9",)]
