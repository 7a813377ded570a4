"""Heads for sequence classification against `transformers`, and `embed` against its peer."""

import shutil

import numpy as np
import pytest

import tformer
from tests.interop.theirs import (
    CORPUS,
    SIZES,
    edit_json,
    their_label_logits,
    write_folder,
    write_tokenizer,
)
from tformer.interop.families import FAMILIES

TEXTS = ["The cat sat.", "It 's café, twenty-one. Use .NET ?", "a"]
PAIRS = [("The cat sat.", "forty-two"), ("one", "It 's café, twenty-one.")]
REAL = ["A wonderful, moving film.", "It's 2026 — naïve café, 😀", "", "far too long " * 300]


def our_label_logits(model, texts):
    by_label = ({x.label: x.logit for x in each} for each in model.classify(texts))
    return np.array([[each[label] for label in model.config.labels] for each in by_label])


@pytest.mark.torch
@pytest.mark.parametrize("model_type", [name for name, x in FAMILIES.items() if x.classifier])
def test_a_tiny_classifier_is_imported_and_exported_again(model_type, tmp_path):
    import torch
    import transformers

    tokenizer = write_tokenizer(tmp_path / "theirs", model_type)
    keys = {f"{x}_token_id": getattr(tokenizer, f"{x}_token_id") for x in ("bos", "eos", "pad")}
    keys |= {"vocab_size": len(tokenizer), "id2label": dict(enumerate(["no", "yes", "maybe"]))}
    config = transformers.AutoConfig.for_model(model_type, **SIZES[model_type] | keys)
    torch.manual_seed(0)
    theirs = transformers.AutoModelForSequenceClassification.from_config(config)
    for tensor in theirs.parameters():
        tensor.data += 0.3 * torch.randn_like(tensor)
    theirs.save_pretrained(tmp_path / "theirs")
    ours = tformer.load(tmp_path / "theirs")
    tformer.export(ours, tmp_path / "ours")
    found = our_label_logits(ours, TEXTS + PAIRS)
    assert ours.config.labels == ("no", "yes", "maybe")
    for folder in ("theirs", "ours"):
        expected = their_label_logits(tmp_path / folder, TEXTS + PAIRS)
        np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=folder)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name, texts",
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", REAL),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", [("Was the film good?", x) for x in REAL if x]),
    ],
)
def test_a_pretrained_classifier_gives_the_logits_of_transformers(name, texts):
    found = our_label_logits(tformer.load(name), texts)
    expected = their_label_logits(name, texts)
    print(f"{name}: the largest difference in a logit is {abs(found - expected).max():.1e}")
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.hub
def test_minilm_gives_the_vectors_of_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    found, expected = tformer.load(name).embed(REAL), SentenceTransformer(name).encode(REAL)
    print(f"{name}: the largest difference is {abs(found - expected).max():.1e}")
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.torch
@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_each_pooling_of_a_folder_is_followed(model_type, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    base = modules.Transformer(
        str(write_folder(tmp_path / "base", model_type, tie_word_embeddings=True)), max_seq_length=9
    )
    every = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    for name, rest in {
        "joined": [modules.Pooling(16, every)],
        "normalized": [modules.Pooling(16, "cls"), modules.Normalize()],
    }.items():
        SentenceTransformer(modules=[base, *rest]).save(
            str(tmp_path / name), create_model_card=False
        )
        prompt = {"prompts": {"query": "one "}, "default_prompt_name": "query"}
        edit_json(tmp_path / name / "config_sentence_transformers.json", **prompt)
        expected = SentenceTransformer(str(tmp_path / name)).encode(TEXTS, batch_size=1)
        np.testing.assert_allclose(tformer.load(tmp_path / name).embed(TEXTS), expected, atol=1e-4)
    dense = SentenceTransformer(modules=[base, modules.Pooling(16), modules.Dense(16, 4)])
    dense.save(str(tmp_path / "dense"), create_model_card=False)
    with pytest.raises(tformer.InputError, match="Dense"):
        tformer.load(tmp_path / "dense").embed(TEXTS)


@pytest.mark.torch
def test_a_fine_tuned_run_and_its_export_keep_the_pooling(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    base = modules.Transformer(str(write_folder(tmp_path / "base", "bert")), max_seq_length=9)
    original = SentenceTransformer(modules=[base, modules.Pooling(16, "cls"), modules.Normalize()])
    original.save(str(tmp_path / "st"), create_model_card=False)
    (tmp_path / "a.txt").write_text("\n".join(CORPUS))
    flags = {"train.init_from": f"{tmp_path}/st", "data.train": f"{tmp_path}/a.txt"}
    flags |= {"train.steps": 1, "optimizer.learning_rate": 0.002, "data.max_length": 16}
    tformer.train(tformer.load_experiment("finetune", flags), tmp_path / "run")
    shutil.rmtree(tmp_path / "st")
    tuned = tformer.train(
        tformer.load_experiment("finetune", flags | {"train.steps": 2}), tmp_path / "run"
    )
    tformer.export(tuned, tmp_path / "hf")
    expected = SentenceTransformer(str(tmp_path / "hf")).encode(TEXTS, batch_size=1)
    assert (expected * original.encode(TEXTS)).sum(1) == pytest.approx(1, abs=0.05)
    for model in (tuned, tformer.load(tmp_path / "hf")):
        np.testing.assert_allclose(model.embed(TEXTS), expected, atol=1e-4)
