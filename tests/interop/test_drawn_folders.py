"""Seeded draws of configs and settings: on each one, tformer and `transformers` agree.

Set FOLDER_DRAWS for more draws of each family than CI makes.
"""

import collections
import dataclasses
import itertools
import json
import os
import random
import re

import jax
import numpy as np
import pytest

import tformer
from tests.helpers import random_model
from tests.interop.samples import EXPORTS
from tests.interop.theirs import (
    CORPUS,
    SIZES,
    both_logits,
    edit_json,
    framed,
    open_theirs,
    our_text,
    their_text,
    write_folder,
)
from tformer.config.objectives import objective_spec
from tformer.data.corpus import Corpus
from tformer.data.vocabulary import tokenizer_for

pytestmark = pytest.mark.torch
SEEDS = range(int(os.environ.get("FOLDER_DRAWS", 3)))
TEXTS = [
    "The cat sat, twenty.",
    " Use .NET ?  It 's Café\t東京 ",
    "a<new>b <Odd> c</s> two<s>one [SEP]<|endoftext|> x <mask> <extra_id_1><mask_1>",
]
ACTIVATIONS = ["relu", "gelu", "gelu_new", "silu", "swish", "gelu_fast", "relu2"]
BOTH = [False, True]
OF_BART = dict(activation_function=ACTIVATIONS, scale_embedding=BOTH, tie_word_embeddings=BOTH)
OF_BERT = dict(type_vocab_size=[1, 3], layer_norm_eps=[1e-2], tie_word_embeddings=BOTH)
WINDOWS = dict(sliding_window=[None, 5], tie_word_embeddings=BOTH, hidden_act=ACTIVATIONS)
OF_QWEN = WINDOWS | dict(use_sliding_window=BOTH, attention_bias=BOTH)
CONFIGS = {
    "gpt2": dict(
        activation_function=ACTIVATIONS,
        n_inner=[8],
        scale_attn_weights=BOTH,
        reorder_and_upcast_attn=BOTH,
        tie_word_embeddings=BOTH,
        eos_token_id=[50256, 9],
    ),
    "llama": dict(
        hidden_act=ACTIVATIONS,
        num_key_value_heads=[1],
        head_dim=[4, 12],
        pretraining_tp=[2],
        tie_word_embeddings=BOTH,
        eos_token_id=[[2, 300], 301],
        rope_parameters=[dict(rope_type="linear", factor=4.0, rope_theta=100.0)],
    ),
    "t5": dict(
        feed_forward_proj=["gated-gelu", "gated-silu", "gelu"],
        tie_word_embeddings=BOTH,
        relative_attention_num_buckets=[8],
    ),
    **dict.fromkeys(["bart", "marian", "pegasus"], OF_BART),
    "bert": OF_BERT | dict(hidden_act=ACTIVATIONS),
    **dict.fromkeys(["roberta", "xlm-roberta"], OF_BERT),
    "distilbert": dict(activation=ACTIVATIONS, sinusoidal_pos_embds=BOTH, tie_word_embeddings=BOTH),
    "gpt_neox": dict(
        rotary_pct=[0.4, 1.0],
        use_parallel_residual=BOTH,
        attention_bias=BOTH,
        tie_word_embeddings=BOTH,
    ),
    **dict.fromkeys(["mistral", "mixtral"], WINDOWS),
    **dict.fromkeys(["qwen2", "qwen3"], OF_QWEN | dict(max_window_layers=[0, 1])),
    "qwen3_moe": OF_QWEN | dict(norm_topk_prob=BOTH, decoder_sparse_step=[2, 3]),
    "gemma3_text": dict(
        sliding_window=[5],
        sliding_window_pattern=[1, 2],
        final_logit_softcapping=[3.0],
        attention_bias=BOTH,
    ),
}
SETTINGS = dict(
    add_prefix_space=BOTH,
    legacy=BOTH,
    add_bos_token=BOTH,
    add_eos_token=BOTH,
    do_lower_case=BOTH,
    strip_accents=BOTH,
    tokenize_chinese_chars=BOTH,
    split_special_tokens=BOTH,
    clean_up_tokenization_spaces=BOTH,
    additional_special_tokens=[["<new>"]],
    odd_token=["<Odd>"],
    tokenizer_class=[None, "PreTrainedTokenizerFast"],
)
GENERATION = dict(
    repetition_penalty=[0.7, 1.6],
    no_repeat_ngram_size=[1, 2, 3],
    min_length=[12],
    min_new_tokens=[4],
    renormalize_logits=BOTH,
    suppress_tokens=[[*range(10, 40)]],
    begin_suppress_tokens=[[*range(3, 44)]],
    bad_words_ids=[[[7], *([a, b] for a in range(5, 44) for b in range(5, 44, 2))]],
    forced_eos_token_id=[8],
)


def drawn(draws, choices, share=0.4):
    return {key: draws.choice(values) for key, values in choices.items() if draws.random() < share}


def vary_the_tokenizers_files(folder, draws):
    """As other versions of `transformers`, and people, leave them."""
    settings, whole = drawn(draws, SETTINGS, 0.3), folder / "tokenizer.json"
    if not whole.exists():  # Marian, whose class alone can read its files.
        kept = ("clean_up_tokenization_spaces", "additional_special_tokens", "add_eos_token")
        edit_json(
            folder / "tokenizer_config.json", **{x: settings[x] for x in kept if x in settings}
        )
        return
    contents = json.loads(whole.read_text())
    if draws.random() < 0.4:
        listed = {
            str(x["id"]): {k: v for k, v in x.items() if k != "id"}
            for x in contents["added_tokens"]
        }
        traits = {x: draws.choice(BOTH) for x in ("lstrip", "rstrip", "normalized", "special")}
        settings["added_tokens_decoder"] = listed | {"9999": {"content": "<new>", **traits}}
    edit_json(
        whole, **drawn(draws, {"post_processor": [None], "normalizer": [{"type": "NFD"}]}, 0.3)
    )
    edit_json(folder / "tokenizer_config.json", **settings)
    model, is_plain = (
        contents["model"],
        settings.get("tokenizer_class") != "PreTrainedTokenizerFast",
    )
    if is_plain and "ByteLevel" in str(contents["pre_tokenizer"]) and draws.random() < 0.3:
        (folder / "vocab.json").write_text(json.dumps(model["vocab"]))
        (folder / "merges.txt").write_text("".join(f"{a} {b}\n" for a, b in model["merges"]))
        whole.unlink()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("model_type", SIZES)
def test_an_import_gives_the_ids_logits_and_text_of_transformers(model_type, seed, tmp_path):
    import torch

    draws = random.Random(f"{model_type} {seed}")
    write_folder(tmp_path, model_type, seed, **drawn(draws, CONFIGS[model_type]))
    vary_the_tokenizers_files(tmp_path, draws)
    if "bert" not in model_type:
        edit_json(tmp_path / "generation_config.json", **drawn(draws, GENERATION), max_new_tokens=9)
    ours, (theirs, tokenizer) = tformer.load(tmp_path), open_theirs(tmp_path)
    rows = tokenizer(TEXTS)["input_ids"]
    assert [framed(ours, text) for text in TEXTS] == [
        # A prompt is there to be continued, so tformer puts no end token after it.
        row
        if ours.config.encoder_layers
        else row[: len(row) - len(ours.tokenizer.roles.after_source)]
        for row in rows
    ]
    np.testing.assert_allclose(*both_logits(ours, theirs, rows[:2]), atol=3e-4)
    if ours.config.decoder_layers:
        ids = torch.tensor([framed(ours, TEXTS[0])])
        prompt = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        ends = np.append(theirs.generation_config.eos_token_id, tokenizer.eos_token_id).tolist()
        for beams in 1, 3:
            settings = dict(length_penalty=0.0, early_stopping="never") if beams > 1 else {}
            settings |= dict(num_beams=beams, eos_token_id=ends)
            expected = their_text(theirs, tokenizer, prompt, **settings)
            assert our_text(ours, TEXTS[0], beam_size=beams, length_penalty=0) == expected


TRAITS = dict(
    bias=BOTH,
    tie_embeddings=BOTH,
    activation=["gelu", "silu", "squared_relu"],
    num_kv_heads=[1],
    embedding_scale=[1.5],
    attention_scale=[0.2],
    logit_scale=[0.5],
    mup_base_width=[8],
    norm_epsilon=[1e-3],
    logit_bias=BOTH,
)
DECODE = dict(min_new_tokens=[3], no_repeat_ngram_size=[2], beam_size=[3])


def exported_draw(name, seed, folder):
    """Exports a drawn model, and returns it with the drawn traits that it has.

    Where no family can express a draw, it loses the trait that the refusal names.
    """
    draws = random.Random(f"{name} {seed}")
    traits = drawn(draws, TRAITS, 0.2)
    stacks = tformer.ModelConfig(**{x: y for x, y in EXPORTS[name].items() if "_layers" in x})
    settings = tformer.TokenizerConfig(kind=draws.choice(["bpe", "characters"]), vocab_size=300)
    tokenizer = tokenizer_for(
        Corpus("", "cats", lambda: zip(CORPUS)), settings, objective_spec(stacks)
    )
    search = dict(beam_size=1, length_penalty=0, max_new_tokens=7) | drawn(draws, DECODE)
    while True:
        ours = dataclasses.replace(
            random_model(tokenizer, **EXPORTS[name] | traits),
            decode=tformer.DecodeConfig(**search),
            normalizes=stacks.is_encoder_decoder,
        )
        try:
            tformer.export(ours, folder)
            return ours, traits
        except tformer.ConfigError as error:
            blamed = [x for x in re.findall(r"model\.(\w+)=", str(error)) if x in traits]
            assert blamed, error
            del traits[blamed[0]]


def test_the_draws_that_are_compared_have_every_trait(tmp_path):
    compared = collections.Counter()
    for name, seed in itertools.product(EXPORTS, range(3)):
        compared.update([*exported_draw(name, seed, tmp_path / f"{name} {seed}")[1]])
    assert compared.keys() == TRAITS.keys() and compared.total() >= 96, compared


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", EXPORTS)
def test_transformers_gives_the_ids_logits_and_text_of_an_export(name, seed, tmp_path):
    ours, _ = exported_draw(name, seed, tmp_path)
    theirs, tokenizer = open_theirs(tmp_path)
    rows = tokenizer(TEXTS)["input_ids"]
    assert [framed(ours, text) for text in TEXTS] == rows
    found, expected = both_logits(ours, theirs, rows[:2])
    expected = expected[:, : found.shape[-1]]
    np.testing.assert_allclose(*map(jax.nn.log_softmax, (found, expected)), atol=3e-4)
    if ours.config.decoder_layers:
        ours.tokenizer.is_imported = True  # Random bytes are then decoded as there, and not mended.
        assert our_text(ours, TEXTS[0]) == their_text(theirs, tokenizer, TEXTS[0])
        assert our_text(tformer.load(tmp_path), TEXTS[0], length_penalty=0) == our_text(
            ours, TEXTS[0]
        )
