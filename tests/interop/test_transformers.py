"""Both directions against Hugging Face `transformers`: tiny random models, then real ones."""

import copy
import json

import jax
import numpy as np
import pytest
import tokenizers

import tformer
from tests.helpers import assert_trees_close
from tests.interop.samples import EXPORTS, sample
from tests.interop.theirs import (
    BART,
    GROUPED,
    LAYERS,
    SIZES,
    T5,
    auto_class,
    both_logits,
    open_theirs,
    their_text,
)

ROPE = dict(rope_type="llama3", rope_theta=500.0, factor=8.0, original_max_position_embeddings=64)
ROPE |= dict(low_freq_factor=1.0, high_freq_factor=4.0)
LINEAR = dict(rope_type="linear", factor=3.0)
WINDOWED = GROUPED | dict(num_hidden_layers=3, use_sliding_window=True, sliding_window=4)
LOCAL_FIRST = ["sliding_attention", "full_attention", "sliding_attention"]
TINY = [
    ("gpt2", dict(n_embd=16, n_layer=2, n_head=2)),
    ("gpt2", dict(n_embd=16, n_layer=1, n_head=2, n_inner=8, scale_attn_weights=False)),
    ("llama", LAYERS | dict(num_key_value_heads=1, head_dim=12, rope_parameters=ROPE)),
    ("llama", LAYERS | dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=True)),
    ("t5", T5),
    ("t5", T5 | dict(feed_forward_proj="gated-gelu", tie_word_embeddings=False)),
    ("bart", BART | dict(scale_embedding=True)),
    ("marian", BART | dict(activation_function="swish", scale_embedding=True)),
    ("pegasus", BART),
    ("bert", LAYERS),
    ("roberta", LAYERS | dict(pad_token_id=1)),
    ("xlm-roberta", LAYERS | dict(pad_token_id=1)),
    ("distilbert", SIZES["distilbert"] | dict(activation="relu", sinusoidal_pos_embds=True)),
    ("gpt_neox", LAYERS | dict(rotary_pct=0.5, rotary_emb_base=30)),
    (
        "gpt_neox",
        LAYERS | dict(use_parallel_residual=False, attention_bias=False, rope_parameters=LINEAR),
    ),
    ("llama", LAYERS | dict(attention_bias=True)),
    ("mistral", GROUPED | dict(sliding_window=4, head_dim=6, rope_parameters=ROPE)),
    ("mixtral", GROUPED | dict(sliding_window=4, num_local_experts=5, num_experts_per_tok=3)),
    ("qwen2", WINDOWED | dict(max_window_layers=2, tie_word_embeddings=True)),
    ("qwen3", WINDOWED | dict(layer_types=LOCAL_FIRST, attention_bias=True, head_dim=12)),
    ("qwen3_moe", SIZES["qwen3_moe"] | WINDOWED | dict(mlp_only_layers=[1])),
    ("qwen3_moe", SIZES["qwen3_moe"] | dict(norm_topk_prob=True, decoder_sparse_step=2)),
    (
        "gemma3_text",
        WINDOWED
        | dict(
            layer_types=LOCAL_FIRST,
            query_pre_attn_scalar=5,
            final_logit_softcapping=2.0,
            rope_scaling=LINEAR,
            rope_local_base_freq=20.0,
        ),
    ),
]
TEXTS = [
    "translate English to German: A man is sleeping in a green room.",
    "It's 2026 — naïve café,  1234 × 5 <b>😀</b>\tand\n a line ",
    "The capital of France is",
]


def both_outputs(ours, theirs, tokenizer, texts, count=12):
    """Of a greedy search."""
    plain = dict(num_beams=1, do_sample=False)
    expected = []
    for text in texts:
        inputs = tokenizer(text, return_tensors="pt")
        ids = theirs.generate(**inputs, **plain, max_new_tokens=count)[0]
        ids = ids if ours.config.is_encoder_decoder else ids[inputs["input_ids"].shape[1] :]
        expected.append(tokenizer.decode(ids, skip_special_tokens=True))
    if not ours.config.is_encoder_decoder:
        return ours.generate(texts, max_new_tokens=count, beam_size=1), expected
    lines = ours.translate(texts, max_new_tokens=count, beam_size=1)
    return lines, [" ".join(text.splitlines()) for text in expected]


@pytest.mark.torch
@pytest.mark.parametrize("model_type, keys", TINY, ids=[name for name, _ in TINY])
def test_a_tiny_random_model_is_imported_and_exported_again(model_type, keys, tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    ids = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1)
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=300, **ids | copy.deepcopy(keys)
    )
    theirs = auto_class(model_type).from_config(config).eval()
    for name, tensor in theirs.state_dict().items():
        if model_type not in ("marian", "pegasus") or "positions" not in name:
            tensor += 0.3 * torch.randn_like(tensor)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"{n},": n for n in range(300)}, "3,")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.decoder = tokenizers.decoders.Fuse()
    words.add_special_tokens(["0,", "1,", "2,"])
    words.save(f"{tmp_path}/theirs/tokenizer.json")
    ours, rows = tformer.load(tmp_path / "theirs"), [list(range(5, 45)), [7, 8, 299]]
    np.testing.assert_allclose(*both_logits(ours, theirs, rows), atol=2e-4)
    if ours.config.decoder_layers:
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_file=f"{tmp_path}/theirs/tokenizer.json"
        )
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
        found, expected = both_outputs(ours, theirs, tokenizer, ["50, 60,", "70,"], 9)
        assert found == expected
    tformer.export(ours, tmp_path / "ours")
    theirs, _ = open_theirs(tmp_path / "ours")
    assert theirs.config.model_type == model_type or "roberta" in model_type
    found, expected = both_logits(ours, theirs, rows)
    np.testing.assert_allclose(*map(jax.nn.log_softmax, (found, expected[:, :300])), atol=2e-4)


@pytest.mark.torch
@pytest.mark.parametrize("name", EXPORTS)
def test_transformers_computes_the_same_from_an_export(name, letters, tmp_path):
    tformer.export(ours := sample(name, letters), tmp_path)
    theirs, tokenizer = open_theirs(tmp_path)
    assert theirs.config.model_type == name.split()[0]
    ids = letters.encode("é </s>")
    framed = letters.as_source(ids) if ours.config.encoder_layers else letters.as_prompt(ids)
    assert tokenizer("é </s>")["input_ids"] == framed
    found, expected = both_logits(ours, theirs, [list(range(5, 45)), [1, 8, 9]])
    expected = expected[:, : letters.vocab_size]
    np.testing.assert_allclose(*map(jax.nn.log_softmax, (found, expected)), atol=3e-4)


@pytest.mark.torch
@pytest.mark.parametrize("placement", ["post", "pre"])
def test_a_translator_trained_here_says_the_same_in_transformers_and_ctranslate2(
    trained, tmp_path, placement, cli
):
    import ctranslate2

    if placement == "pre":
        overrides = {"model.norm_placement": "pre", "data.test": "", "train.eval_samples": 0}
        experiment = tformer.load_experiment(trained / "config.json", overrides)
        tformer.train(experiment, trained := tmp_path / "run")
    assert cli("export", f"--checkpoint={trained}", f"--output={tmp_path}/hf").status == 0
    theirs, tokenizer = open_theirs(tmp_path / "hf")
    texts = ["seventy-three", "two hundred and five", "forty", "three hundred and sixty-one"]
    found, expected = both_outputs(tformer.load(trained), theirs, tokenizer, texts)
    assert found == expected and len(set(found)) == 4
    ctranslate2.converters.TransformersConverter(f"{tmp_path}/hf").convert(f"{tmp_path}/ct2")
    sources = [tokenizer.convert_ids_to_tokens(tokenizer.encode(text)) for text in texts]
    results = ctranslate2.Translator(f"{tmp_path}/ct2").translate_batch(sources, beam_size=1)
    assert [tokenizer.convert_tokens_to_string(each.hypotheses[0]) for each in results] == found


@pytest.mark.torch
def test_a_language_model_trained_here_says_the_same_in_transformers(corpus_dir, tmp_path):
    overrides = {f"model.{name}": value for name, value in EXPORTS["llama"].items()}
    overrides |= {"model.d_model": 32, "model.d_ff": 64, "model.decoder_layers": 1}
    overrides |= {
        "model.block": "sequential",
        "data.train": f"{corpus_dir}/train.en",
        "data.max_length": 32,
        "decode.temperature": 0,
    }
    overrides |= {"train.steps": 60, "train.batch_tokens": 256, "train.eval_samples": 0}
    ours = tformer.train(tformer.load_experiment("language_model", overrides), tmp_path / "run")
    tformer.export(ours, tmp_path / "hf")
    found, expected = both_outputs(ours, *open_theirs(tmp_path / "hf"), ["two", "sixty-"])
    assert found == expected and "hundred" in found[0]


@pytest.mark.torch
def test_marians_two_sentencepiece_models_split_as_in_transformers(corpus_dir, tmp_path):
    import sentencepiece
    import transformers

    pieces = ["</s>", "<unk>", ">>nld<<"]
    for side, language in (("source", "en"), ("target", "nl")):
        with (tmp_path / f"{side}.spm").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                input=f"{corpus_dir}/train.{language}",
                model_writer=file,
                vocab_size=36,
                minloglevel=2,
            )
        spm = sentencepiece.SentencePieceProcessor(file.name)
        pieces += map(spm.id_to_piece, range(3, 36))
    ids = {piece: token for token, piece in enumerate(dict.fromkeys([*pieces, "<pad>"]))}
    (tmp_path / "vocab.json").write_text(json.dumps(ids))
    special = dict.fromkeys(("pad_token_id", "decoder_start_token_id"), ids["<pad>"])
    config = transformers.MarianConfig(vocab_size=len(ids), **BART | special)
    transformers.MarianMTModel(config).save_pretrained(tmp_path)
    theirs = transformers.MarianTokenizer(
        *(f"{tmp_path}/{x}" for x in ("source.spm", "target.spm", "vocab.json"))
    )
    ours = tformer.load(tmp_path).tokenizer
    for text in (">>nld<< two  hundred and ｓeven ", "eighty-six 😀 nineteen"):
        assert ours.as_source(ours.encode(text)) == theirs(text)["input_ids"]
    target = [ids[piece] for piece in spm.encode("zevenentachtig honderd", out_type=str)]
    assert ours.of_targets.encode("zevenentachtig honderd") == target
    assert ours.decode(target) == "zevenentachtig honderd"


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small"])
def test_captured_weights_are_those_of_transformers(name):
    import torch

    ours, (theirs, _) = tformer.load(name), open_theirs(name)
    theirs.set_attn_implementation("eager")
    ids = [
        np.array([ours.tokenizer.encode(text)])
        for text in TEXTS[: 1 + ours.config.is_encoder_decoder]
    ]
    logits, seen = tformer.capture(tformer.apply_model, "*/weights")(ours.params, ours.config, *ids)
    np.testing.assert_array_equal(logits, tformer.apply_model(ours.params, ours.config, *ids))
    inputs = dict(
        zip(("input_ids", "decoder_input_ids"), map(torch.tensor, ids[::-1]), strict=False)
    )
    with torch.no_grad():
        output = theirs(**inputs, output_attentions=True)
    names = {
        "attentions": "decoder/{}/self",
        "encoder_attentions": "encoder/{}/self",
        "decoder_attentions": "decoder/{}/self",
        "cross_attentions": "decoder/{}/cross",
    }
    expected = {
        f"{name.format(layer)}_attention/weights": weights
        for key, name in names.items()
        for layer, weights in enumerate(output.get(key, ()))
    }
    assert_trees_close(seen, jax.tree.map(np.asarray, expected), 1e-4)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-t5/t5-small",
        "google/flan-t5-small",
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "EleutherAI/pythia-70m",
        "distilbert/distilbert-base-uncased",
    ],
)
def test_a_pretrained_model_gives_the_ids_logits_and_output_of_transformers(name):
    assert_same_ids_logits_and_output(name, tformer.load(name), *open_theirs(name))


def assert_same_ids_logits_and_output(name, ours, theirs, tokenizer):
    frame = ours.tokenizer.as_source if ours.config.encoder_layers else ours.tokenizer.as_prompt
    texts = [*TEXTS, f"a{tokenizer.eos_token or tokenizer.sep_token} b"]
    rows = tokenizer(texts)["input_ids"]
    assert [frame(ours.tokenizer.encode(text)) for text in texts] == rows
    found, expected = both_logits(ours, theirs, rows)
    print(f"{name}: the largest difference in a logit is {abs(found - expected).max():.1e}")
    # Pythia's logits pass 1,000, and in float32 those of `transformers` are off by 8e-3 themselves.
    np.testing.assert_allclose(found, expected, atol=2e-2 if "pythia" in name else 2e-3)
    if ours.config.decoder_layers:
        found, expected = both_outputs(ours, theirs, tokenizer, TEXTS[::2])
        assert found == expected
        return
    import transformers

    expected = transformers.pipeline("fill-mask", theirs, tokenizer=tokenizer)(
        f"Paris is the {tokenizer.mask_token} of France."
    )
    [filled] = ours.fill(["Paris is the [MASK] of France."])
    assert filled.text == "Paris is the capital of France."
    assert {each.token.strip(): each.probability for each in filled.gaps[0]} == pytest.approx(
        {each["token_str"].strip(): each["score"] for each in expected}, abs=1e-4
    )


ARTICLE = (
    "The town council of Eastwick voted on Tuesday to rebuild the old stone bridge over the river, "
    "which was closed in March after floods weakened two of its five arches. The work will cost "
    "about four million pounds and is to take eighteen months. Until then, drivers must make a "
    "detour of eleven miles, and a ferry will carry walkers and cyclists every half hour. Shop "
    "owners on the east bank say that their trade has fallen by a third since it closed, and have "
    "asked for lower rents. The council will use the original stones where it can, and will widen "
    "the footpath. A plan for a new steel bridge was cheaper, but most residents opposed it."
)


@pytest.mark.hub
def test_so_does_bart_and_without_a_length_penalty_it_gives_their_summary():
    ours, (theirs, tokenizer) = tformer.load(name := "facebook/bart-large-cnn"), open_theirs(name)
    assert_same_ids_logits_and_output(name, ours, theirs, tokenizer)
    expected = their_text(theirs, tokenizer, ARTICLE, length_penalty=0.0, early_stopping="never")
    assert ours.translate([ARTICLE], length_penalty=0) == [expected]
    assert len(tokenizer.encode(expected)) >= 55
