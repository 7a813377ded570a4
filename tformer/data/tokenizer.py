"""Text to token ids and back, through a `tokenizer.json`."""

import dataclasses
import functools
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tokenizers
from etils import epath

from tformer.errors import InputError

MASK_TOKEN = "[MASK]"
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]  # As byte fallback spells them.
ROLES_FILE, TEMPLATE_FILE = SIDE_FILES = "tokenizer_roles.json", "chat_template.jinja"

# The spellings under which a user's own tokenizer may have each special token; ours is the first.
_START = ("<s>", "<bos>", "[CLS]", "[BOS]", "<|begin_of_text|>", "<|endoftext|>")
_END = ("</s>", "<eos>", "[SEP]", "[EOS]", "<|end_of_text|>", "<|endoftext|>")
_MASK = (MASK_TOKEN, "<mask>")
_PAD = ("<pad>", "[PAD]")
AS_TEXT = "\ufdd0"  # Inside a special token's spelling, this makes it text to `reading_spellings`.
_CHARACTERS_PER_TOKEN = 64  # Far more than a token has on average.
_CHARACTERS_AT_ONCE = 1_000_000  # Encoding takes some hundred bytes of memory for each.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Roles:
    """Which special tokens go where. A `tokenizer.json` cannot say all this."""

    start: list[int]  # These open a translation, or a text that has no prompt.
    ends: list[int]  # Any of them ends a text; training uses the first.
    before_prompt: list[int]
    before_source: list[int]  # These two are around all that an encoder reads.
    after_source: list[int]
    pad: int
    banned: list[int]  # A search never chooses these,
    never_blank: bool  # nor, with this, a translation without a visible character.
    spellings_are_text: bool  # Whether "</s>" in a text is four characters.
    mask: int | None = None  # Unset: the token that is spelt [MASK] or <mask>, if there is one.
    target_scores: list[float] | None = None  # Marian's Unigram splits targets by other scores.
    between_texts: list[int] | None = None  # Between a pair's two texts. Unset: `after_source`.
    marks_pairs: bool = True  # Whether the second text of a pair has token type 1.
    # The special tokens that a chat template can name, as "sep_token". Unset: bos, eos and pad.
    named: dict[str, str] | None = None


class UnknownTextError(InputError):
    """A tokenizer has no token for the part `lacked` of `word`, and no unknown token either."""

    def __init__(self, location: str, lacked: str, word: str) -> None:
        super().__init__(
            f"{location} has {lacked!r}, in {word!r}, for which the tokenizer has no token: use "
            "one that has an unknown token or reads bytes"
        )
        self.lacked, self.word = lacked, word


class Tokenizer:
    """Turns text into token ids and back, by a `tokenizer.json`. It has `vocab_size` tokens.

    The special ids `start_id` and `end_id` always exist: a file that lacks them is extended. So it
    is for `mask_id`, with `mask=True`. `pad_id` is `end_id` if there is no token for padding. A
    special token's spelling in a text is ordinary text, unless the tokenizer was imported with a
    model. Unless it is `lossy`, it refuses a text from which a BPE would drop a character.

    >>> tokenizer = tformer.Tokenizer("runs/numbers/tokenizer.json")
    >>> tokenizer.decode(tokenizer.encode("any text"))
    'any text'
    """

    chat_date = ""  # The day that a chat template takes for today, if it is not the real one.

    def __init__(self, path: str | os.PathLike, *, mask: bool = False, lossy: bool = False) -> None:
        file = epath.Path(os.path.expanduser(path))
        try:
            self._backend = tokenizers.Tokenizer.from_str(file.read_bytes().decode("utf-8-sig"))
            paths = (file.parent / name for name in SIDE_FILES if file.name == "tokenizer.json")
            beside = {x.name: x.read_bytes().decode("utf-8-sig") for x in paths if x.exists()}
            roles = Roles(**json.loads(beside[ROLES_FILE])) if ROLES_FILE in beside else None
        except Exception as error:  # `tokenizers` raises a bare `Exception`.
            raise InputError(f"cannot read the tokenizer {path}: {error}") from None
        self.chat_template = beside.get(TEMPLATE_FILE)
        self._set_up(roles, mask)
        if not lossy:
            self.refuse_lost_text()

    @classmethod
    def with_roles(
        cls, backend: tokenizers.Tokenizer, roles: Roles, chat_template: str | None = None
    ) -> "Tokenizer":
        """The tokenizer of an imported model, whose files say what each special token is for."""
        tokenizer = cls.__new__(cls)
        tokenizer._backend, tokenizer.chat_template = backend, chat_template
        tokenizer._set_up(roles, False)
        tokenizer.refuse_lost_text()
        return tokenizer

    def _set_up(self, roles: Roles | None, mask: bool) -> None:
        self.is_imported, backend = roles is not None, self._backend
        if roles is None:
            start, end = self._require(_START), self._require(_END)
        self.mask_id = self._require(_MASK) if mask and not roles else self._find(_MASK)
        self.mask_id = roles.mask if roles and roles.mask is not None else self.mask_id
        self.vocab_size: int = max(backend.get_vocab().values()) + 1
        added = backend.get_added_tokens_decoder().items()
        self.added_ids = frozenset(token for token, _ in added)
        self.special_ids = frozenset(token for token, details in added if details.special)
        self.roles = roles = roles or Roles(
            start=[start],
            ends=[end],
            before_prompt=[start],
            before_source=[],
            after_source=[end],
            pad=end if (pad := self._find(_PAD)) is None else pad,
            banned=sorted(self.special_ids - {end}),
            never_blank=True,
            spellings_are_text=True,
        )
        self.start_id, self.end_id, self.pad_id = roles.start[0], roles.ends[0], roles.pad
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = roles.spellings_are_text  # The JSON does not hold this.
        if isinstance(backend.model, tokenizers.models.BPE):
            backend.model.dropout = None  # It cannot be seeded, and would be on in validation too.
        self._encoder = backend

    def refuse_lost_text(self) -> None:
        """From now on, a text is refused if the BPE would drop one of its characters.

        An imported byte-level BPE is left alone: some lack a few control characters by design.
        """
        is_exempt = self.is_imported and "ByteLevel" in repr(self._backend.pre_tokenizer)
        if not is_exempt and _drops_characters(self._backend):
            self._encoder = _failing_on_unknown(self._backend)

    @property
    def can_refuse_text(self) -> bool:
        """Whether it lacks tokens for some characters, and has none for unknown text."""
        return self._encoder is not self._backend

    def as_source(self, ids: Sequence[int]) -> list[int]:
        """A text's ids as an encoder reads them: for a model that tformer trained, with `end_id`.

        The decoder of such an encoder-decoder reads `[start_id] + ids`.
        """
        return [*self.roles.before_source, *ids, *self.roles.after_source]

    @property
    def between_texts(self) -> list[int]:
        """The special tokens between the two texts of a pair."""
        between = self.roles.between_texts
        return self.roles.after_source if between is None else between

    def second_type(self, token_types: int) -> int:
        """The token type of a pair's second text, in a model that has so many."""
        return int(self.roles.marks_pairs and token_types > 1)

    def as_prompt(self, ids: Sequence[int]) -> list[int]:
        """A prompt's ids as a decoder-only model reads them, which is at least one token."""
        return [*self.roles.before_prompt, *ids] or [*self.roles.start]

    @functools.cached_property
    def of_targets(self) -> "Tokenizer":
        """The tokenizer of a translation's targets: this one, unless it has `target_scores`."""
        if not (scores := self.roles.target_scores):
            return self
        whole = json.loads(self.to_json())
        for entry, score in zip(whole["model"]["vocab"], scores, strict=False):
            entry[1] = score
        return self._copy(whole, self.roles)

    @functools.cached_property
    def mid_text(self) -> "Tokenizer":
        """The tokenizer for a text that continues another: it puts no space before the text."""
        parts = repr((self._backend.normalizer, self._backend.pre_tokenizer))
        adds_space = re.search("Prepend|prepend_scheme=(first|always)|add_prefix_space=True", parts)
        if not adds_space or "WhitespaceSplit" in parts:  # There, each word's space is put so.
            return self
        whole = json.loads(self.to_json())
        edited = {x: _without_prefix(whole[x]) for x in ("normalizer", "pre_tokenizer")}
        return self._copy(whole | edited, self.roles)

    def reading_spellings(self, ends: Sequence[int] = ()) -> "Tokenizer":
        """A copy that reads a special token's spelling as that token, and also stops at `ends`.

        A spelling with `AS_TEXT` inside stays text: the copy looks for special tokens before it
        normalizes a text, and only then drops that mark.
        """
        whole = json.loads(self.to_json())
        for token in whole["added_tokens"]:
            token["normalized"] &= not token["special"]
        steps = [
            {"type": "Replace", "pattern": {"String": AS_TEXT}, "content": ""},
            whole["normalizer"],
        ]
        whole["normalizer"] = {"type": "Sequence", "normalizers": [*filter(None, steps)]}
        all_ends = [*dict.fromkeys([*self.roles.ends, *ends])]
        banned = [x for x in self.roles.banned if x not in ends]
        changed: dict = {"spellings_are_text": False, "ends": all_ends, "banned": banned}
        return self._copy(whole, dataclasses.replace(self.roles, **changed))

    def _copy(self, whole: dict, roles: Roles) -> "Tokenizer":
        """A tokenizer like this one, from an edited `tokenizer.json`."""
        copy = self.with_roles(tokenizers.Tokenizer.from_str(json.dumps(whole)), roles)
        copy.is_imported = self.is_imported
        return copy

    def encode_after(self, token: int, text: str) -> list[int]:
        """The ids of a text that the model reads or writes after this token."""
        if token in self.special_ids and not self.roles.spellings_are_text:
            return self.encode(self.spelling(token) + text)[1:]
        return self.mid_text.encode(text)

    def spelling(self, token: int) -> str:
        """A token as the vocabulary has it."""
        return str(self._backend.id_to_token(token))

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no special tokens added."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str], first: int = 0) -> list[list[int]]:
        """`encode` for many texts, on all cores. An error counts lines from `first` + 1."""
        texts, found = list(texts), list[list[int]]()
        try:
            parts = (end // _CHARACTERS_AT_ONCE for end in itertools.accumulate(map(len, texts)))
            for _, part in itertools.groupby(texts, lambda _: next(parts)):
                encodings = self._encoder.encode_batch_fast([*part], add_special_tokens=False)
                found += [encoding.ids for encoding in encodings]
        except (TypeError, UnicodeError):
            raise InputError("a text must be a str, without lone surrogates") from None
        except Exception as error:
            raise self._refusal(texts, first, error) from None
        return found

    def encode_starts(
        self, texts: Sequence[str], most: int | None, first: int = 0
    ) -> list[list[int]]:
        """Like `encode_batch`, but a text of far over `most` tokens may lose its end.

        It keeps more than `most`, so it still shows as too long. Whole, it could take gigabytes.
        """
        reach = _CHARACTERS_PER_TOKEN * (most + 256) if most else None
        found = self.encode_batch([text[:reach] for text in texts], first)
        for at, text in enumerate(texts):
            if most and reach and len(text) > reach and len(found[at]) <= 2 * most:
                [found[at]] = self.encode_batch([text], first + at)
        return found

    def _refusal(self, texts: list[str], first: int, error: Exception) -> InputError:
        """The error for texts that failed to encode. It names the first line and word at fault."""

        def fails(text: str) -> bool:
            try:
                self._encoder.encode(text, add_special_tokens=False)
            except Exception:
                return True
            return False

        for number, text in enumerate(texts, first + 1):
            if fails(text):
                word = next(filter(fails, re.findall(r"\s*\S+", text)), text)
                lacked = next(filter(fails, word), word)
                return UnknownTextError(f"line {number}", lacked, word.strip()[:40])
        return InputError(f"the tokenizer cannot encode this text: {error}")

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without the special tokens."""
        ids = [int(token) for token in ids]
        if outside := [token for token in ids if not 0 <= token < self.vocab_size]:
            raise InputError(f"id {outside[0]} is outside the vocabulary of {self.vocab_size}")
        return self._backend.decode(self._mended(x for x in ids if x not in self.special_ids))

    def decode_after(self, ids: Sequence[int], after: Sequence[int]) -> str:
        """The text of `ids` that continue the ids `after`, so that a first space is kept."""
        if not after:
            return self.decode(ids)
        return self._decode_mid_text([token for token in ids if token not in self.special_ids])

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that `ids` add to that of `after`, as they come, in whole characters."""
        # What a token adds may depend on the one before, and a character may span four tokens.
        endings = (list(after[-count:]) for count in range(1, 5))
        shown = next((each for each in endings if "\ufffd" not in self._decode_mid_text(each)), [])
        decode, pending = self._decode_mid_text if after else self.decode, list[int]()
        for token in (token for token in ids if token not in self.special_ids):
            pending.append(token)
            text = decode(shown + pending)
            if not text.endswith("\ufffd") or len(pending) > 8:
                yield text[len(decode(shown)) :]
                decode, shown, pending = self._decode_mid_text, pending, []
        if pending:
            yield decode(shown + pending)[len(decode(shown)) :]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token as it reads inside a text. Part of a character shows as U+FFFD."""
        return [self._decode_mid_text([int(token)]) for token in ids]

    def labels(self, ids: Sequence[int]) -> list[str]:
        """`pieces` of a whole text. Tokens that share a character read "😀 1/2" and "😀 2/2"."""
        found: list[str] = []
        for end in range(1, len(ids) + 1):
            text, parts = self._decode_mid_text(list(ids[len(found) : end])), end - len(found)
            if not text.endswith("\ufffd") or parts == 8 or end == len(ids):
                found += [f"{text} {n + 1}/{parts}" for n in range(parts)] if parts > 1 else [text]
        return found

    @functools.cached_property
    def mask_pattern(self) -> re.Pattern:
        """Finds each [MASK] in a text, with the space before it if a word's token includes that."""
        joins = any(len(token) > 1 and token[0] in "Ġ▁ " for token in self._backend.get_vocab())
        own = [] if self.mask_id is None else [str(self._backend.id_to_token(self.mask_id))]
        spellings = [MASK_TOKEN] if self.roles.spellings_are_text else [*_MASK, *own]
        return re.compile(f"{' ?' * joins}(?:{'|'.join(map(re.escape, spellings))})", re.IGNORECASE)

    def vocabulary(self) -> dict[str, int]:
        """Each token's id."""
        return self._backend.get_vocab()

    def to_json(self) -> str:
        """The contents of `tokenizer.json`."""
        return self._backend.to_str()

    def files(self) -> dict[str, str]:
        """The text of each file that saves this tokenizer, by name. An import also has roles."""
        roles = {ROLES_FILE: json.dumps(dataclasses.asdict(self.roles))} if self.is_imported else {}
        template = {TEMPLATE_FILE: self.chat_template} if self.chat_template else {}
        return roles | template | {"tokenizer.json": self.to_json()}

    def _decode_mid_text(self, ids: list[int]) -> str:
        """Decodes ids as they read inside a text. A decoder may treat a first token differently."""
        before = self._backend.decode([self.end_id], skip_special_tokens=False)
        ids = [self.end_id, *self._mended(ids)]
        return self._backend.decode(ids, skip_special_tokens=False)[len(before) :]

    @functools.cached_property
    def _byte_tokens(self) -> dict[int, int]:
        """The byte that each token such as <0x41> stands for, if there is one for every byte.

        It is empty for an imported tokenizer, which so decodes broken text as `transformers` does.
        """
        tokens: list = [self._backend.token_to_id(spelling) for spelling in BYTE_TOKENS]
        return (
            {}
            if None in tokens or self.is_imported
            else {token: byte for byte, token in enumerate(tokens)}
        )

    def _mended(self, ids: Iterable[int]) -> list[int]:
        """The ids, with the bytes of each broken character replaced by those of U+FFFD.

        Otherwise `tokenizers` would lose the whole run of byte tokens around it.
        """
        byte_of, mended = self._byte_tokens, list[int]()
        for are_bytes, run in itertools.groupby(ids, byte_of.__contains__):
            if are_bytes:
                text, tokens = bytes(byte_of[x] for x in run).decode(errors="replace"), [*byte_of]
                run = (tokens[byte] for byte in text.encode())
            mended += run
        return mended

    def _find(self, spellings: Iterable[str]) -> int | None:
        """The id of the first of `spellings` that the vocabulary has, if any."""
        ids = (self._backend.token_to_id(spelling) for spelling in spellings)
        return next((token for token in ids if token is not None), None)

    def _require(self, spellings: Sequence[str]) -> int:
        """The id of a special token with one of `spellings`. If none exists, the first is added."""
        known = (each for each in spellings if self._find([each]) is not None)
        spelling = next(known, spellings[0])
        self._backend.add_special_tokens([spelling])
        return self._backend.get_vocab()[spelling]


def _without_prefix(part: Any) -> Any:
    """The JSON of a normalizer or a pre-tokenizer, without what puts a space before a text."""
    if not isinstance(part, dict):
        return [*map(_without_prefix, part)] if isinstance(part, list) else part
    if part.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    off = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: off[key] if key in off else _without_prefix(x) for key, x in part.items()}


def _drops_characters(backend: tokenizers.Tokenizer) -> bool:
    """Whether a tokenizer can drop characters: a BPE that has no unknown token and lacks a byte."""
    model = backend.model
    if not isinstance(model, tokenizers.models.BPE) or model.unk_token is not None:
        return False
    in_bytes = BYTE_TOKENS if model.byte_fallback else []
    has_affixes = model.continuing_subword_prefix or model.end_of_word_suffix
    if "ByteLevel" in repr(backend.pre_tokenizer) and not has_affixes:
        in_bytes = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    return not in_bytes or None in map(model.token_to_id, in_bytes)


def _failing_on_unknown(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A copy of a BPE that fails on a character that it lacks, where the original drops it.

    The copy's unknown token is not in its vocabulary, so needing that token is an error.
    """
    copy = tokenizers.Tokenizer.from_str(backend.to_str())
    copy.model.unk_token = "<|no such token|>"
    copy.encode_special_tokens = backend.encode_special_tokens
    return copy
