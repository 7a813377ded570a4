"""A Hugging Face folder's tokenizer, with the roles that its configs give the special tokens."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, implementations, normalizers, pre_tokenizers, processors

from tformer.config.model import ModelConfig
from tformer.data.tokenizer import Roles, Tokenizer
from tformer.errors import InputError
from tformer.interop.family import Values
from tformer.interop.fetching import read_json

_UNUSED_SCORE = -1000.0
_SPACED = (".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re")


def read_tokenizer(folder: Path, config: ModelConfig, keys: Values) -> Tokenizer | None:
    """It has exactly the model's count of tokens. None if the folder has no vocabulary."""
    settings = read_json(folder / "tokenizer_config.json")
    try:
        backend, target_scores = _backend(folder, keys["model_type"], settings)
    except Exception as error:  # `tokenizers` raises the bare class.
        raise InputError(f"its tokenizer cannot be read: {error}") from None
    if backend is None:
        return None
    if config.translates and settings.get("clean_up_tokenization_spaces") and backend.decoder:
        joins = [decoders.Replace(" ' ", "'"), *(decoders.Replace(f" {x}", x) for x in _SPACED)]
        backend.decoder = decoders.Sequence([backend.decoder, decoders.Fuse(), *joins])
    backend = _resized(backend, config.vocab_size or 0)
    keys = keys | read_json(folder / "generation_config.json")
    before, after = _template(backend)

    def ids(*names: str) -> list[int]:
        value: Any = next((keys[name] for name in names if keys.get(name) is not None), [])
        listed = value if isinstance(value, list) else [value]
        return [token for token in listed if 0 <= token < (config.vocab_size or 0)]

    if not (ends := ids("eos_token_id") or after or ids("pad_token_id")):
        raise InputError("its config names no eos_token_id within the vocabulary")
    start = ids("decoder_start_token_id", "bos_token_id")[:1] or before or ends[:1]
    roles = Roles(
        start=start + ids("forced_bos_token_id") * config.translates,
        ends=ends,
        before_prompt=before,
        before_source=before,
        after_source=after,
        pad=(ids("pad_token_id") or ends)[0],
        banned=ids("suppress_tokens"),
        never_blank=ends[0] in ids("begin_suppress_tokens"),
        spellings_are_text=bool(settings.get("split_special_tokens")),
        target_scores=target_scores,
    )
    return Tokenizer.with_roles(backend, roles)


def _backend(folder: Path, model_type: str, settings: Values) -> tuple[Any, list[float] | None]:
    built: Any
    words, pieces, merges = (folder / x for x in ("vocab.txt", "vocab.json", "merges.txt"))
    if (folder / "tokenizer.json").exists():
        backend = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
        # These classes of `transformers` overrule the file.
        if (kind := str(settings.get("tokenizer_class"))).startswith("T5"):
            backend.pre_tokenizer = _between_words()
        elif kind.startswith("GPT2"):
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")))
        elif (
            isinstance(backend.normalizer, normalizers.BertNormalizer)
            and "do_lower_case" in settings
        ):
            backend.normalizer = _bert_normalizer(settings)
        return backend, None
    if (folder / "source.spm").exists():
        return _marian(folder)
    if words.exists():
        ids = {
            word: token
            for token, word in enumerate(words.read_text("utf-8-sig").rstrip("\n").split("\n"))
        }
        built = implementations.BertWordPieceTokenizer(ids)
        built.normalizer = _bert_normalizer(settings)
    elif merges.exists() or pieces.exists():
        spaced, ids = bool(settings.get("add_prefix_space")), json.loads(pieces.read_bytes())
        lines = merges.read_text("utf-8-sig").splitlines()
        pairs: Any = [tuple(x.split(" ")) for x in lines if x and not x.startswith("#version")]
        built = implementations.ByteLevelBPETokenizer(ids, pairs, spaced)
        special = ["<|endoftext|>", "<s>", "</s>", "<pad>", "<unk>", "<mask>"]
        built.add_special_tokens([each for each in special if built.token_to_id(each) is not None])
        if model_type in ("roberta", "bart"):
            end, start = ((each, built.token_to_id(each)) for each in ("</s>", "<s>"))
            built.post_processor = processors.RobertaProcessing(end, start, add_prefix_space=spaced)
    elif any(folder.glob("*.model")):
        raise InputError(
            "a SentencePiece model alone is not read: write tokenizer.json with transformers' "
            "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        )
    else:
        return None, None
    added = {token: {"content": x} for x, token in read_json(folder / "added_tokens.json").items()}
    added |= {int(token): x for token, x in settings.get("added_tokens_decoder", {}).items()}
    built.add_tokens([tokenizers.AddedToken(**added[token]) for token in sorted(added)])
    return tokenizers.Tokenizer.from_str(built.to_str()), None


def _bert_normalizer(settings: Values) -> Any:
    return normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )


def _marian(folder: Path) -> tuple[tokenizers.Tokenizer, list[float]]:
    """Each language has its own SentencePiece scores, for pieces of one shared vocabulary."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    ids = read_json(folder / "vocab.json")
    source, target = (
        ModelProto.FromString((folder / f"{x}.spm").read_bytes()) for x in ("source", "target")
    )
    spelt = {token: piece for piece, token in ids.items()}
    pieces = [spelt.get(token, _filler(token)) for token in range(max(spelt) + 1)]

    def scores(model: Any) -> list[float]:
        known = {each.piece: each.score for each in model.pieces if each.type != each.CONTROL}
        return [known.get(piece, _UNUSED_SCORE) for piece in pieces]

    unigram = tokenizers.models.Unigram(
        list(zip(pieces, scores(source), strict=True)), ids["<unk>"]
    )
    backend = tokenizers.Tokenizer(unigram)
    if table := source.normalizer_spec.precompiled_charsmap:
        backend.normalizer = normalizers.Precompiled(table)
    backend.pre_tokenizer, backend.decoder = _between_words(), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", ids["</s>"])]
    )
    languages = [piece for piece in pieces if piece.startswith(">>") and piece.endswith("<<")]
    backend.add_special_tokens([x for x in ("</s>", "<unk>", "<pad>", *languages) if x in ids])
    return backend, scores(target)


def _between_words() -> Any:
    return pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])


def _template(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that it puts before and after a text."""
    backend.no_padding()
    backend.no_truncation()
    text = tokenizers.Encoding.merge([])
    text.pad(1, pad_id=2**31)
    ids = backend.post_process(text).ids
    return ids[: ids.index(2**31)], ids[ids.index(2**31) + 1 :]


def _resized(backend: tokenizers.Tokenizer, size: int) -> tokenizers.Tokenizer:
    """A table may have rows to spare, as T5's, or none for a special token, as some of BART's."""
    if beyond := {piece for piece, token in backend.get_vocab().items() if token >= size}:
        whole = json.loads(backend.to_str())
        added, known = whole["added_tokens"], whole["model"]["vocab"]
        if (
            not beyond <= {each["content"] for each in added}
            or len(known) > size
            and type(known) is list
        ):
            raise InputError(f"its tokenizer has more tokens than vocab_size={size}")
        whole["added_tokens"] = [each for each in added if each["content"] not in beyond]
        if isinstance(known, dict):
            whole["model"]["vocab"] = {x: token for x, token in known.items() if x not in beyond}
        backend = tokenizers.Tokenizer.from_str(json.dumps(whole))
    backend.add_special_tokens(
        list(map(_filler, range(max(backend.get_vocab().values()) + 1, size)))
    )
    return backend


def _filler(token: int) -> str:
    return f"<|unused row {token}|>"
