"""Export and import with nothing but each other. `test_transformers.py` has the outside view."""

import dataclasses
import json
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tformer
from tests.helpers import assert_trees_close, contents, small_config
from tests.interop.samples import LLAMA, sample

QUERY = "model.layers.1.self_attn.q_proj.weight"


@pytest.fixture
def headless(letters, tmp_path):
    tformer.export(sample("bert", letters), tmp_path / "whole")
    folder = shutil.copytree(tmp_path / "whole", tmp_path / "hf")
    weights, config = folder / "model.safetensors", folder / "config.json"
    assert weights.stat().st_mode == config.stat().st_mode
    tensors = load_file(weights)
    save_file({x: tensors[x] for x in tensors if "cls." not in x}, weights)
    config.write_text(config.read_text().replace("BertForMaskedLM", "BertModel"))
    return folder


def edit_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def log_probs(model):
    tokens = np.array([[1, 270, 265, 280, 261]])
    inputs = [tokens] * (1 + model.config.is_encoder_decoder)
    logits = jax.jit(tformer.apply_model, static_argnums=1)(model.params, model.config, *inputs)
    return jax.nn.log_softmax(logits)[..., :280]


@pytest.mark.parametrize(
    "name", ["gpt2 from sinusoids", "llama stretched", "t5", "marian", "bert", "qwen3_moe"]
)
def test_a_model_comes_back_from_two_round_trips(letters, tmp_path, name):
    model = original = sample(name, letters)
    for trip in "ab":
        tformer.export(model, tmp_path / trip)
        model = tformer.load(tmp_path / trip)
    assert json.loads((tmp_path / "b/config.json").read_text())["model_type"] == name.split()[0]
    assert_trees_close(log_probs(model), log_probs(original), 1e-4)
    assert model.tokenizer.encode("a </s> é") == letters.encode("a </s> é")


def test_an_export_takes_the_family_that_is_asked_for_and_keeps_it(cli, exported, tmp_path):
    given = f"--checkpoint={exported}", f"--output={tmp_path}/a"
    assert "gpt2 cannot express this model" in cli("export", *given, "--model_type=gpt2").err
    assert "must be one of gpt2, llama," in cli("export", *given, "--model_type=bert").err
    assert cli("export", *given, "--model_type=qwen2").status == 0
    tformer.export(model := tformer.load(tmp_path / "a"), tmp_path / "b")
    assert json.loads((tmp_path / "b/config.json").read_text())["model_type"] == "qwen2"
    assert_trees_close(log_probs(model), log_probs(tformer.load(exported)), 1e-5)


def test_shards_in_bfloat16_under_bare_names_load(folder, exported):
    tensors, index = load_file(folder / "model.safetensors"), {}
    (folder / "model.safetensors").unlink()
    for number, (name, tensor) in enumerate(tensors.items()):
        index[name := name.removeprefix("model.")] = f"model-{number}.safetensors"
        save_file({name: tensor.astype(ml_dtypes.bfloat16)}, folder / index[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    assert_trees_close(tformer.load(folder).params, tformer.load(exported).params, 0.005)
    (folder / "model-3.safetensors").write_bytes(b"cut")
    with pytest.raises(tformer.InputError, match="model-3.safetensors is missing or damaged"):
        tformer.load(folder)


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"model_type": "mamba"}, "'mamba' is unknown: tformer imports gpt2, llama, t5"),
        ({"hidden_act": "mish"}, "hidden_act='mish' is not supported"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope_scaling.rope_type='yarn'"),
        (
            {"model_type": "mistral", "layer_types": ["full_attention"]},
            "layer_types='full_attention' is",
        ),
        ({"model_type": "qwen3", "layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        ({"model_type": "qwen2", "partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5 is"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 5}, "attn_logit_softcapping=5 is"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_"),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"vocab_size": 99}, r"embed_tokens.weight has shape \(\d+, 16\), not \(99, 16\)"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(folder, keys, message):
    edit_config(folder, **keys)
    with pytest.raises(tformer.InputError, match=message):
        tformer.load(folder)


@pytest.mark.parametrize(
    "name, tensor, message",
    [
        (QUERY, None, "is missing"),
        (QUERY, np.zeros((16, 12), np.float32), "has shape"),
        (QUERY, np.zeros((12, 16), np.int8), "is I8"),
        ("model.layers.2.mlp.up_proj.weight", np.zeros(1), "is unknown"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(folder, name, tensor, message):
    tensors = load_file(folder / "model.safetensors") | {name: tensor}
    save_file({x: y for x, y in tensors.items() if y is not None}, folder / "model.safetensors")
    with pytest.raises(tformer.InputError, match=f"{name} {message}"):
        tformer.load(folder)


def test_pickled_weights_are_refused_with_the_way_to_convert_them(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(tformer.InputError, match="pickled.*save_pretrained"):
        tformer.load(folder)


@pytest.mark.parametrize(
    "traits, message",
    [
        ({"positions": "rotary"}, "marian needs model.positions=sinusoidal;"),
        (
            {"encoder_layers": 0, "window": 4},
            "gpt2 needs model.window=unset, model.norm_placement=pre",
        ),
        ({"pattern": [{}, {"mixer": "gated_delta"}]}, "has model.mixer=gated_delta"),
        ({"pattern": [{}, {"activation": "silu"}]}, "marian needs model.activation=relu;"),
        (LLAMA | {"pattern": [{"num_kv_heads": 2}, {}]}, "llama needs model.num_kv_heads=1;"),
        (LLAMA | {"feed_forward": "experts"}, "model: mixtral needs model.normalize_routing=true;"),
        (
            {"num_heads": 3, "d_k": 4, "d_v": 4},
            "marian needs model.num_heads to divide model.d_model;",
        ),
        ({"d_v": 4}, "marian needs model.d_v=8"),
        (
            {"decoder_layers": 0},
            "bert needs model.embedding_norm=true, model.output_transform=true",
        ),
    ],
)
def test_an_export_names_the_fields_in_the_way(letters, tmp_path, traits, message):
    with pytest.raises(tformer.ConfigError, match=message):
        tformer.export(tformer.Model({}, small_config(**traits), letters), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_export_overwrites_nothing_and_its_card_keeps_text_as_text(letters, folder, tmp_path):
    model, before = dataclasses.replace(sample("t5", letters), prefix="\n# <b>"), contents(folder)
    with pytest.raises(tformer.InputError, match="new or empty"):
        tformer.export(model, folder)
    tformer.export(model, tmp_path / "new")
    assert contents(folder) == before
    assert '\n    "\\n# <b>"\n' in (tmp_path / "new" / "README.md").read_text()


def test_an_encoder_without_its_head_gives_vectors_and_no_noise(cli, letters, headless, tmp_path):
    model = tformer.load(headless)
    assert_trees_close(
        model.params["encoder"], tformer.load(tmp_path / "whole").params["encoder"], 0
    )
    (tmp_path / "text").write_text("a b\n")
    for command in (
        ["fill", "--text=a [MASK]"],
        ["score", f"--input={tmp_path}/text"],
        ["evaluate", f"--data.test={tmp_path}/text"],
        ["export", f"--output={tmp_path}/again"],
    ):
        result = cli(*command, f"--checkpoint={headless}")
        assert (result.status, result.out) == (1, "") and "without its head" in result.err
    assert not (tmp_path / "again").exists()
    assert '"predictions": null' in model.explain("a b").html


@pytest.mark.slow
@pytest.mark.parametrize("freeze", [(), ("embedding",)])
def test_fine_tuning_gives_an_encoder_its_head(headless, corpus_dir, tmp_path, freeze):
    overrides = {"train.init_from": str(headless), "data.train": f"{corpus_dir}/train.en"}
    overrides |= {"train.steps": 2, "train.freeze": freeze}
    model = tformer.train(tformer.load_experiment("finetune", overrides), tmp_path / "run")
    tformer.export(model, tmp_path / "again")
    for each in (model, tformer.load(tmp_path / "again")):
        assert len(each.fill(["a [MASK]"])[0].gaps[0]) == 5


@pytest.mark.slow
def test_a_task_of_ones_own_leaves_an_encoder_without_its_head(headless, tmp_path):
    def task(experiment):
        def loss(params, batch, keys):
            return (params["embedding"]["tokens"][batch["ids"]] ** 2).sum(), 1.0, {}

        return tformer.Task(
            lambda key: tformer.init_model(key, experiment.model),
            lambda step: {"ids": np.arange(4)},
            loss,
            lambda params, split, final: {"loss": 0.0},
            tokenizer=tformer.load(headless).tokenizer,
        )

    train = tformer.TrainConfig(init_from=str(headless), steps=1)
    model = tformer.train(tformer.Experiment(train=train, task=task), tmp_path / "run")
    for each in (model, tformer.load(tmp_path / "run")):
        with pytest.raises(tformer.InputError, match="without its head"):
            tformer.export(each, tmp_path / "again")
    assert dataclasses.replace(model, has_head=True).fill(["a [MASK]"])


@pytest.mark.browser
def test_the_page_of_an_encoder_without_its_head_has_no_predictions(headless, tmp_path, open_page):
    tformer.load(headless).explain("a b").save(tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")
    assert page.get_by_text("No predictions").is_visible() and page.locator("#cosines td").count()


def test_a_vocabulary_as_windows_saves_it_follows_its_settings_and_added_tokens(letters, tmp_path):
    tformer.export(sample("bert", letters), folder := tmp_path / "hf")
    (folder / "tokenizer.json").unlink()
    words = "[PAD] [CLS] [SEP] [MASK] [UNK] Cat cat 中 ##文".split()
    (folder / "vocab.txt").write_bytes("\r\n".join([*words, ""]).encode("utf-8-sig"))
    settings = {"do_lower_case": False, "tokenize_chinese_chars": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "added_tokens.json").write_text('{"covid19": 9}')
    assert tformer.load(folder).tokenizer.encode("Cat 中文 covid19 [PAD]") == [5, 7, 8, 9, 0]


def test_a_peft_adapter_beside_the_weights_is_refused(folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(tformer.InputError, match="peft adapter.*merge_and_unload"):
        tformer.load(folder)
