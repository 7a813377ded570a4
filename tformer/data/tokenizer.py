"""Text to token ids and back, through a `tokenizer.json`."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence

import tokenizers
from etils import epath

from tformer.errors import InputError

GAP = "[MASK]"

# The spellings under which a user's own tokenizer may have each special token; ours is the first.
_START = ("<s>", "<bos>", "[CLS]", "[BOS]", "<|begin_of_text|>", "<|endoftext|>")
_END = ("</s>", "<eos>", "[SEP]", "[EOS]", "<|end_of_text|>", "<|endoftext|>")
_MASK = (GAP, "<mask>")
_PAD = ("<pad>", "[PAD]")


class Tokenizer:
    """A special token's spelling in a text is ordinary text.

    `start_id` and `end_id` always exist: a file that lacks them is extended. So it is for
    `mask_id`, with `mask=True`. `pad_id` is `end_id` if there is no token for padding.
    """

    def __init__(self, path: str | os.PathLike, *, mask: bool = False) -> None:
        try:
            self._backend = backend = tokenizers.Tokenizer.from_str(
                epath.Path(path).read_bytes().decode("utf-8-sig")
            )
        except Exception as error:  # `tokenizers` raises the bare class.
            raise InputError(f"cannot read the tokenizer {path}: {error}") from None
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # The JSON does not hold this setting.
        self.start_id, self.end_id = self._require(_START), self._require(_END)
        self.mask_id = self._require(_MASK) if mask else self._find(_MASK)
        self.pad_id = self.end_id if (pad_id := self._find(_PAD)) is None else pad_id
        self.vocab_size: int = max(backend.get_vocab().values()) + 1
        added = backend.get_added_tokens_decoder().items()
        self.special_ids = frozenset(token for token, details in added if details.special)

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no special tokens added."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """`encode` for many texts, on all cores."""
        try:
            encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        except (TypeError, UnicodeError):
            raise InputError("a text must be a str, without lone surrogates") from None
        except Exception as error:
            raise InputError(f"the tokenizer cannot encode this text: {error}") from None
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without the special tokens."""
        ids = [int(token) for token in ids]
        if outside := [token for token in ids if not 0 <= token < self.vocab_size]:
            raise InputError(f"id {outside[0]} is outside the vocabulary of {self.vocab_size}")
        return self._backend.decode(ids)

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that `ids` add to that of `after`, as they come, in whole characters."""
        # What a token adds may depend on the one before, and a character may span four tokens.
        endings = (list(after[-count:]) for count in range(1, 5))
        shown = next((each for each in endings if "\ufffd" not in self._inside(each)), [])
        decode, pending = self._inside if after else self.decode, list[int]()
        for token in ids:
            pending.append(token)
            text = decode(shown + pending)
            if not text.endswith("\ufffd") or len(pending) > 8:
                yield text[len(decode(shown)) :]
                decode, shown, pending = self._inside, pending, []
        if pending:
            yield decode(shown + pending)[len(decode(shown)) :]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token as it reads inside a text. Part of a character shows as U+FFFD."""
        return [self._inside([int(token)]) for token in ids]

    @functools.cached_property
    def joins_spaces(self) -> bool:
        """Whether a word's token includes the space before it."""
        return any(len(token) > 1 and token[0] in "Ġ▁ " for token in self._backend.get_vocab())

    def to_json(self) -> str:
        """The contents of `tokenizer.json`."""
        return self._backend.to_str()

    def _inside(self, ids: list[int]) -> str:
        """Decodes after another token, because a decoder may treat a text's first one apart."""
        before = self._backend.decode([self.end_id], skip_special_tokens=False)
        return self._backend.decode([self.end_id, *ids], skip_special_tokens=False)[len(before) :]

    def _find(self, spellings: Iterable[str]) -> int | None:
        ids = (self._backend.token_to_id(spelling) for spelling in spellings)
        return next((token for token in ids if token is not None), None)

    def _require(self, spellings: Sequence[str]) -> int:
        known = (each for each in spellings if self._find([each]) is not None)
        spelling = next(known, spellings[0])
        self._backend.add_special_tokens([spelling])
        return self._backend.get_vocab()[spelling]
