"""Conversations: how they are read, which of their tokens carry loss, and replies to them."""

import copy
import json

import numpy as np
import pytest

import tformer
from tests.helpers import BRIEF, read_corpus
from tests.interop.samples import sample
from tests.interop.theirs import open_theirs
from tformer.data.batches import UNSCORED
from tformer.data.chat import PLAIN_TEMPLATE, ChatFormat

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = [("system", "be brief"), ("user", "hi"), ("assistant", "hello")]
TURNS += [("user", "one"), ("assistant", "two three")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
SHARED = [{"from": dict(user="human", assistant="gpt").get(x, x), "value": y} for x, y in TURNS]


def with_template(tokenizer, template):
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = template
    return tokenizer


def marked(tokenizer, tokens, targets):
    """The text, with brackets around each stretch that carries loss."""
    ids = [*tokens, targets[-1]]
    assert all(x in (UNSCORED, y) for x, y in zip(targets, ids[1:], strict=True))
    pieces = (
        tokenizer.spelling(x) if x in tokenizer.special_ids else tokenizer.decode([x]) for x in ids
    )
    scored = zip(pieces, [UNSCORED, *targets], strict=True)
    return "".join(x if y == UNSCORED else f"[{x}]" for x, y in scored).replace("][", "")


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_each_reply_and_its_closing_token_carry_loss_and_nothing_else(letters):
    [example] = ChatFormat(with_template(letters, PLAIN_TEMPLATE)).examples(MESSAGES)
    assert marked(letters, *example[:2]) == (
        "<s>System:\nbe brief\n\nUser:\nhi\n\nAssistant:\n[hello</s>]\n\n"
        "User:\none\n\nAssistant:\n[two three</s>]"
    )


def test_a_template_that_rewrites_earlier_turns_gives_each_reply_its_own_example(letters):
    template = (
        "{% for x in messages %}{{ x.role[0] }}:"
        "{{ x.content if loop.last or x.role == 'user' else '-' }}{{ eos_token }}{% endfor %}"
        "{{ 'a:' if add_generation_prompt }}"
    )
    examples = ChatFormat(with_template(letters, template)).examples(MESSAGES[1:])
    assert [marked(letters, *each[:2]) for each in examples] == [
        "u:hi</s>a:[hello</s>]",
        "u:hi</s>a:-</s>u:one</s>a:[two three</s>]",
    ]


@pytest.mark.parametrize(
    "template", ["{{ messages.__class__.__mro__ }}", "{{ messages.pop() }}", "{% for %}"]
)
def test_a_template_is_data_that_reaches_nothing_in_python(letters, template):
    with pytest.raises(tformer.InputError, match="the chat template fails"):
        ChatFormat(with_template(letters, template)).prompt(MESSAGES)


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.jsonl", lines({"messages": MESSAGES})),
        ("a.jsonl", "\ufeff\r\n" + lines({"id": 7, "conversations": SHARED}) + "\n"),
        ("a.jsonl", lines({"system": "be brief", "conversations": SHARED[1:]})),
        ("a.jsonl", lines({"Messages": [{"Role": x.upper(), "Content": y} for x, y in TURNS]})),
        ("a.jsonl", lines({"conversation": json.dumps(MESSAGES)})),
        ("a.json", json.dumps([{"messages": MESSAGES}], indent=2)),
    ],
)
def test_each_usual_spelling_gives_the_same_conversation(tmp_path, name, text):
    [(cell,)] = read_corpus(tmp_path, name, text, sides=1)
    assert json.loads(cell) == MESSAGES


def test_a_column_named_messages_is_chat_only_if_it_holds_messages(tmp_path):
    table = 'id,messages\n1,"{}"\n'.format(json.dumps(SHARED).replace('"', '""'))
    [(cell,)] = read_corpus(tmp_path, "a.csv", table, sides=1, target="messages")
    assert json.loads(cell) == MESSAGES
    text = lines({"messages": "see you"})
    assert read_corpus(tmp_path, "a.jsonl", text, sides=1, target="messages") == [("see you",)]


def test_an_export_stops_at_the_token_that_closes_a_turn(letters, tmp_path):
    template = "{% for x in messages %}{{ x.content }}{{ pad_token }}{% endfor %}"
    tformer.export(sample("llama", with_template(letters, template)), tmp_path)
    settings = json.loads((tmp_path / "generation_config.json").read_text())
    assert settings["eos_token_id"] == [letters.end_id, letters.pad_id]


@pytest.mark.parametrize(
    "record, message",
    [
        ({"messages": MESSAGES[:2]}, "no reply"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "message 1 has the role 'robot'"),
        ({"messages": [*MESSAGES, {"role": "user"}]}, "message 6 has no text"),
        ({"messages": "hello"}, "a conversation is a list"),
        ({"text": "hello"}, "there is no 'messages'"),
        ({"messages": MESSAGES, "tools": [{"name": "a"}]}, "it has tools"),
    ],
)
def test_a_malformed_conversation_is_refused_with_its_line(tmp_path, record, message):
    text = lines({"messages": MESSAGES}) + "\n" + lines(record)
    with pytest.raises(tformer.InputError, match=f"a.jsonl, line 3: .*{message}"):
        read_corpus(tmp_path, "a.jsonl", text, sides=1)


@pytest.mark.slow
def test_a_model_learns_to_reply_and_its_export_keeps_the_template(cli, tmp_path):
    answers = {"red": "rood", "blue": "blauw", "green": "groen"}
    records = (
        {"messages": [{"role": "user", "content": x}, {"role": "assistant", "content": y}]}
        for x, y in answers.items()
    )
    (data := tmp_path / "chat.jsonl").write_text(lines(*records) * 20)
    flags = "--model.d_model=32 --train.steps=150 --data.max_length=64 --train.batch_tokens=256"
    flags += " --model.feed_forward=gated --optimizer.learning_rate=0.01 --train.eval_samples=1"
    flags += " --model.block=sequential"
    (valid := tmp_path / "valid.jsonl").write_text(lines({"messages": MESSAGES}))
    flags = *flags.split(), f"--data.train={data}", f"--data.valid={valid}", "--train.select=last"
    result = cli("--experiment=language_model", *BRIEF, *flags, f"--workdir={tmp_path}/run")
    assert result.status == 0, result.err
    assert cli("export", f"--checkpoint={tmp_path}/run", f"--output={tmp_path}/hf").status == 0
    for folder in ("run", "hf"):
        model = tformer.load(tmp_path / folder)
        for asked, answer in answers.items():
            assert model.chat([{"role": "user", "content": asked}], temperature=0) == answer
    chat = "--chat", "--prompt=blue", "--decode.temperature=0"
    assert cli("generate", f"--checkpoint={tmp_path}/run", *chat).out.strip() == "blauw"


@pytest.mark.hub
def test_smollm2_has_the_ids_and_the_reply_of_transformers(tmp_path):
    ours, (theirs, tokenizer) = tformer.load(SMOL), open_theirs(SMOL)
    asked = [{"role": "user", "content": " What is the capital of France? 😀\n"}]
    for messages in (asked, MESSAGES[:4]):
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        [prompt] = inputs["input_ids"].tolist()
        assert ChatFormat(ours.tokenizer).prompt(messages) == prompt
        ids = theirs.generate(**inputs, do_sample=False, max_new_tokens=24)[0, len(prompt) :]
        expected = tokenizer.decode(ids, skip_special_tokens=True)
        assert ours.chat(messages, max_new_tokens=24) == expected
    assert "".join(ours.chat(messages, max_new_tokens=24, stream=True)) == expected

    (data := tmp_path / "chat.jsonl").write_text(lines({"messages": MESSAGES}))
    (valid := tmp_path / "valid.jsonl").write_text(lines({"messages": MESSAGES[:3]}))
    overrides = {"train.init_from": SMOL, "data.train": str(data), "data.valid": str(valid)}
    overrides["data.keep_overlap"] = True
    from tformer.tasks.finetuning import with_starting_model

    task = tformer.text_task(with_starting_model(tformer.load_experiment("finetune", overrides)))
    row = {name: x[0][task.batch(1)["segment_ids"][0] == 1] for name, x in task.batch(1).items()}
    targets = np.where(row["weights"], row["targets"], UNSCORED).tolist()
    whole = tokenizer.apply_chat_template(MESSAGES)["input_ids"]
    assert [*row["tokens"], targets[-1]] == whole[:-1]  # Nothing learns from the last line break.
    assert marked(ours.tokenizer, row["tokens"].tolist(), targets) == (
        "<|im_start|>system\nbe brief<|im_end|>\n<|im_start|>user\nhi<|im_end|>\n"
        "<|im_start|>assistant\n[hello<|im_end|>]\n<|im_start|>user\none<|im_end|>\n"
        "<|im_start|>assistant\n[two three<|im_end|>]"
    )
    tformer.export(ours, tmp_path / "hf")
    assert open_theirs(tmp_path / "hf")[1].apply_chat_template(MESSAGES)["input_ids"] == whole


def test_a_table_of_conversations_is_read_like_records(tmp_path):
    spelt = json.dumps(MESSAGES[1:]).replace('"', '""')
    table = f'system,messages\nbe brief,"{spelt}"\n'
    [(cell,)] = read_corpus(tmp_path, "a.csv", table, sides=1, target="messages")
    assert json.loads(cell) == MESSAGES
    with pytest.raises(tformer.InputError, match="a.csv, row 1: .*--data.ignore=persona"):
        read_corpus(tmp_path, "a.csv", table.replace("system", "persona"), 1, target="messages")


def test_a_prompt_that_is_a_list_of_messages_is_refused_for_being_one(tmp_path):
    text = 2 * lines({"prompt": MESSAGES[:2], "completion": MESSAGES[2:3]})
    with pytest.raises(tformer.InputError, match="'prompt' holds a list.*one list.*messages"):
        read_corpus(tmp_path, "a.jsonl", text, source="prompt", target="completion")


@pytest.mark.parametrize("count", [1, 2])
def test_conversations_that_are_all_switched_off_are_refused_for_that(tmp_path, count):
    text = count * lines({"messages": MESSAGES, "label": False})
    with pytest.raises(tformer.InputError, match="label.* turns each row off.*--data.ignore"):
        read_corpus(tmp_path, "a.jsonl", text, sides=1)
