"""A model as the tensors and the JSON files of the first family that can express it."""

import json
from typing import Any

import jax.numpy as jnp
import numpy as np
import tokenizers

from tformer.config.fields import as_text
from tformer.config.model import ModelConfig
from tformer.data.tokenizer import Tokenizer
from tformer.errors import ConfigError
from tformer.interop.families import FAMILIES
from tformer.interop.family import Family, Values
from tformer.interop.layout import TOKEN_TYPES, pieces
from tformer.interop.recasting import Flat, obstacles, recast, starting_from_zero
from tformer.layers.positions import sinusoidal_positions


def choose_family(config: ModelConfig, tokenizer: Tokenizer | None) -> tuple[Family, ModelConfig]:
    """And the config that it will have there. A refusal names the fields in the way of each."""
    refusals = {}
    for family in FAMILIES.values():
        stacks = [family.traits.get(f"{each}_layers") != 0 for each in ("encoder", "decoder")]
        # RoBERTa is BERT but for its padding token, whose id its positions start after.
        unsuited = "roberta" in family.model_type and not (tokenizer and tokenizer.pad_id == 1)
        if unsuited or stacks != [config.encoder_layers > 0, config.decoder_layers > 0]:
            continue
        try:
            target = family.read(family.write(config, {}))
        except ConfigError as error:
            refusals[family.model_type] = [str(error).partition(":")[0]]
            continue
        if not (needs := obstacles(config, target)):
            return family, target
        refusals[family.model_type] = [f"model.{x}={as_text(value)}" for x, value in needs.items()]
    nearest = sorted(refusals.items(), key=lambda item: len(item[1]))
    listed = "; ".join(f"{name} needs {', '.join(needs)}" for name, needs in nearest)
    raise ConfigError(f"no family of transformers can express this model: {listed}")


def convert(
    params: Flat, config: ModelConfig, tokenizer: Tokenizer | None
) -> tuple[Values, dict[str, np.ndarray]]:
    """The keys of `config.json`, and the tensors."""
    family, target = choose_family(config, tokenizer)
    params = recast(params, config, target)
    if family.model_type == "marian" and tokenizer:
        params, target = starting_from_zero(params, target, tokenizer.start_id)
    unknown = dict.fromkeys(family.token_ids, 0)
    keys = family.write(target, token_ids(tokenizer, config) if tokenizer else unknown)
    tensors: dict[str, np.ndarray] = {}
    for path, parts in pieces(family, target, keys).items():
        array = params.pop(path)
        for ours, piece in zip(array if "/blocks/" in path else [array], parts, strict=True):
            piece.put(ours, tensors.setdefault(piece.name, np.zeros(piece.shape, np.float32)))
    for stack in ("encoder", "decoder") if family.sines_first else ():
        waves = np.asarray(sinusoidal_positions(jnp.arange(target.max_positions), target.d_model))
        table = np.ascontiguousarray(np.hstack([waves[:, ::2], waves[:, 1::2]]), np.float32)
        tensors[family.name_of(f"{stack}/positions/table")] = table
    if family.head:
        tensors[family.prefix + TOKEN_TYPES] = np.zeros((2, config.d_model), np.float32)
    for name, copies in () if config.tie_embeddings else family.copies.items():
        tensors |= dict.fromkeys(copies, tensors[name])  # They are tied only if the output is.
    return keys | {"dtype": "float32"}, tensors


def token_ids(tokenizer: Tokenizer, config: ModelConfig) -> Values:
    """As `config.json` and `generation_config.json` name them."""
    roles = tokenizer.roles
    ids = {"bos_token_id": (roles.before_source or roles.start)[0], "pad_token_id": roles.pad}
    start = {"decoder_start_token_id": tokenizer.start_id} if config.translates else {}
    return ids | start | {"eos_token_id": roles.ends if roles.ends[1:] else tokenizer.end_id}


def search_keys(tokenizer: Tokenizer, config: ModelConfig) -> Values:
    """`generation_config.json`, under which a greedy search chooses as it does here."""
    roles = tokenizer.roles
    rules: dict[str, Any] = {"suppress_tokens": roles.banned}
    rules["begin_suppress_tokens"] = roles.ends * (roles.never_blank and config.translates)
    keys = token_ids(tokenizer, config) | {key: ids for key, ids in rules.items() if ids}
    return keys | ({"forced_bos_token_id": roles.start[1]} if roles.start[1:] else {})


def tokenizer_files(
    tokenizer: Tokenizer, config: ModelConfig, keys: Values, normalizes: bool
) -> tuple[str, Values]:
    """`tokenizer.json`, which adds the special tokens that the model reads, and its config."""
    backend, roles = tokenizers.Tokenizer.from_str(tokenizer.to_json()), tokenizer.roles
    if normalizes:
        steps = [tokenizers.normalizers.NFC(), tokenizers.normalizers.Strip(), backend.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence([x for x in steps if x is not None])
    frame = (roles.before_source, roles.after_source)
    before, after = frame if config.encoder_layers else (roles.before_prompt, [])
    opening, closing = ([f"#{token}" for token in ids] for ids in (before, after))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*opening, "$A", *closing],
        pair=[*opening, "$A", *closing, "$B", *closing],
        special_tokens=[
            {"id": f"#{token}", "ids": [token], "tokens": [backend.id_to_token(token)]}
            for token in {*before, *after}
        ],
    )
    model = json.loads(tokenizer.to_json())["model"]
    unknown = model.get("unk_id", backend.token_to_id(model.get("unk_token") or "<unk>"))
    named = {
        "bos_token": keys["bos_token_id"],
        "eos_token": tokenizer.end_id,
        # CTranslate2 starts Pegasus's decoder from this token, and needs one for unknown text.
        "pad_token": tokenizer.start_id if keys["model_type"] == "pegasus" else roles.pad,
        "unk_token": roles.pad if unknown is None else unknown,
        "mask_token": tokenizer.mask_id,
    }
    if not config.decoder_layers:
        named |= {"cls_token": next(iter(before), None), "sep_token": tokenizer.end_id}
    return backend.to_str(), {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": config.max_positions,
        "split_special_tokens": roles.spellings_are_text,
        "clean_up_tokenization_spaces": False,
        **{name: backend.id_to_token(token) for name, token in named.items() if token is not None},
    }
