"""A Hugging Face folder's tokenizer, put together as `AutoTokenizer` does it."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders

from tformer.config.model import ModelConfig
from tformer.data.tokenizer import TEMPLATE_FILE, Roles, Tokenizer
from tformer.errors import InputError, TformerError
from tformer.interop import vocabulary_files
from tformer.interop.family import Family, Values, unsupported
from tformer.interop.fetching import VOCABULARY_FILES, read_json
from tformer.interop.tokenizer_classes import CLASSES, GENERIC_CLASSES, TokenizerClass

# The settings that `transformers` reads, that would change the ids, and that tformer lacks.
_UNSUPPORTED = (
    *("fast_tokenizer_files", "fix_mistral_regex", "gguf_file", "init_inputs", "merges"),
    *("separate_vocabs", "sp_model_kwargs", "vocab"),
)
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_TRAITS_OF_ADDED = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_CLEANS_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


def read_tokenizer(
    folder: Path, config: ModelConfig, keys: Values, family: Family
) -> Tokenizer | None:
    """A folder's tokenizer, resized to the model's `vocab_size`, or None if it has none.

    `keys` are those of `config.json`, overridden by those of the generation config.
    """
    if not any(path for pattern in (*VOCABULARY_FILES, "*.model") for path in folder.glob(pattern)):
        return None
    whole, settings = read_json(folder / "tokenizer.json"), _settings(folder)
    try:
        stated = settings.get("tokenizer_class") or keys.get("tokenizer_class")
        is_overruled = family.overrules_tokenizer_class and "auto_map" not in settings
        kind = _chosen_class(
            None if is_overruled and whole else stated, family.tokenizer_class, whole
        )
        settings = (kind.defaults if kind else {}) | settings
        backend, target_scores = _backend(folder, whole, kind, settings)
        _add_tokens(backend, folder, whole, kind, settings)
        frame = _frame(backend, whole, kind, settings)
        template = _chat_template(folder, settings)
    except TformerError:
        raise
    except Exception as error:  # `tokenizers` raises the bare class.
        raise InputError(f"its tokenizer cannot be read: {error}") from None
    if config.decoder_layers:
        _clean_up_spaces(backend, settings)
    named = {
        role: backend.token_to_id(str(settings[role])) for role in _ROLES if settings.get(role)
    }
    text = bool(settings.get("split_special_tokens"))
    inputs = settings.get("model_input_names")
    marks_pairs = "token_type_ids" in inputs if inputs else bool(kind and kind.marks_pairs)
    others: Values = {"target_scores": target_scores, "marks_pairs": marks_pairs}
    tokens = {key: _special(x) for key, x in settings.items() if key.endswith("_token")}
    others["named"] = {key: str(token) for key, token in tokens.items() if token is not None}
    roles = _roles(config, keys | named, frame, spellings_are_text=text, **others)
    return Tokenizer.with_roles(_resized(backend, config.vocab_size or 0), roles, template)


def _settings(folder: Path) -> Values:
    """The contents of `tokenizer_config.json`, and of older folders' `special_tokens_map.json`."""
    settings = read_json(folder / "tokenizer_config.json")
    if key := next(filter(settings.get, _UNSUPPORTED), None):
        raise unsupported(f"tokenizer_config.json's {key}", settings[key], [None])
    if "added_tokens_decoder" not in settings:
        settings |= read_json(folder / "special_tokens_map.json")
    tokens = {key: x for key, x in settings.items() if isinstance(x, dict) and "content" in x}
    return settings | {key: _added(value, special=True) for key, value in tokens.items()}


def _chosen_class(stated: str | None, usual: str, whole: Values) -> TokenizerClass | None:
    """The tokenizer class to follow, or None to read `tokenizer.json` (`whole`) as it is."""
    name = (stated or usual).removesuffix("Fast")
    if name in GENERIC_CLASSES:
        return None
    if name not in CLASSES:
        raise unsupported("tokenizer_class", stated, [*CLASSES, "PreTrainedTokenizerFast"])
    if name == "LlamaTokenizer" and "ByteLevel" in json.dumps(whole.get("pre_tokenizer")):
        return None  # `transformers` takes the name for a mistake, too.
    if whole and (found := vocabulary_files.model_type_of(whole)) != CLASSES[name].model:
        if not stated:
            return None
        if CLASSES[name].model != "SentencePiece":
            raise InputError(f"tokenizer_class={stated!r} cannot read a {found} tokenizer.json")
    return CLASSES[name]


def _backend(
    folder: Path, whole: Values, kind: TokenizerClass | None, settings: Values
) -> tuple[tokenizers.Tokenizer, list[float] | None]:
    """The `tokenizers` object, and for Marian the Unigram scores of the target language.

    It lacks the added tokens, unless it is `tokenizer.json` as it is.
    """
    if whole and not kind:
        return tokenizers.Tokenizer.from_str(json.dumps(whole)), None
    target_scores = None
    if kind and kind.model == "SentencePiece":
        vocabulary, target_scores = vocabulary_files.in_sentencepiece_pair(folder)
    elif whole:
        vocabulary = vocabulary_files.in_tokenizer_json(whole)
    else:
        vocabulary = vocabulary_files.in_older_files(folder, kind.model if kind else "")
    assert kind, "older files are refused without a class"
    parts = kind.build(vocabulary, settings)
    backend = tokenizers.Tokenizer(parts.model)
    backend.normalizer, backend.pre_tokenizer = parts.normalizer, parts.pre_tokenizer
    backend.decoder = parts.decoder
    if target_scores:  # Marian's language codes, such as >>nld<<, are special tokens.
        backend.add_special_tokens([x for x, _ in vocabulary.pieces if x[:2] + x[-2:] == ">><<"])
    return backend, target_scores


def _add_tokens(
    backend: tokenizers.Tokenizer,
    folder: Path,
    whole: Values,
    kind: TokenizerClass | None,
    settings: Values,
) -> None:
    """Adds the tokens that the folder lists with an id, in that order, then other special ones."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named = [settings.get(role) for role in _ROLES]
    named += [x for key, x in settings.items() if key.endswith("_token") and key not in _ROLES]
    named += extra.values() if isinstance(extra, dict) else extra
    if kind and not (extra and isinstance(extra, list)):
        named += kind.more_special(settings)
    special = {str(x): x for x in map(_special, reversed(named)) if x is not None}

    listed = {int(id_): _added(x) for id_, x in settings.get("added_tokens_decoder", {}).items()}
    if "added_tokens_decoder" not in settings:
        for text, id_ in read_json(folder / "added_tokens.json").items():
            listed[id_] = AddedToken(text, normalized=text not in special, special=text in special)
        listed |= {each["id"]: _added(each) for each in whole.get("added_tokens", ())}
    for token in listed.values():
        token.special |= any(str(token) == str(settings.get(role)) for role in _ROLES)
    present = set(map(repr, backend.get_added_tokens_decoder().values()))
    new = [listed[id_] for id_ in sorted(listed) if repr(listed[id_]) not in present]
    known = set(map(str, [*backend.get_added_tokens_decoder().values(), *new]))
    in_order = dict.fromkeys(str(x) for x in map(_special, named) if x is not None)
    backend.add_tokens(new + [special[text] for text in in_order if text not in known])


def _special(value: Any) -> AddedToken | None:
    """The special token that a setting's value spells or describes, or None if it is no token."""
    if isinstance(value, str | dict):
        return _added({"content": value} if isinstance(value, str) else value, special=True)
    return value if isinstance(value, AddedToken) else None


def _added(traits: Values, **fixed: bool) -> AddedToken:
    """The added token that a JSON object describes, with the `fixed` traits overruled."""
    known: Values = {key: traits[key] for key in _TRAITS_OF_ADDED if key in traits} | fixed
    return AddedToken(**known)


def _frame(
    backend: tokenizers.Tokenizer, whole: Values, kind: TokenizerClass | None, settings: Values
) -> tuple[list[int], list[int], list[int]]:
    """The special tokens that stand before a text, between the two of a pair, and after."""

    def ids(roles: list[str]) -> list:
        return [backend.token_to_id(str(settings[role])) for role in roles if settings.get(role)]

    if kind and kind.frame and (whole or any(kind.frame)):
        return ids(kind.frame[0]), ids(kind.frame[1]) * kind.separators, ids(kind.frame[1])
    if not whole:
        before, after = ([x] * bool(settings.get(f"add_{x}")) for x in ("bos_token", "eos_token"))
        return ids(before), ids(after + before), ids(after)
    # The file's post-processor frames a text of one impossible id, to show what it puts around it.
    template: Values = {
        "model": {"vocab": {}, "merges": []},
        "post_processor": whole.get("post_processor"),
    }
    process = tokenizers.Tokenizer.from_str(json.dumps(template))
    text = tokenizers.Encoding.merge([])
    text.pad(1, pad_id=2**31)
    alone, pair = process.post_process(text).ids, process.post_process(text, text).ids
    at, *later = (index for index, token in enumerate(pair) if token == 2**31)
    between = pair[at + 1 : later[0]] if later else []
    return alone[: alone.index(2**31)], between, alone[alone.index(2**31) + 1 :]


def _chat_template(folder: Path, settings: Values) -> str | None:
    """The chat template in the folder's own file, or else the default one in the settings."""
    if (file := folder / TEMPLATE_FILE).exists():
        return file.read_text("utf-8-sig")
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    return template if isinstance(template, str) else None


def _clean_up_spaces(backend: tokenizers.Tokenizer, settings: Values) -> None:
    """Makes decoding drop the space before punctuation, where `transformers` would."""
    is_bpe = isinstance(backend.model, tokenizers.models.BPE)
    if settings.get("clean_up_tokenization_spaces") and (not is_bpe or settings.get(_CLEANS_BPE)):
        words = backend.decoder or decoders.WordPiece("\0", cleanup=False)  # It joins with spaces.
        joins = [decoders.Replace(spaced, spaced.strip()) for spaced in _SPACED]
        backend.decoder = decoders.Sequence([words, decoders.Fuse(), *joins])


def _roles(config: ModelConfig, keys: Values, frame: tuple[list, ...], **others: Any) -> Roles:
    """Which special tokens open, end and pad a text, and which a search may not choose.

    `keys` has the configs' ids, as `eos_token_id`, and the tokenizer's own, as `eos_token`. The
    tokenizer's come first, for a config often keeps its class's default in another vocabulary.
    """
    size, (before, between, after) = config.vocab_size or 0, frame

    def ids(*names: str) -> list[int]:
        values = (x if isinstance(x := keys.get(name), list) else [x] for name in names)
        tokens = (token for each in values for token in each)
        return list(dict.fromkeys(x for x in tokens if type(x) is int and 0 <= x < size))

    if max(before + after, default=0) >= size:
        raise InputError(f"its tokenizer puts a token around a text that is past vocab_size={size}")
    ends = ids("eos_token", "eos_token_id") if config.decoder_layers else after[-1:]
    if not (ends := ends or after[-1:] or ids("eos_token", "eos_token_id", "pad_token_id")[:1]):
        raise InputError("it names no eos_token or eos_token_id within the vocabulary")
    start = before or ids("bos_token", "bos_token_id")[:1] or ends[:1]
    if config.is_encoder_decoder:
        start = ids("decoder_start_token_id", "bos_token_id")[:1] or start
        start = start + ids("forced_bos_token_id")
    words = keys["bad_words_ids"] if isinstance(keys.get("bad_words_ids"), list) else ()
    keys = keys | {"bad_tokens": [x[0] for x in words if isinstance(x, list) and len(x) == 1]}
    return Roles(
        start=start,
        ends=ends,
        before_prompt=before,
        before_source=before,
        after_source=after,
        between_texts=between,
        pad=(ids("pad_token_id", "pad_token") or ends)[0],
        mask=next(iter(ids("mask_token")), None),
        banned=ids("suppress_tokens") + [x for x in ids("bad_tokens") if x not in ends],
        never_blank=False,
        **others,
    )


def _resized(backend: tokenizers.Tokenizer, size: int) -> tokenizers.Tokenizer:
    """The tokenizer with exactly `size` tokens, one for each row of the embedding table.

    A table may have rows to spare, as T5's, or none for a special token, as some of BART's.
    """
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
        list(map(vocabulary_files.filler, range(max(backend.get_vocab().values()) + 1, size)))
    )
    return backend
