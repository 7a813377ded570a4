"""Converts a model to the tensors and JSON files of a Hugging Face family that can express it."""

import dataclasses
import json
import logging
import math
import re
from typing import NamedTuple

import numpy as np
import tokenizers

from tformer.config.fields import as_text
from tformer.config.model import ModelConfig
from tformer.data.tokenizer import MASK_TOKEN, Tokenizer
from tformer.errors import ConfigError, InputError
from tformer.interop.families import FAMILIES
from tformer.interop.family import Family, Flat, Values
from tformer.interop.layout import pieces
from tformer.interop.recasting import obstacles, recast
from tformer.interop.tokenizer_classes import CLASSES, Vocabulary
from tformer.models.parameters import parameter_shapes

_NEAREST = 4  # How many of the nearest families an error lists.
_FAR = 100  # The distance of a change that makes another kind of model, as adding experts does.
_log = logging.getLogger(__name__)


class _Misfit(NamedTuple):
    """Why a family cannot express a model. The `distance` counts the fields to change."""

    reason: str
    distance: int


def choose_family(
    config: ModelConfig,
    tokenizer: Tokenizer | None,
    model_type: str | None,
    preferred: str = "",
    listed: int = _NEAREST,
) -> tuple[Family, ModelConfig]:
    """The family to export a model to, and the config that the model will have there.

    Without a `model_type`, it is the `preferred` family if that fits, or else the one that adds the
    fewest parameters. If none fits, the error names the fields to change for the `listed` nearest.
    """
    if own := sorted(set[str]().union(*config.own_slots.values())):
        raise ConfigError(f"no family of transformers can express a layer of your own: {own[0]}")
    if any(block.mixer == "gated_delta" for block in config.block_configs):
        raise ConfigError("no family that tformer exports to has model.mixer=gated_delta")
    stacks = config.encoder_layers > 0, config.decoder_layers > 0
    suited = {
        name: family
        for name, family in FAMILIES.items()
        if family.stacks == stacks and family.pad_id in (None, tokenizer and tokenizer.pad_id)
        if family.classifier or not config.labels
    }
    if model_type and model_type not in suited:
        raise ConfigError(
            f"for this model's stacks and tokenizer, model_type must be one of "
            f"{', '.join(suited)}, not {model_type!r}"
        )
    targets, misfits = {}, list[_Misfit]()
    for name in [model_type] if model_type else suited:
        found = _config_in(suited[name], config)
        if isinstance(found, _Misfit):
            misfits.append(found)
        else:
            targets[name] = found
    if targets:
        name = preferred if preferred in targets else min(targets, key=lambda x: _size(targets[x]))
        return suited[name], targets[name]
    nearest = sorted(misfits, key=lambda misfit: misfit.distance)[:listed]
    fault = f"{model_type} cannot" if model_type else "no family of transformers can"
    raise ConfigError(f"{fault} express this model: {'; '.join(x.reason for x in nearest)}")


def announce_if_unexportable(config: ModelConfig, tokenizer: Tokenizer) -> None:
    """Logs what an export needs of a model with Canon layers, which the recipes choose unasked."""
    if config.block != "canon" or config.own_slots:
        return
    try:
        choose_family(config, tokenizer, None, listed=1)
    except ConfigError as error:
        _log.info("In case you mean to export it: %s", error)


def _config_in(family: Family, config: ModelConfig) -> ModelConfig | _Misfit:
    """The config that the model would have in this family, or why it can have none."""
    name = family.model_type
    if config.d_model % config.num_heads and not family.any_head_count:
        return _Misfit(f"{name} needs model.num_heads to divide model.d_model", 1)
    try:
        target = family.read(family.write(config, {}))
    except ConfigError as error:  # With the family's traits, the model's sizes are not valid.
        return _Misfit(f"as {name}, {error}", _FAR)
    if not (needs := obstacles(config, target)):
        return target
    fields = ", ".join(f"model.{field}={as_text(value)}" for field, value in needs.items())
    return _Misfit(
        f"{name} needs {fields}", len(needs) + _FAR * (_has_experts(config) != _has_experts(target))
    )


def _has_experts(config: ModelConfig) -> bool:
    return any(block.feed_forward == "experts" for block in config.block_configs)


def _size(config: ModelConfig) -> int:
    """The count of exported parameters, less token types, whose few rows should decide nothing."""
    shapes = parameter_shapes(dataclasses.replace(config, token_types=0), config.vocab_size or 1)
    return sum(math.prod(shape) for path, shape in shapes.items() if _is_exported(path, config))


def _is_exported(path: str, config: ModelConfig) -> bool:
    """Whether an export holds this parameter. A classifier needs no head for token logits."""
    return not (config.labels and path.startswith("embedding/") and path != "embedding/tokens")


def convert(
    params: Flat,
    config: ModelConfig,
    tokenizer: Tokenizer | None,
    family: Family,
    target: ModelConfig,
) -> tuple[Values, dict[str, np.ndarray]]:
    """The contents of `config.json`, and the tensors, for the result of `choose_family`."""
    _check_parameters(params, config)
    params = recast(params, config, target)
    if family.adapt and tokenizer:
        params, target = family.adapt(params, target, tokenizer.start_id)
    unknown = dict.fromkeys(family.token_ids, 0)
    keys = family.write(target, token_ids(tokenizer, config) if tokenizer else unknown)
    tensors: dict[str, np.ndarray] = {}
    for path, parts in pieces(family, target, keys).items():
        array = params.pop(path)
        for piece in parts if _is_exported(path, config) else ():
            piece.put(
                array[piece.index],
                tensors.setdefault(piece.name, np.zeros(piece.shape, np.float32)),
            )
    tensors |= family.computed(target)
    for name, copies in () if config.tie_embeddings else family.copies.items():
        if name in tensors:  # `transformers` ties these copies only if it ties the output.
            tensors |= dict.fromkeys(copies, tensors[name])
    if config.labels and (head := family.classifier):
        own = (f"{head.output}.", f"{head.pooler}.")
        tensors = {x if x.startswith(own) else head.wrapper + x: y for x, y in tensors.items()}
    return keys | {"dtype": "float32"}, tensors


def _check_parameters(params: Flat, config: ModelConfig) -> None:
    """Refuses parameters other than `init_model`'s: a user's task may add or replace a head."""
    expected = parameter_shapes(config, config.vocab_size or 0)
    own = sorted(path for path in params if np.shape(params[path]) != expected.get(path))
    if faults := own or sorted(expected.keys() - params.keys()):
        fault = "have no place in any family" if own else "are missing"
        raise InputError(
            f"cannot export: the parameters {', '.join(faults[:5])} {fault}, so transformers would "
            "compute something else. Only the parameters of init_model can be exported"
        )


def token_ids(tokenizer: Tokenizer, config: ModelConfig) -> Values:
    """The special tokens' ids, under the keys of `config.json` and `generation_config.json`."""
    roles = tokenizer.roles
    ids = {"bos_token_id": (roles.before_source or roles.start)[0], "pad_token_id": roles.pad}
    start = {"decoder_start_token_id": tokenizer.start_id} if config.is_encoder_decoder else {}
    return ids | start | {"eos_token_id": roles.ends if roles.ends[1:] else tokenizer.end_id}


def tokenizer_files(
    tokenizer: Tokenizer, config: ModelConfig, keys: Values, normalizes: bool
) -> tuple[str, Values]:
    """The text of `tokenizer.json`, and the contents of `tokenizer_config.json`.

    The exported tokenizer itself adds the special tokens that the model reads around a text.
    """
    backend, roles = tokenizers.Tokenizer.from_str(tokenizer.to_json()), tokenizer.roles
    if normalizes:
        steps = [tokenizers.normalizers.NFC(), tokenizers.normalizers.Strip(), backend.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence([x for x in steps if x is not None])
    frame = (roles.before_source, roles.after_source)
    before, after = frame if config.encoder_layers or config.labels else (roles.before_prompt, [])
    between, second = tokenizer.between_texts, tokenizer.second_type(config.token_types)
    opening, middle, closing = ([f"#{token}" for token in ids] for ids in (before, between, after))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*opening, "$A", *closing],
        pair=[*opening, "$A", *middle, *(f"{x}:{second}" for x in ["$B", *closing])],
        special_tokens=[
            {"id": f"#{token}", "ids": [token], "tokens": [backend.id_to_token(token)]}
            for token in {*before, *between, *after}
        ],
    )
    model = json.loads(tokenizer.to_json())["model"]
    unknown = model.get("unk_id", backend.token_to_id(model.get("unk_token") or "<unk>"))
    family = FAMILIES[keys["model_type"]]
    named = {
        "bos_token": keys["bos_token_id"],
        "eos_token": tokenizer.end_id,
        "pad_token": tokenizer.start_id if family.pads_with_start else roles.pad,
        "unk_token": roles.pad if unknown is None else unknown,  # CTranslate2 needs one.
        "mask_token": tokenizer.mask_id,
    }
    if not config.decoder_layers:
        named |= {"cls_token": next(iter(before), None), "sep_token": tokenizer.end_id}
    whole = json.loads(backend.to_str())
    for token in whole["added_tokens"] if roles.spellings_are_text else ():
        if token["id"] == tokenizer.mask_id and not config.decoder_layers:
            # `split_special_tokens` would split the mask token's spelling if it were special.
            token |= {
                "special": False,
                "lstrip": bool(tokenizer.mask_pattern.fullmatch(f" {MASK_TOKEN}")),
            }
    # Without `auto_map`, `AutoTokenizer` would replace the file's pipeline with the family's.
    is_overruled = family.overrules_tokenizer_class and _differs_from_class(backend, family)
    return json.dumps(whole, ensure_ascii=False), {
        **({"auto_map": {"AutoTokenizer": [None, None]}} if is_overruled else {}),
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", *["token_type_ids"] * second, "attention_mask"],
        "model_max_length": config.max_positions,
        # A chat template writes special tokens by their spellings.
        "split_special_tokens": roles.spellings_are_text and not tokenizer.chat_template,
        "clean_up_tokenization_spaces": False,
        "added_tokens_decoder": {},  # Or the mask token would be made a special one again.
        **{name: backend.id_to_token(token) for name, token in named.items() if token is not None},
        **_tokens_of_chat_template(tokenizer),
    }


def _tokens_of_chat_template(tokenizer: Tokenizer) -> Values:
    """The special tokens that an import's chat template names, with None for those it lacks."""
    names = re.findall(r"\b[a-z]+_token\b", tokenizer.chat_template or "")
    named = tokenizer.roles.named
    return {} if named is None else {name: named.get(name) for name in names}


def _differs_from_class(backend: tokenizers.Tokenizer, family: Family) -> bool:
    """Whether the family's tokenizer class would normalize or split text unlike `backend`."""
    if not (kind := CLASSES.get(family.tokenizer_class)):
        return False
    usual = kind.build(Vocabulary({}, []), kind.defaults)
    return repr(usual[:2]) != repr((backend.normalizer, backend.pre_tokenizer))
