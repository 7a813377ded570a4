"""Writes a model as a Hugging Face folder, whole or not at all."""

import dataclasses
import json
import logging
import shutil
import tempfile
import textwrap
from pathlib import Path

import safetensors.numpy

from tformer import __version__
from tformer.data.writing import writing
from tformer.errors import InputError
from tformer.inference.model import Model
from tformer.interop.exporting import convert, search_keys, tokenizer_files
from tformer.models.transformer import by_path

_TRANSLATOR_POSITIONS = 1024
_log = logging.getLogger(__name__)


def export(model: Model, output: str | Path) -> None:
    """Writes `output`, a new or empty folder, which `transformers` loads.

    If none of its families can express the config, the error names the fields in the way.
    """
    path, config, tokenizer = Path(output).expanduser().resolve(), model.config, model.tokenizer
    if "://" in str(output) or path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"cannot export to {output}: choose a local folder that is new or empty")
    if path == Path.cwd():  # It is replaced whole, which would leave the shell in a deleted one.
        raise InputError("cannot export into the current folder: name a new one")
    model.require_head("export")
    if config.positions != "learned":  # There, even sinusoids are a table with a last row.
        rows = max(config.max_positions, model.context, _TRANSLATOR_POSITIONS * config.translates)
        config = dataclasses.replace(config, max_positions=rows)
    keys, tensors = convert(by_path(model.params), config, tokenizer)
    texts, objects = {"README.md": _card(model, keys["architectures"][0])}, {"config.json": keys}
    if tokenizer:
        texts["tokenizer.json"], settings = tokenizer_files(
            tokenizer, config, keys, model.normalizes
        )
        objects["tokenizer_config.json"] = settings
    if tokenizer and config.decoder_layers:
        objects["generation_config.json"] = search_keys(tokenizer, config)
    texts |= {name: json.dumps(value, indent=2) + "\n" for name, value in objects.items()}

    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with writing(path), tempfile.TemporaryDirectory(".draft", ".", path.parent) as beside:
        (draft := Path(beside, "model")).mkdir()
        for name, text in texts.items():
            (draft / name).write_text(text, "utf-8")
        try:
            safetensors.numpy.save_file(tensors, draft / "model.safetensors", {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None
        shutil.copymode(draft / "config.json", draft / "model.safetensors")
        draft.replace(path)
    _log.info("Wrote a %s to %s", keys["architectures"][0], path)


def _card(model: Model, architecture: str) -> str:
    """Whatever a user wrote stands in an indented block, as JSON."""
    config = model.config
    task, auto = (
        ("text-generation", "CausalLM") if config.decoder_layers else ("fill-mask", "MaskedLM")
    )
    task, auto = ("translation", "Seq2SeqLM") if config.translates else (task, auto)
    size = sum(leaf.size for leaf in by_path(model.params).values())
    sections = {
        "Put this before each source": model.prefix,
        "Results, as measured by tformer": model.results,
        "Its ModelConfig in tformer": {**vars(config), "own_layers": []},
    }
    blocks = (
        f"## {title}\n\n{textwrap.indent(json.dumps(value, indent=2), '    ')}\n"
        for title, value in sections.items()
        if value
    )
    return f"""---
library_name: transformers
pipeline_tag: {task}
tags: [tformer]
---

# {architecture}

A Transformer of {size:,} parameters, exported by tformer {__version__}. Before you publish it,
add its training data, its licence, and any model that it started from.

    from transformers import AutoModelFor{auto}, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(FOLDER)
    model = AutoModelFor{auto}.from_pretrained(FOLDER)

""" + "\n".join(blocks)
