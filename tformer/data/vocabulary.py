"""Learns a tokenizer under which any text comes back exactly as it went in."""

import collections
import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import tokenizers
from tokenizers import decoders, pre_tokenizers

from tformer.config.objectives import ObjectiveSpec
from tformer.config.sections import TokenizerConfig
from tformer.data.cache import cached_files, cached_json, fingerprint
from tformer.data.corpus import Corpus, head, is_huge
from tformer.data.normalizing import normalized
from tformer.data.packing.token_cache import in_chunks
from tformer.data.readers.documents import in_parts
from tformer.data.readers.files import read_lines
from tformer.data.tokenizer import BYTE_TOKENS, MASK_TOKEN, Tokenizer, UnknownTextError
from tformer.errors import InputError

# BPE merges within these pieces of a text. They are GPT-2's, with two changes. Vowel signs, accents
# and joiners belong to their word, as Hindi, Thai and Persian need. And a piece has at most 64
# letters, because learning takes time in the square of its length, and DNA has no spaces.
_PIECES = (
    r"'(?:[stmd]|re|ve|ll)| ?(?:\p{L}[\p{M}\x{200C}\x{200D}\x{180E}]{0,8}){1,64}| ?\p{N}{1,64}"
    r"| ?[^\s\p{L}\p{N}]{1,64}|\s{1,64}(?!\S)|\s{1,64}"
)
_log = logging.getLogger(__name__)


def tokenizer_for(corpus: Corpus, config: TokenizerConfig, objective: ObjectiveSpec) -> Tokenizer:
    """The tokenizer in `config.file`, or one learned from all sides of the corpus and cached."""
    if config.file:
        return Tokenizer(config.file, mask=objective.masks_tokens, lossy=config.lossy)
    special = ["<pad>", "<s>", "</s>", *[MASK_TOKEN] * objective.masks_tokens]

    def build(folder: Path) -> dict:
        _log.info("Learning a vocabulary from %s", corpus.name)
        examples = head(
            itertools.filterfalse(is_huge, corpus.examples()), config.max_characters or 2**62
        )
        texts = (part for example in examples for text in example for part in in_parts([text]))
        if config.kind == "characters":
            learned = _characters(texts, config.vocab_size, special)
        else:
            learned = _subwords(texts, config.vocab_size, special, objective.whole_sentences)
        (folder / "tokenizer").write_text(learned.to_str(), "utf-8")
        return {}

    settings = (
        config.kind,
        config.vocab_size,
        config.max_characters,
        special,
        objective.whole_sentences,
    )
    key = fingerprint(corpus.cache_key, settings)
    tokenizer = Tokenizer(cached_files("tokenizers", key, build).folder / "tokenizer")
    if config.kind == "bpe" and tokenizer.vocab_size < config.vocab_size:
        _log.warning(
            "the corpus yields only %d of tokenizer.vocab_size=%d tokens; the model gets that many",
            tokenizer.vocab_size,
            config.vocab_size,
        )
    return tokenizer


def check_encodable(corpus: Corpus, tokenizer: Tokenizer, encoding: str) -> None:
    """Refuses a corpus that has a character which the tokenizer lacks, and names its line."""

    def check() -> bool:
        for chunk in in_chunks(corpus.examples()):
            tokenizer.encode_batch(list(itertools.chain(*chunk)))
        return True

    def locations(word: str) -> Iterator[str]:
        for path in corpus.files:
            with contextlib.suppress(InputError):  # Not every format has lines.
                lines = enumerate(map(normalized, read_lines(path, encoding)), 1)
                yield from (f"{path}, line {number}" for number, line in lines if word in line)

    try:
        cached_json("encodable", fingerprint(corpus.cache_key, tokenizer.files()), check)
    except UnknownTextError as error:
        location = next(locations(normalized(error.word)), corpus.name)
        raise UnknownTextError(location, error.lacked, error.word) from None


def _subwords(
    texts: Iterable[str], size: int, special: list[str], opening_space: bool
) -> tokenizers.Tokenizer:
    """Learns a byte-level BPE of up to `size` tokens.

    With `opening_space`, a line's first word gets the space that other words have, so both are the
    same token. That suits whole sentences only: not a text that goes on after a prompt or a [MASK].
    """
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(_PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    if opening_space:
        # ByteLevel's own add_prefix_space would lose a space with which a line really starts.
        backend.normalizer = tokenizers.normalizers.Prepend(" ")
        backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", left=1)])
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return backend


def _characters(texts: Iterable[str], size: int, special: list[str]) -> tokenizers.Tokenizer:
    """Learns a vocabulary of the commonest characters. Any other is spelt in byte tokens."""
    counts = collections.Counter(itertools.chain.from_iterable(texts))
    tokens = [*special, *BYTE_TOKENS]
    tokens += sorted(letter for letter, _ in counts.most_common(size - len(tokens)))
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(special)
    return backend
