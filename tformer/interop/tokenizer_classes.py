"""The tokenizer classes of `transformers` whose ids tformer matches.

A class takes only the vocabulary from `tokenizer.json`, and puts its own pipeline around it. The
settings are those of `tokenizer_config.json`, over the class's defaults. The file's own pipeline
can give other ids, as that of Flan-T5 does for repeated spaces.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from tformer.interop.family import Values

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Vocabulary(NamedTuple):
    """A tokenizer's tokens, its BPE merges, and a SentencePiece model's normalizer (`charsmap`)."""

    pieces: Any  # Ids by token, or for a Unigram model a list of tokens with their scores.
    merges: list[tuple[str, str]]
    charsmap: Any = None


class Pipeline(NamedTuple):
    """The parts of a tokenizer, in the order in which a text meets them."""

    normalizer: Any
    pre_tokenizer: Any
    model: Any
    decoder: Any


@dataclasses.dataclass(frozen=True)
class TokenizerClass:
    """What one tokenizer class of `transformers` builds around a vocabulary.

    `frame` names the special tokens before and after a text, unless `tokenizer.json` decides them.
    The two texts of a pair have the closing token between them, `separators` times. The tokens of
    the second have type 1 in a class that `marks_pairs`.
    """

    model: str  # The `type` that the model in `tokenizer.json` must have.
    build: Callable[[Vocabulary, Values], Pipeline]
    defaults: Values
    frame: tuple[list[str], list[str]] | None = None
    more_special: Callable[[Values], list[str]] = lambda settings: []
    separators: int = 1
    marks_pairs: bool = False


def _byte_level(vocabulary: Vocabulary, settings: Values) -> Pipeline:
    words = pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")))
    return Pipeline(None, words, models.BPE(*vocabulary[:2]), decoders.ByteLevel())


def _neox(vocabulary: Vocabulary, settings: Values) -> Pipeline:
    return _byte_level(vocabulary, settings)._replace(normalizer=normalizers.NFC())


def _qwen(vocabulary: Vocabulary, settings: Values) -> Pipeline:
    steps = [
        pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated"),
        pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")), use_regex=False),
    ]
    return _neox(vocabulary, settings)._replace(pre_tokenizer=pre_tokenizers.Sequence(steps))


def _gemma(vocabulary: Vocabulary, settings: Values) -> Pipeline:
    unknown = str(settings["unk_token"])
    return Pipeline(
        normalizers.Replace(" ", "▁"),
        pre_tokenizers.Split(" ", "merged_with_previous"),
        models.BPE(*vocabulary[:2], unk_token=unknown, fuse_unk=True, byte_fallback=True),
        decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]),
    )


def _llama(vocabulary: Vocabulary, settings: Values) -> Pipeline:
    is_spaced = settings.get("add_prefix_space") is not False
    scheme = ("always" if settings.get("legacy") else "first") if is_spaced else "never"
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return Pipeline(
        None,
        pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False),
        models.BPE(*vocabulary[:2], fuse_unk=True, byte_fallback=True),
        decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * is_spaced),
    )


def _word_pieces(vocabulary: Vocabulary, settings: Values) -> Pipeline:
    normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    model = models.WordPiece(vocabulary.pieces, unk_token=str(settings["unk_token"]))
    return Pipeline(normalizer, pre_tokenizers.BertPreTokenizer(), model, decoders.WordPiece())


def _sentence_pieces(vocabulary: Vocabulary, unknown: int, is_spaced: bool = True) -> Pipeline:
    """A Unigram model over the words between spaces."""
    scheme = "always" if is_spaced else "never"
    words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    return Pipeline(
        vocabulary.charsmap,
        pre_tokenizers.Sequence(words),
        models.Unigram(vocabulary.pieces, unknown),
        decoders.Metaspace(prepend_scheme=scheme),
    )


def _pegasus(vocabulary: Vocabulary, settings: Values) -> Pipeline:
    first = vocabulary.charsmap or normalizers.Replace("\n", " ")
    return _sentence_pieces(vocabulary, _unknown(vocabulary, settings))._replace(
        normalizer=normalizers.Sequence([first, normalizers.Replace(Regex(" {2,}"), " ")]),
        pre_tokenizer=pre_tokenizers.Metaspace(),
    )


def _marian(vocabulary: Vocabulary, settings: Values) -> Pipeline:
    steps = [decoders.Metaspace(), decoders.Fuse(), decoders.Replace(Regex(r"\A +| +\z"), "")]
    parts = _sentence_pieces(vocabulary, _unknown(vocabulary, settings))
    return parts._replace(decoder=decoders.Sequence(steps))


def _unknown(vocabulary: Vocabulary, settings: Values) -> int:
    return [piece for piece, _ in vocabulary.pieces].index(str(settings["unk_token"]))


def _t5_sentinels(settings: Values) -> list[str]:
    return [f"<extra_id_{number}>" for number in range(settings.get("extra_ids", 100))]


def _pegasus_sentinels(settings: Values) -> list[str]:
    unknown = [f"<unk_{number}>" for number in range(2, settings.get("offset", 103))]
    return [*filter(None, [settings.get("mask_token_sent", "<mask_1>")]), *unknown]


def _tokens(**spellings: str) -> Values:
    return {f"{role}_token": spelling for role, spelling in spellings.items()}


_END = "<|endoftext|>"
_OF_GPT2 = _tokens(bos=_END, eos=_END, unk=_END)
_ANGLED = _tokens(eos="</s>", unk="<unk>", pad="<pad>")
_OF_ROBERTA = _ANGLED | _tokens(bos="<s>", cls="<s>", sep="</s>", mask="<mask>")
_BERT = TokenizerClass(
    "WordPiece",
    _word_pieces,
    _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]"),
    (["cls_token"], ["sep_token"]),
    marks_pairs=True,
)
_ROBERTA = TokenizerClass(
    "BPE", _byte_level, _OF_ROBERTA, (["cls_token"], ["sep_token"]), separators=2
)

# Each class by its name in `transformers`, without any "Fast" at the end.
CLASSES = {
    "GPT2Tokenizer": TokenizerClass("BPE", _byte_level, _OF_GPT2),
    "GPTNeoXTokenizer": TokenizerClass(
        "BPE", _neox, _OF_GPT2 | _tokens(pad="<|padding|>"), ([], [])
    ),
    "Qwen2Tokenizer": TokenizerClass("BPE", _qwen, _tokens(eos=_END, unk=_END, pad=_END)),
    "GemmaTokenizer": TokenizerClass(
        "BPE", _gemma, _tokens(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
    ),
    "LlamaTokenizer": TokenizerClass("BPE", _llama, _tokens(bos="<s>", eos="</s>", unk="<unk>")),
    **dict.fromkeys(["BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer"], _BERT),
    **dict.fromkeys(["RobertaTokenizer", "BartTokenizer"], _ROBERTA),
    "XLMRobertaTokenizer": TokenizerClass(
        "Unigram",
        lambda pieces, settings: _sentence_pieces(
            pieces, 3, settings.get("add_prefix_space", True)
        ),
        _OF_ROBERTA,
        (["bos_token"], ["eos_token"]),
        separators=2,
    ),
    "T5Tokenizer": TokenizerClass(
        "Unigram",
        lambda pieces, settings: _sentence_pieces(pieces, 2),
        _ANGLED,
        ([], ["eos_token"]),
        _t5_sentinels,
    ),
    "PegasusTokenizer": TokenizerClass(
        "Unigram",
        _pegasus,
        _ANGLED | _tokens(mask="<mask_2>"),
        ([], ["eos_token"]),
        _pegasus_sentinels,
    ),
    "MarianTokenizer": TokenizerClass("SentencePiece", _marian, _ANGLED, ([], ["eos_token"])),
}
# The classes that read `tokenizer.json` as it is.
GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")
