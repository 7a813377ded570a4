"""The vocabulary in a Hugging Face folder, from whichever files hold it."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import normalizers

from tformer.errors import InputError
from tformer.interop.family import Values
from tformer.interop.fetching import read_json
from tformer.interop.tokenizer_classes import Vocabulary

_UNUSED_SCORE = -1000.0


def model_type_of(whole: Values) -> str:
    """The type of the model in a `tokenizer.json`, inferred if an old file does not state it."""
    model = whole["model"]
    implied = "Unigram" if isinstance(model["vocab"], list) else "WordPiece"
    return model.get("type") or ("BPE" if "merges" in model else implied)


def in_tokenizer_json(whole: Values) -> Vocabulary:
    """The vocabulary in the contents of a `tokenizer.json`."""
    pieces, normalizer = whole["model"]["vocab"], whole.get("normalizer") or {}
    tables = [x.get("precompiled_charsmap") for x in normalizer.get("normalizers", [normalizer])]
    table = next(filter(None, tables), None)
    return Vocabulary(
        list(map(tuple, pieces)) if isinstance(pieces, list) else pieces,
        list(map(_pair, whole["model"].get("merges", ()))),
        table and normalizers.Precompiled(base64.b64decode(table)),
    )


def in_older_files(folder: Path, model_type: str) -> Vocabulary:
    """The vocabulary in `vocab.txt`, or in `vocab.json` with `merges.txt`."""
    if model_type == "WordPiece" and (folder / "vocab.txt").exists():
        words = (folder / "vocab.txt").read_text("utf-8-sig").rstrip("\n").split("\n")
        return Vocabulary({word: token for token, word in enumerate(words)}, [])
    if model_type == "BPE" and (folder / "merges.txt").exists():
        lines = (folder / "merges.txt").read_text("utf-8-sig").split("\n")
        merges = [_pair(line) for line in lines if line and not line.startswith("#version")]
        return Vocabulary(read_json(folder / "vocab.json"), merges)
    raise InputError(
        "it needs a tokenizer.json: write one with transformers' "
        "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
    )


def in_sentencepiece_pair(folder: Path) -> tuple[Vocabulary, list[float]]:
    """Marian's shared vocabulary with the source language's scores, and the target's scores."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    source, target = (
        ModelProto.FromString((folder / f"{x}.spm").read_bytes()) for x in ("source", "target")
    )
    spelt = {token: piece for piece, token in read_json(folder / "vocab.json").items()}
    pieces = [spelt.get(token, filler(token)) for token in range(max(spelt) + 1)]

    def scores(model: Any) -> list[float]:
        known = {each.piece: each.score for each in model.pieces if each.type != each.CONTROL}
        return [known.get(piece, _UNUSED_SCORE) for piece in pieces]

    table = source.normalizer_spec.precompiled_charsmap
    scored = list(zip(pieces, scores(source), strict=True))
    return Vocabulary(scored, [], normalizers.Precompiled(table) if table else None), scores(target)


def filler(token: int) -> str:
    """A placeholder token for a row of the embedding table that has no token."""
    return f"<|unused row {token}|>"


def _pair(merge: Any) -> Any:
    return tuple(merge.split(" ") if isinstance(merge, str) else merge)
