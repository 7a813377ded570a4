"""Reads and writes how a sentence-transformers model pools its token vectors into one embedding."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from tformer.errors import InputError, TformerError, one_line
from tformer.interop.fetching import read_json

_OLDER_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclasses.dataclass(frozen=True)
class Pooling:
    """How `embed` turns a text into one vector. The results of several `modes` are concatenated.

    `obstacle`, if set, says why tformer cannot follow the model's folder, and `embed` must refuse.
    """

    modes: tuple[str, ...] = ()
    normalize: bool = False
    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""
    width: int | None = None  # Matryoshka embeddings keep only their first features.
    obstacle: str = ""


def read_pooling(folder: Path) -> Pooling:
    """The pooling that a folder's sentence-transformers files ask for, or else the default.

    It raises nothing: a module that tformer lacks blocks only `embed`.
    """
    if not (folder / "modules.json").exists():
        return Pooling()
    try:
        return _read(folder)
    except (TformerError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        return Pooling(obstacle=f"its sentence-transformers files are malformed: {one_line(error)}")


def pooling_files(pooling: Pooling, width: int) -> dict[str, Any]:
    """The JSON files, by path, from which sentence-transformers and `read_pooling` take this."""
    if pooling.obstacle:
        raise InputError(f"an export would embed otherwise than the original: {pooling.obstacle}")
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (kind, path) in enumerate(paths.items())
    ]
    prompts = {"prompts": {"default": pooling.prompt}, "default_prompt_name": "default"}
    return {
        "modules.json": modules[: 2 + pooling.normalize],
        "1_Pooling/config.json": {"word_embedding_dimension": width, "pooling_mode": pooling.modes},
        "sentence_bert_config.json": {
            "max_seq_length": pooling.max_length,
            "do_lower_case": pooling.lower_case,
        },
        "config_sentence_transformers.json": {"truncate_dim": pooling.width}
        | (prompts if pooling.prompt else {}),
    }


def _read(folder: Path) -> Pooling:
    modules = json.loads((folder / "modules.json").read_bytes())
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        return Pooling(obstacle=f"tformer has Pooling and Normalize, and its modules are {kinds}")
    if not (keys := read_json(folder / Path(modules[1]["path"]).name / "config.json")):
        return Pooling(obstacle=f"it lacks {modules[1]['path']}/config.json")
    modes = keys.get("pooling_mode") or [x for key, x in _OLDER_KEYS.items() if keys.get(key)]
    reading = read_json(folder / "sentence_bert_config.json")
    whole = read_json(folder / "config_sentence_transformers.json")
    prompt = whole["prompts"][name] if (name := whole.get("default_prompt_name")) else ""
    if prompt and not keys.get("include_prompt", True):
        return Pooling(obstacle="it sets include_prompt=false beside a default prompt")
    longest = read_json(folder / "tokenizer_config.json").get("model_max_length")
    return Pooling(
        modes=(modes,) if isinstance(modes, str) else tuple(modes or ["mean"]),
        normalize="Normalize" in kinds,
        max_length=int(reading.get("max_seq_length") or longest or 0) or None,
        lower_case=bool(reading.get("do_lower_case")),
        prompt=prompt,
        width=whole.get("truncate_dim"),
    )
