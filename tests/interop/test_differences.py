"""Folders that are easy to read otherwise than `transformers` does, each beside what it gives."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import tformer
from tests.helpers import random_model
from tests.interop.samples import EXPORTS, sample
from tests.interop.theirs import (
    both_logits,
    edit_json,
    framed,
    open_theirs,
    our_text,
    their_text,
    write_folder,
)
from tformer.interop import generation
from tformer.interop.families import FAMILIES
from tformer.interop.layout import pieces

pytestmark = pytest.mark.torch
PROMPTS = ["The cat sat", "twenty-one", "Use", "It 's café"]


def assert_same_ids(folder, text):
    ours, (_, tokenizer) = tformer.load(folder), open_theirs(folder)
    assert framed(ours, text) == tokenizer(text)["input_ids"]
    return ours, tokenizer


@pytest.mark.parametrize("in_config, ends", [(50256, [0]), (9, [0, 9])])
def test_a_text_ends_with_the_tokenizers_end_token(tmp_path, in_config, ends):
    ids = dict.fromkeys(["eos_token_id", "bos_token_id"], in_config)
    ours, tokenizer = assert_same_ids(write_folder(tmp_path, "gpt2", **ids), "The cat")
    assert ours.tokenizer.roles.ends == ends
    assert (ours.tokenizer.start_id, ours.tokenizer.end_id) == (tokenizer.eos_token_id,) * 2


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "PreTrainedTokenizerFast"])
def test_a_token_that_only_the_settings_list_has_one_id(tmp_path, name):
    listed = {"999": {"content": "<tool>", "special": False}}
    write_folder(tmp_path, "gpt2")
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed, tokenizer_class=name)
    assert len(assert_same_ids(tmp_path, "a<tool>b")[0].tokenizer.encode("<tool>")) == 1


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
@pytest.mark.parametrize("name", ["BertJapaneseTokenizer", "HerbertTokenizer"])
def test_another_tokenizer_class_is_refused_by_name(tmp_path, name, file):
    edit_json(write_folder(tmp_path, "bert") / "tokenizer_config.json", tokenizer_class=None)
    edit_json(tmp_path / file, tokenizer_class=name)
    with pytest.raises(tformer.InputError, match=f"{name}' is not supported, only .*BertTokenizer"):
        tformer.load(tmp_path)


@pytest.mark.parametrize("name", ["DistilBertTokenizer", "ElectraTokenizer", "BertTokenizerFast"])
def test_berts_other_classes_match(tmp_path, name):
    edit_json(write_folder(tmp_path, "bert") / "tokenizer_config.json", tokenizer_class=name)
    assert_same_ids(tmp_path, "The Café sat [MASK].")


def test_bart_frames_a_source_though_its_file_has_no_template(tmp_path):
    edit_json(write_folder(tmp_path, "bart") / "tokenizer.json", post_processor=None)
    assert framed(assert_same_ids(tmp_path, "The cat")[0], "") == [0, 2]


@pytest.mark.parametrize("legacy", [False, True])
def test_llamas_class_replaces_the_files_normalizer(tmp_path, legacy):
    steps = [{"type": "Prepend", "prepend": "▁"}]
    steps += [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    old = {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    edit_json(write_folder(tmp_path, "llama") / "tokenizer.json", **old)
    edit_json(tmp_path / "tokenizer_config.json", legacy=legacy)
    assert_same_ids(tmp_path, " The cat</s>sat")


@pytest.mark.parametrize(
    "model_type, keys",
    [("gpt2", {"is_causal": False}), ("llama", {"is_causal": False}), ("bert", {"is_causal": True})]
    + [("llama", {"sliding_window": 4}), ("bart", {"is_encoder_decoder": False})],
)
def test_a_key_that_any_family_reads_is_refused(tmp_path, model_type, keys):
    edit_json(write_folder(tmp_path, model_type) / "config.json", **keys)
    with pytest.raises(tformer.InputError, match="{}={} is not".format(*next(iter(keys.items())))):
        tformer.load(tmp_path)


@pytest.mark.parametrize("model_type", ["gpt2", "bart"])
def test_another_name_for_the_count_of_heads_overrules_it(tmp_path, model_type):
    keys = {"num_attention_heads": 4} | (
        {"decoder_attention_heads": 4} if model_type == "bart" else {}
    )
    edit_json(write_folder(tmp_path, model_type) / "config.json", **keys)
    found = both_logits(tformer.load(tmp_path), open_theirs(tmp_path)[0], [[5, 6, 7, 8]])
    np.testing.assert_allclose(*found, atol=3e-4)


# Keys of training, of other heads, and of how `transformers` computes the same.
HARMLESS_IN_CONFIG = """
    transformers_version architectures output_hidden_states return_dict dtype id2label label2id
    chunk_size_feed_forward problem_type use_cache initializer_range initializer_factor init_std
    embd_pdrop activation_dropout classifier_dropout encoder_layerdrop decoder_layerdrop
    summary_type summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout
    reorder_and_upcast_attn pretraining_tp decoder_vocab_size is_decoder
    sinusoidal_pos_embds qa_dropout seq_classif_dropout output_router_logits router_jitter_noise
""".split()
READ_BESIDE_THE_TABLES = """
    is_encoder_decoder bos_token_id eos_token_id pad_token_id forced_eos_token_id n_inner
    scale_attn_weights rope_parameters num_decoder_layers feed_forward_proj scale_embedding
    type_vocab_size attention_bias mlp_bias use_parallel_residual sliding_window use_sliding_window
    max_window_layers layer_types router_aux_loss_coef decoder_sparse_step mlp_only_layers
    moe_intermediate_size num_experts num_experts_per_tok norm_topk_prob query_pre_attn_scalar
""".split()
HARMLESS_IN_GENERATION = """
    transformers_version _from_model_config use_cache cache_implementation cache_config use_mtp
    max_cache_len compile_config disable_compile continuous_batching_config low_memory
    prefill_chunk_size remove_invalid_values num_return_sequences output_attentions output_scores
    output_hidden_states output_logits return_dict_in_generate diversity_penalty is_assistant
    num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind
    target_lookbehind assistant_ensemble_weight speculation_type
""".split()


def test_every_key_that_transformers_declares_has_been_considered():
    import transformers

    for name, family in FAMILIES.items():
        declared = {x.name for x in dataclasses.fields(transformers.AutoConfig.for_model(name))}
        read = {*family.keys, *family.fixed, *family.token_ids, *READ_BESIDE_THE_TABLES}
        assert declared - read - {*HARMLESS_IN_CONFIG} == set(), name
        assert family.aliases == transformers.AutoConfig.for_model(name).attribute_map
    read = {*generation.FOLLOWED, *generation.UNSUPPORTED, *generation.UNSUPPORTED_IN_SAMPLING}
    read |= {f"{x}_token_id" for x in ("bos", "eos", "pad", "decoder_start", "forced_bos")}
    read |= {"do_sample", "suppress_tokens", "length_penalty", "early_stopping"}
    assert vars(transformers.GenerationConfig()).keys() - read == {*HARMLESS_IN_GENERATION}


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("model_type", ["gpt2", "marian"])
@pytest.mark.parametrize(
    "rule", ["bad words", "min_length", "n-grams", "penalty", "renormalize", "max_length", "ends"]
)
def test_a_generation_setting_changes_the_text_as_in_transformers(
    tmp_path, model_type, rule, beams
):
    file = write_folder(tmp_path, model_type, spare_rows=0) / "generation_config.json"
    edit_json(file, max_length=24, num_beams=beams, length_penalty=0.0, early_stopping="never")
    theirs, tokenizer = open_theirs(tmp_path)
    plain = [their_text(theirs, tokenizer, text) for text in PROMPTS]
    *_, a, b, c = theirs.generate(**tokenizer(PROMPTS[0], return_tensors="pt"))[0].tolist()
    ends = [tokenizer.eos_token_id, a, b, c]
    edit_json(
        file,
        **{
            "bad words": {"bad_words_ids": [[a, b], [c], [tokenizer.eos_token_id]]},
            "min_length": {"eos_token_id": ends, "min_length": 15},
            "n-grams": {"no_repeat_ngram_size": 2},
            "penalty": {"repetition_penalty": 1.8, "no_repeat_ngram_size": 3},
            "renormalize": {"renormalize_logits": True, "suppress_tokens": [a, b, *range(9, 30)]},
            "max_length": {"max_length": 14, "forced_eos_token_id": tokenizer.eos_token_id},
            "ends": {"eos_token_id": ends},
        }[rule],
    )
    ours, (theirs, _) = tformer.load(tmp_path), open_theirs(tmp_path)
    expected = [their_text(theirs, tokenizer, text) for text in PROMPTS]
    assert [our_text(ours, text, length_penalty=0) for text in PROMPTS] == expected != plain


def test_a_folders_sampling_settings_are_its_defaults(tmp_path):
    edit_json(write_folder(tmp_path, "gpt2") / "generation_config.json", do_sample=True, top_p=0.9)
    decode = tformer.load(tmp_path).decode
    assert (decode.temperature, decode.top_k, decode.top_p) == (1, 50, 0.9)


def test_a_setting_that_cannot_be_followed_blocks_only_generation(tmp_path, corpus_dir):
    folder = write_folder(tmp_path / "hf", "gpt2")
    edit_json(folder / "generation_config.json", sequence_bias=[[[5], 2.0]], typical_p=0.5, mine=1)
    ours = tformer.load(folder)
    with pytest.raises(tformer.InputError, match=r"sets sequence_bias=\[\[\[5\], 2.0\]\], which"):
        ours.generate(["The"])
    with pytest.raises(tformer.InputError, match="typical_p=0.5"):
        ours.generate(["The"], temperature=1)
    assert ours.score(["The cat"])[0].log_prob < 0
    overrides = {"train.init_from": str(folder), "data.train": f"{corpus_dir}/train.en"}
    overrides |= {"train.steps": 1, "data.max_length": 32, "train.batch_tokens": 64}
    tuned = tformer.train(tformer.load_experiment("finetune", overrides), tmp_path / "run")
    assert tuned.generate(["The"], max_new_tokens=2)


@pytest.mark.parametrize(
    "keys, flags",
    [
        ({"do_sample": True, "temperature": 0.0}, {}),
        ({"do_sample": True, "num_beams": 4}, {"beam_size": 1, "temperature": 0.7}),
        ({"max_new_tokens": 100_000}, {}),
    ],
)
def test_a_setting_that_a_flag_replaces_is_no_obstacle(tmp_path, keys, flags):
    edit_json(write_folder(tmp_path, "llama") / "generation_config.json", **keys)
    edit_json(tmp_path / "config.json", sliding_window=4096, layer_types=["full_attention"] * 2)
    assert len(tformer.load(tmp_path).generate(["The"], max_new_tokens=2, **flags)) == 1


def test_a_malformed_setting_is_named_when_text_is_generated(tmp_path):
    edit_json(write_folder(tmp_path, "gpt2") / "generation_config.json", bad_words_ids=5)
    ours = tformer.load(tmp_path)
    with pytest.raises(tformer.InputError, match="bad_words_ids=5"):
        ours.generate(["The"])


def test_their_length_penalty_is_logged_as_a_difference(tmp_path, caplog):
    caplog.set_level("INFO", "tformer")
    edit_json(write_folder(tmp_path, "t5") / "generation_config.json", length_penalty=2.5)
    tformer.load(tmp_path).translate(["The"], max_new_tokens=2)
    assert "length_penalty=2.5" in caplog.text and "decode.length_penalty=0.6" in caplog.text


@pytest.mark.parametrize("model_type, text", [("bart", "Use .NET ?"), ("t5", "Use.NET?")])
def test_spaces_are_cleaned_up_but_not_after_a_bpe(tmp_path, model_type, text):
    file = write_folder(tmp_path, model_type) / "tokenizer_config.json"
    edit_json(file, clean_up_tokenization_spaces=True)
    ours, tokenizer = assert_same_ids(tmp_path, "Use .NET ?")
    ids = ours.tokenizer.encode("Use .NET ?")
    assert ours.tokenizer.decode(ids) == tokenizer.decode(ids) == text


def candidates(folder, text):
    import transformers

    found = transformers.pipeline("fill-mask", str(folder))(text)
    return [(each["token"], pytest.approx(each["score"], abs=1e-4)) for each in found]


def test_fill_shows_the_unknown_token(tmp_path):
    theirs = open_theirs(write_folder(tmp_path, "bert"))[0]
    theirs.cls.predictions.bias.data[1] = 9
    theirs.save_pretrained(tmp_path)
    [[best, *_]] = tformer.load(tmp_path).fill(["The [MASK] sat"])[0].gaps
    assert best.token.strip() == "[UNK]"
    assert candidates(tmp_path, "The [MASK] sat")[0] == (1, best.probability)


@pytest.mark.parametrize("kind", ["bpe", "characters"])
def test_the_pipeline_gives_an_exports_candidates(tmp_path, corpus_dir, kind):
    overrides = {f"model.{name}": value for name, value in EXPORTS["bert"].items()}
    overrides |= {"model.d_model": 16, "model.encoder_layers": 1, "model.norm": "layer"}
    overrides |= {
        "model.norm_placement": "post",
        "model.feed_forward": "dense",
        "model.qk_norm": False,
        "model.block": "sequential",
    }
    overrides |= {"data.train": f"{corpus_dir}/train.en", "tokenizer.kind": kind, "train.steps": 2}
    ours = tformer.train(tformer.load_experiment("cloze", overrides), tmp_path / "run")
    tformer.export(ours, tmp_path / "hf")
    text = "two </s> [MASK] and six"
    found = candidates(tmp_path / "hf", text)
    expected = [(ours.tokenizer.pieces([token])[0], score) for token, score in found]
    for model in ours, tformer.load(tmp_path / "hf"):
        assert [(x.token, x.probability) for x in model.fill([text])[0].gaps[0]] == expected


def test_an_exported_translator_searches_as_its_run_does(trained, tmp_path):
    tformer.export(ours := tformer.load(trained), tmp_path / "beams")
    theirs, tokenizer = open_theirs(tmp_path / "beams")
    settings, text = theirs.generation_config, "three hundred and sixty-one"
    assert (settings.num_beams, settings.do_sample) == (4, False)
    assert settings.max_new_tokens == ours.lengths.output(ours.lengths.source) > 50
    assert their_text(theirs, tokenizer, text) == our_text(ours, text)
    assert "((5 + length) / 6)^α" in (tmp_path / "beams" / "README.md").read_text()
    drawing = dataclasses.replace(ours, decode=tformer.DecodeConfig(temperature=0.7, top_p=0.8))
    tformer.export(drawing, tmp_path / "draws")
    settings = open_theirs(tmp_path / "draws")[0].generation_config
    assert (settings.num_beams, settings.temperature, settings.top_k, settings.top_p) == (
        1,
        0.7,
        0,
        0.8,
    )


def test_heads_that_llama_refuses_are_exported_as_another_family(letters, tmp_path):
    import transformers

    with pytest.raises(Exception, match="multiple"):
        transformers.LlamaConfig(hidden_size=16, num_attention_heads=3, head_dim=6)
    ours = random_model(letters, **EXPORTS["llama"] | dict(num_heads=3))
    with pytest.raises(tformer.ConfigError, match="llama needs model.num_heads to divide"):
        tformer.export(ours, tmp_path, model_type="llama")
    tformer.export(ours, tmp_path)
    np.testing.assert_allclose(*both_logits(ours, open_theirs(tmp_path)[0], [[5, 6, 7]]), atol=1e-4)


def test_a_prefix_is_in_the_config_and_comes_back(letters, tmp_path):
    ours = dataclasses.replace(sample("t5", letters), prefix="to dutch ")
    tformer.export(ours, tmp_path)
    theirs, tokenizer = open_theirs(tmp_path)
    expected = their_text(theirs, tokenizer, f"{theirs.config.prefix}a cat", max_new_tokens=6)
    assert our_text(again := tformer.load(tmp_path), "a cat", max_new_tokens=6) == expected
    assert (
        again.prefix == json.loads((tmp_path / "config.json").read_text())["prefix"] == "to dutch "
    )


def test_a_head_of_ones_own_is_not_dropped_from_an_export(letters, tmp_path):
    ours = sample("bert", letters)
    own = dataclasses.replace(ours, params=ours.params | {"head": {"kernel": np.ones((16, 3))}})
    with pytest.raises(tformer.InputError, match="head/kernel have no place"):
        tformer.export(own, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_family_may_fuse_queries_keys_and_values_head_by_head():
    """As GPT-NeoX does, whose attention views that tensor as [heads, 3 × d_k]."""

    def by_head(config):
        columns = np.arange(3 * config.d_model).reshape(config.num_heads, 3, -1)
        return [columns[:, part].ravel() for part in range(3)]

    family = dataclasses.replace(FAMILIES["gpt2"], fused=by_head, transposed=True)
    config = family.read({"n_embd": 8, "n_head": 2, "n_layer": 1, "vocab_size": 5})
    fused, x = (jax.random.normal(jax.random.key(0), shape) for shape in [(24, 8), (8,)])
    expected = np.split(np.asarray(fused @ x).reshape(2, 12), 3, axis=-1)
    for name, part in zip(("query", "key", "value"), expected, strict=True):
        [piece] = pieces(family, config, {})[f"decoder/blocks/self_attention/{name}/kernel"]
        np.testing.assert_allclose(x @ piece.ours(np.asarray(fused)), part.ravel(), atol=1e-5)
