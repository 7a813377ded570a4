"""An example is the prompt as `generate` builds it, the reply, and a token at which that stops."""

import dataclasses
import datetime
import functools
import json
import random

import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

import tformer
from tests.helpers import BRIEF, random_model, record_of, small_config
from tests.interop.samples import sample
from tests.interop.theirs import edit_json, trained_pieces, write_folder
from tformer.data.chat import PLAIN_TEMPLATE, ChatFormat
from tformer.inference.generating import for_reply

SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>", "<|done|>"]
TURNS = "{% for m in messages %}<|turn|>{{ m.role + '\\n' }}BODY{% endfor %}"
TURNS += "{{ '<|turn|>assistant\\n' if add_generation_prompt }}"
CUT = "{{ m.content.rpartition('</think>')[2] }}"
TEMPLATES = {
    "plain": PLAIN_TEMPLATE,
    "closed by its own token": TURNS.replace("BODY", "{{ m.content }}<|done|>\n "),
    "never closed": TURNS.replace("BODY", "{{ m.content + '\\n\\n' }}"),
    "closed twice": TURNS.replace("BODY", "{{ m.content }}<|done|>")
    + "{{ eos_token if not add_generation_prompt }}",
    "cuts the thinking": TURNS.replace("BODY", CUT + "<|done|>"),
    "opens the thinking too": TURNS.replace("BODY", CUT + "{{ eos_token }}")
    + "{{ '<think>' if add_generation_prompt }}",
    "ends its prompt in a space": "{{ bos_token }}{% for m in messages %}{{ m.role }}: "
    "{{ m.content + eos_token }}{% endfor %}{{ 'assistant: ' if add_generation_prompt }}",
    "marks the last question": "{% for m in messages %}{{ '!' if loop.last and m.role == 'user' }}"
    "{{ m.content }}{{ '=' if m.role == 'user' else eos_token }}{% endfor %}",
}
KINDS = ["bytes", "bytes after a space", "prepended space", "metaspace"]
WORDS = ["The cat", "sat", "12", "3*4=", "café", "\n", "<s>old</s>", "<|done|>", "<|turn|>", "?"]


@functools.cache
def backend_of(kind):
    """GPT-2's kind, with or without its prefix space, and the two ways to write Llama 2's."""
    is_spaced = not kind.startswith("bytes")
    pieces = trained_pieces("spaced" if is_spaced else "bytes", SPECIAL)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(**pieces, byte_fallback=is_spaced))
    if kind == "prepended space":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    elif kind == "metaspace":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind != "bytes")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps) if is_spaced else decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([AddedToken(x, normalized=False) for x in ("<think>", "</think>")])
    return backend


def tokenizer_in(folder, kind, template=None):
    backend_of(kind).save(str(folder / "tokenizer.json"))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return tformer.Tokenizer(folder / "tokenizer.json")


def task_on(folder, records, **data):
    """Each example of an epoch as ids and the flags of their loss, and the task."""
    (folder / "a.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))
    names = dict(train="a.jsonl", valid="a.jsonl", keep_overlap=True, max_length=400)
    task = tformer.text_task(
        tformer.Experiment(
            model=small_config(vocab_size=None, encoder_layers=0, decoder_layers=1),
            data=tformer.DataConfig(dir=str(folder), **names | data),
            tokenizer=tformer.TokenizerConfig(file=str(folder / "tokenizer.json")),
            train=tformer.TrainConfig(batch_tokens=400, eval_samples=0, precision="float32"),
        )
    )
    examples = []
    for batch in map(task.batch, range(1, task.rows_per_epoch + 1)):
        for segment in range(1, batch["segment_ids"].max() + 1):
            own = {name: x[batch["segment_ids"] == segment].tolist() for name, x in batch.items()}
            examples.append(([*own["tokens"], own["targets"][-1]], [0, *own["weights"]]))
    return examples, task


def drawn_text(draws):
    return " ".join(["so", *draws.choices(WORDS, k=draws.randint(0, 3)), draws.choice("ab")])


def drawn_conversation(draws):
    messages = []
    for _ in range(draws.randint(1, 3)):
        thought = draws.choice(["", f"<think>{drawn_text(draws)}</think>"])
        reply = {"role": "assistant", "content": thought + drawn_text(draws)}
        messages += [{"role": "user", "content": drawn_text(draws)}, reply]
    messages[1] |= {"train": False} if len(messages) > 2 and draws.random() < 0.5 else {}
    return messages


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", TEMPLATES)
def test_each_reply_follows_the_prompt_of_chat_and_ends_where_that_stops(tmp_path, template, kind):
    draws, backend = random.Random(f"{template} {kind}"), backend_of(kind)
    conversations = [drawn_conversation(draws) for _ in range(6)]
    tokenizer_in(tmp_path, kind, TEMPLATES[template])
    examples, task = task_on(tmp_path, [{"messages": x} for x in conversations])
    model = tformer.Model({}, small_config(encoder_layers=0), task.tokenizer)
    special, learned = range(len(SPECIAL)), 0
    for messages in conversations:
        for turn in (at for at in range(1, len(messages), 2) if messages[at].get("train", True)):
            replying, (prompt, _) = for_reply(model, messages[:turn])
            harmless = [x | {"content": "a"} for x in messages[:turn]]
            frame = [x for x in for_reply(model, harmless)[1].reads if x in special]
            assert [x for x in prompt if x in special] == frame
            said = messages[turn]["content"]
            said = said.removeprefix("<think>") if "opens" in template else said
            replies = []
            for ids, weights in (x for x in examples if x[0][: len(prompt)] == prompt):
                length = [*weights, 0].index(0, len(prompt)) - len(prompt)
                if length and not weights[len(prompt) - 1]:
                    replies.append(ids[len(prompt) : len(prompt) + length])
            *reply, end = next(x for x in replies if backend.decode(x[:-1], False) == said)
            assert end in replying.tokenizer.roles.ends and not {*reply} & {*special}
            assert end not in replying.tokenizer.roles.banned
            learned += len(reply) + 1
    assert learned == sum(sum(weights) for _, weights in examples)


@pytest.mark.parametrize("kind", KINDS)
def test_a_completion_goes_on_from_its_prompt_in_training_and_in_every_score(tmp_path, kind):
    draws, backend = random.Random(kind), backend_of(kind)
    pairs = {"3*4=": "12", "Legs?\n": "Eight.", "The cat": " sat"}
    pairs |= {
        f"{n} {drawn_text(draws)}": draws.choice(["", " "]) + drawn_text(draws) for n in range(5)
    }
    tokenizer = tokenizer_in(tmp_path, kind)
    records = [{"q": x, "a": y} for x, y in pairs.items()]
    examples, task = task_on(tmp_path, records, source="q", target="a")
    model = random_model(tokenizer, encoder_layers=0, decoder_layers=1)
    scores = model.score([*pairs.values()], sources=[*pairs], end=True)
    for (prompt, completion), score in zip(pairs.items(), scores, strict=True):
        reads = tokenizer.as_prompt(tokenizer.encode(prompt))
        [written] = [ids[len(reads) :] for ids, _ in examples if ids[: len(reads)] == reads]
        assert backend.decode(written, False) == f"{completion}</s>"
        assert score.tokens == tokenizer.pieces(written)
    nats = -np.concatenate([x.token_log_probs for x in scores])
    assert task.evaluate(model.params, "valid", False)["loss"] == pytest.approx(nats.mean(), 1e-5)


def test_a_reply_may_write_the_special_tokens_around_its_thinking(tmp_path):
    backend = tokenizers.Tokenizer.from_str(backend_of("bytes").to_str())
    backend.add_special_tokens(["<think>", "</think>"])
    roles = dataclasses.replace(tokenizer_in(tmp_path, "bytes").roles, spellings_are_text=False)
    tokenizer = tformer.Tokenizer.with_roles(backend, roles, TEMPLATES["opens the thinking too"])
    messages = [("user", "</think>"), ("assistant", "<think>a</think>b</s>"), ("user", "c")]
    messages = [{"role": role, "content": content} for role, content in messages]
    [(tokens, targets, *_)] = ChatFormat(tokenizer).examples(messages[:2])
    closing, end = map(backend.token_to_id, ("</think>", "</s>"))
    assert tokens.count(closing) == targets.count(closing) == targets.count(end) == 1
    assert "assistant\nb</s><|turn|>" in ChatFormat(tokenizer).render(
        [messages[0], messages[1] | {"content": "<think>a</think>b"}, messages[2]]
    )


@pytest.mark.parametrize("frame", ["<s>{}</s>", "<s>{}"])
def test_a_shard_with_start_tokens_trains_and_scores_as_its_text(tmp_path, frame):
    texts = ["The cat sat.", "It 's café", "twenty-one"]
    tokenizer, backend = tokenizer_in(tmp_path, "bytes"), backend_of("bytes")
    np.save(tmp_path / "a.npy", backend.encode("".join(map(frame.format, texts))).ids)
    np.save(tmp_path / "b.npy", backend.encode("".join(map("<s>{}</s>".format, texts))).ids)
    _, of_text = task_on(tmp_path, [{"text": x} for x in texts])
    examples, of_ids = task_on(tmp_path, [], train="a.npy", valid="b.npy")
    whole = {backend.decode(ids, False) for ids, weights in examples[1:-1] if all(weights[1:])}
    assert whole == {f"<s>{x}</s>" for x in texts}
    params = random_model(tokenizer, encoder_layers=0, decoder_layers=1).params
    assert of_ids.evaluate(params, "valid", False) == of_text.evaluate(params, "valid", False)


@pytest.mark.torch
@pytest.mark.parametrize("model_type", ["qwen2", "llama"])
def test_a_template_has_the_variables_of_transformers_also_after_an_export(tmp_path, model_type):
    import transformers

    folder = write_folder(tmp_path / "theirs", model_type)
    edit_json(folder / "tokenizer_config.json", sep_token="<sep>")
    (folder / "chat_template.jinja").write_text(
        "{{ bos_token }}{{ unk_token }}{{ documents is none }}{% for m in messages %}"
        "{{ m.content }}{{ sep_token if m.role == 'user' else eos_token }}{% endfor %}"
    )
    messages = [{"role": x, "content": "The cat"} for x in ("user", "assistant", "user")]
    tformer.export(ours := tformer.load(folder), tmp_path / "ours")
    for name in ("theirs", "ours"):
        theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / name)
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert for_reply(ours, messages)[1].reads == expected


def chat_flags(folder):
    asked = [{"role": "user", "content": x} for x in ("red", "blue")]
    records = [{"messages": [x, {"role": "assistant", "content": "so"}]} for x in asked]
    (folder / "a.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records) * 8)
    data = f"--data.dir={folder} --data.train=a.jsonl --data.valid=a.jsonl --data.keep_overlap"
    return [*data.split(), "--data.max_length=64", "--train.batch_tokens=128"], asked


@pytest.mark.slow
def test_a_run_keeps_the_date_on_which_it_started(cli, tmp_path):
    dated = "{{ strftime_now('%d %b %Y') }}" + TEMPLATES["closed twice"]
    tokenizer_in(tmp_path, "bytes", dated)
    flags, asked = chat_flags(tmp_path)
    flags += ["--experiment=language_model", *BRIEF, f"--tokenizer.file={tmp_path}/tokenizer.json"]
    first = datetime.date.today()
    today = json.loads(cli(*flags, f"--workdir={tmp_path}/today").out)["valid"]
    assert str(first) <= record_of(tmp_path / "today")["data"]["date"] <= str(datetime.date.today())
    flags += [f"--workdir={(run := tmp_path / 'earlier')}"]
    earlier = json.loads(cli(*flags, "--data.date=1999-12-31").out)["valid"]
    assert json.loads(cli("evaluate", f"--checkpoint={run}").out)["loss"] == earlier["loss"]
    assert earlier["loss"] != today["loss"]
    resumed = cli(*flags, "--train.steps=3")
    assert resumed.status == 0 and "batches changed" not in resumed.err
    model = tformer.load(run)
    assert model.tokenizer.decode(for_reply(model, asked[:1])[1].reads).startswith("31 Dec 1999")


@pytest.mark.slow
def test_lora_teaches_a_base_model_the_token_that_ends_a_reply(cli, tmp_path):
    tokenizer = tokenizer_in(tmp_path, "bytes", TEMPLATES["closed by its own token"])
    base = sample("llama", tokenizer)
    # As in Llama 3, the tokens that pretraining never saw share one row, and so one logit.
    base.params["embedding"]["output"][: len(SPECIAL)] = 0
    tformer.export(base, tmp_path / "base")
    flags, asked = chat_flags(tmp_path)
    flags += ["--experiment=finetune", f"--train.init_from={tmp_path}/base", "--train.lora_rank=4"]
    flags += "--train.steps=150 --optimizer.learning_rate=0.03 --train.precision=float32".split()
    result = cli(*flags, "--train.eval_samples=0", f"--workdir={tmp_path}/run")
    assert result.status == 0, result.err
    tuned = tformer.load(tmp_path / "run")
    assert tuned.chat(asked[:1], max_new_tokens=8, temperature=0) == "so"
    moved = tuned.params["embedding"]["output"] != base.params["embedding"]["output"]
    assert np.flatnonzero(moved.any(1)).tolist() == [3, 4]
