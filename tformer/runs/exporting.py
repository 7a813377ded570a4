"""Writes a model as a Hugging Face folder, whole or not at all."""

import contextlib
import dataclasses
import json
import logging
import shutil
import tempfile
import textwrap
from pathlib import Path

import safetensors.numpy

from tformer import __version__
from tformer.config.sections import MOST_NEW_TOKENS, DecodeConfig
from tformer.data.chat import chat_format
from tformer.data.tokenizer import TEMPLATE_FILE
from tformer.data.writing import writing
from tformer.errors import InputError
from tformer.inference.generating import NEW_TOKENS
from tformer.inference.model import Model
from tformer.inference.translating import output_limit
from tformer.interop.exporting import choose_family, convert, token_ids, tokenizer_files
from tformer.interop.generation import write_generation
from tformer.interop.pooling import Pooling, pooling_files
from tformer.layers.linear import merge_lora
from tformer.models.parameters import by_path

_SEQ2SEQ_POSITIONS = 1024
# For each objective, the task's name on the Hugging Face hub and its class in `transformers`.
_TASKS = {
    "translation": ("translation", "AutoModelForSeq2SeqLM"),
    "next_token": ("text-generation", "AutoModelForCausalLM"),
    "masked_lm": ("fill-mask", "AutoModelForMaskedLM"),
    "classification": ("text-classification", "AutoModelForSequenceClassification"),
}
_log = logging.getLogger(__name__)


def export(model: Model, output: str | Path, *, model_type: str | None = None) -> None:
    """Writes a model as a Hugging Face folder that `transformers` loads. `output` is new or empty.

    `model_type` chooses the family. By default an import keeps its own, and any other model gets
    the one that fits best. If none can express the config, the error names the fields in the way.

    >>> tformer.export(tformer.load("runs/numbers"), "numbers-hf")
    """
    path, config, tokenizer = Path(output).expanduser().resolve(), model.config, model.tokenizer
    if "://" in str(output) or path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"cannot export to {output}: choose a local folder that is new or empty")
    if path == Path.cwd():  # It is replaced whole, which would leave the shell in a deleted one.
        raise InputError("cannot export into the current folder: name a new one")
    model.require_head("export")
    model.require_one("be exported")
    decode, has_source = model.decode, model.objective.needs_source
    if has_source:  # In `transformers`, the limit cannot follow each source's length.
        limit = min(output_limit(model, model.lengths.source), MOST_NEW_TOKENS)
        decode = dataclasses.replace(decode, max_new_tokens=limit)
    elif config.positions == "rotary" and not model.rules.max_length:  # RoPE has no last position.
        decode = dataclasses.replace(decode, max_new_tokens=decode.max_new_tokens or NEW_TOKENS)
    if config.positions != "learned":  # In `transformers`, even sinusoids are a finite table.
        sides = _SEQ2SEQ_POSITIONS, model.lengths.source, decode.max_new_tokens or 0
        rows = max(config.max_positions, model.context, *(sides if has_source else ()))
        config = dataclasses.replace(config, max_positions=rows)
    family, target = choose_family(config, tokenizer, model_type, model.model_type)
    keys, tensors = convert(by_path(merge_lora(model.params)), config, tokenizer, family, target)
    keys |= {"prefix": model.prefix} if model.prefix else {}
    texts, objects = (
        {"README.md": _card(model, keys["architectures"][0], decode)},
        {"config.json": keys},
    )
    if tokenizer:
        texts["tokenizer.json"], settings = tokenizer_files(
            tokenizer, config, keys, model.normalizes
        )
        objects["tokenizer_config.json"] = settings
        texts |= {TEMPLATE_FILE: tokenizer.chat_template} if tokenizer.chat_template else {}
    if tokenizer and "decoder" in model.objective.stacks:
        search = write_generation(decode, model.rules, tokenizer.roles, config.is_encoder_decoder)
        with contextlib.suppress(InputError):  # With a chat template, a turn's end stops it too.
            tokenizer = chat_format(tokenizer).tokenizer
        objects["generation_config.json"] = token_ids(tokenizer, config) | search
    if model.pooling != Pooling():
        objects |= pooling_files(model.pooling, config.d_model)
    texts |= {name: json.dumps(value, indent=2) + "\n" for name, value in objects.items()}

    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with writing(path), tempfile.TemporaryDirectory(".draft", ".", path.parent) as beside:
        (draft := Path(beside, "model")).mkdir()
        for name, text in texts.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_text(text, "utf-8")
        try:
            safetensors.numpy.save_file(tensors, draft / "model.safetensors", {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None
        shutil.copymode(draft / "config.json", draft / "model.safetensors")
        draft.replace(path)
    _log.info("Wrote a %s to %s", keys["architectures"][0], path)


def _differences(model: Model, decode: DecodeConfig) -> str:
    """The model card's section on where `transformers` behaves differently with this folder."""
    objective, roles = model.objective, model.tokenizer and model.tokenizer.roles
    has_source, generates = objective.needs_source, "decoder" in objective.stacks
    notes = {
        f"`generate` stops after {decode.max_new_tokens} tokens whatever the source's length, and "
        "does not split a long source into sentences.": has_source,
        "`generate` stops after 20 tokens unless you pass `max_new_tokens`, and cannot go past the "
        "last position.": generates and not (decode.max_new_tokens or model.rules.max_length),
        "Its beam search divides a log-probability by length^α, with its own `length_penalty`, "
        f"and tformer's by ((5 + length) / 6)^α, with α = {decode.length_penalty}. At α = 0 they "
        "agree.": decode.beams > 1 and generates,
        "For the stop strings, `generate` needs `tokenizer=`, and it leaves them in the "
        "text.": decode.stop and generates,
        "The same seed draws other tokens.": decode.temperature and generates,
        "An output can be all spaces.": has_source and roles and roles.never_blank,
        "The repetition penalty may act otherwise, because an export may shift all logits "
        "alike.": has_source and decode.repetition_penalty != 1,
        "If you save the tokenizer again, open that copy with `split_special_tokens=False`, or it "
        "will split `[MASK]`.": objective.masks_tokens and roles and roles.spellings_are_text,
        "You must put the config's `prefix` before each source yourself.": model.prefix,
    }
    listed = "".join(f"- {note}\n" for note, applies in notes.items() if applies)
    return listed and f"## What differs in transformers\n\n{listed}\n"


def _card(model: Model, architecture: str, decode: DecodeConfig) -> str:
    """The model card. Whatever a user wrote stands in an indented block, as JSON."""
    pipeline_tag, auto_class = _TASKS[model.objective.name]
    size = sum(leaf.size for leaf in by_path(model.params).values())
    sections = {
        "Put this before each source": model.prefix,
        "Results, as measured by tformer": model.results,
        "Its ModelConfig in tformer": {**vars(model.config), "own_layers": [], "options": None},
    }
    blocks = (
        f"## {title}\n\n{textwrap.indent(json.dumps(value, indent=2), '    ')}\n"
        for title, value in sections.items()
        if value
    )
    return f"""---
library_name: transformers
pipeline_tag: {pipeline_tag}
tags: [tformer]
---

# {architecture}

A Transformer of {size:,} parameters, exported by tformer {__version__}. Before you publish it,
add its training data, its licence, and any model that it started from.

    from transformers import {auto_class}, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(FOLDER)
    model = {auto_class}.from_pretrained(FOLDER)

{_differences(model, decode)}""" + "\n".join(blocks)
