"""A byte-level BPE tokenizer: any text comes back exactly as it went in."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from tformer.config.experiment import TokenizerConfig
from tformer.data.corpus import Corpus, fingerprint
from tformer.data.files import cache_folder, write_atomically
from tformer.errors import InputError

_SPECIAL_TOKENS = ("<pad>", "<s>", "</s>")
_RECIPE_VERSION = 1  # Part of the cache's key: raise it when `_train` changes.
_log = logging.getLogger(__name__)


class Tokenizer:
    """Text to ids and back. A special token's spelling in the text is ordinary text."""

    def __init__(self, path: Path) -> None:
        try:
            self._json = path.read_text(encoding="utf-8")
            self._backend = tokenizers.Tokenizer.from_str(self._json)
        except Exception as error:  # `tokenizers` raises the bare class.
            raise InputError(f"cannot read the tokenizer {path}: {error}") from None
        self._backend.encode_special_tokens = True  # The JSON does not hold this setting.
        self.vocab_size: int = self._backend.get_vocab_size()
        special = (self._backend.token_to_id(token) for token in _SPECIAL_TOKENS)
        ids = [each for each in special if each is not None]
        if len(ids) < len(_SPECIAL_TOKENS):
            raise InputError(f"the tokenizer {path} lacks one of {', '.join(_SPECIAL_TOKENS)}")
        self.pad_id, self.start_id, self.end_id = ids

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no special tokens added."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """`encode` for many texts, on all cores."""
        try:
            encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        except (TypeError, UnicodeError):
            raise InputError("a text must be a str, without lone surrogates") from None
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without the special tokens."""
        ids = [int(token) for token in ids]
        if outside := [token for token in ids if not 0 <= token < self.vocab_size]:
            raise InputError(f"id {outside[0]} is outside the vocabulary of {self.vocab_size}")
        return self._backend.decode(ids)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token as it reads, with its leading space. Part of a character shows as U+FFFD."""
        readable = tokenizers.decoders.ByteLevel()
        return [readable.decode([self._backend.id_to_token(token) or ""]) for token in ids]

    def to_json(self) -> str:
        """The contents of `tokenizer.json`."""
        return self._json


def tokenizer_for(corpus: Corpus, config: TokenizerConfig) -> Tokenizer:
    """Learns one vocabulary from both sides of the corpus, or takes it from the cache."""
    key = fingerprint(_RECIPE_VERSION, corpus.fingerprint, config.vocab_size)
    path = cache_folder("tokenizers") / f"{key}.json"
    if not path.exists():
        _log.info("Learning a vocabulary from %s", corpus.name)
        trained = _train(corpus, config)
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as file:
            file.write(trained.to_str())
    tokenizer = Tokenizer(path)
    if tokenizer.vocab_size < config.vocab_size:
        _log.warning(
            "the corpus yields only %d of tokenizer.vocab_size=%d tokens; the model gets that many",
            tokenizer.vocab_size,
            config.vocab_size,
        )
    return tokenizer


def _train(corpus: Corpus, config: TokenizerConfig) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    # A line's first word gets the space that other words have, so both are the same token.
    # ByteLevel's own add_prefix_space would lose a space with which a line really starts.
    backend.normalizer = tokenizers.normalizers.Prepend(" ")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.ByteLevel(), tokenizers.decoders.Strip(" ", left=1)]
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=config.vocab_size,
        special_tokens=list(_SPECIAL_TOKENS),
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(itertools.chain.from_iterable(corpus.pairs()), trainer)
    return backend
