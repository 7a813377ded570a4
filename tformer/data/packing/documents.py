"""Training batches cut from all documents laid end to end, so that there is no padding."""

import functools
from pathlib import Path

import numpy as np

from tformer.data.batches import Batch
from tformer.data.corpus import Corpus, is_complete
from tformer.data.packing.token_cache import RowOrder, Write, in_chunks, token_cache
from tformer.data.readers.documents import in_parts
from tformer.data.readers.id_files import MappedIds
from tformer.data.token_ids import row_ids, unmasked, without_start_tokens
from tformer.data.tokenizer import Tokenizer
from tformer.errors import InputError


class PackedDocuments:
    """Rows of `max_length` tokens, cut from the corpus's documents at other points in each epoch.

    Each document closes with the end token, and has its own segment id, so it attends to no other.
    Token ids without a tokenizer are one long document.

    A row predicts each next token or, given a `mask_rate`, that share of masked tokens.
    """

    def __init__(
        self,
        corpus: Corpus,
        tokenizer: Tokenizer | None,
        max_length: int,
        mask_rate: float | None = None,
    ) -> None:
        self._opening = tokenizer.roles.before_source if tokenizer and mask_rate else []
        self._tokens: np.ndarray | MappedIds
        self._summary: dict
        if corpus.mapped:
            self._tokens, self._summary, self.digest = corpus.mapped, {}, corpus.fingerprint
        else:
            build = functools.partial(
                _build_ids if corpus.holds_ids else _build, corpus, tokenizer, self._opening
            )
            self._tokens, cached = token_cache(
                corpus, tokenizer, ("documents", self._opening), build
            )
            _, self._summary, self.digest = cached
        self._tokenizer, self._length, self._mask_rate = tokenizer, max_length, mask_rate
        self._order = RowOrder(len(self))
        self.dropped = {"empty": self._summary.get("empty", 0)}
        self.tokens_per_row = float(max_length)

    def __len__(self) -> int:
        return -(-len(self._tokens) // self._length)

    def describe(self) -> str:
        """One line for the log."""
        if not self._summary:
            return f"{len(self._tokens):,} token ids in rows of {self._length}"
        return (
            "{0:,} tokens of {documents:,} documents in rows of {1}; dropped {empty:,} empty ones"
        ).format(len(self._tokens), self._length, **self._summary)

    def batch(self, seed: int, step: int, row_numbers: range, part: slice = slice(None)) -> Batch:
        """The rows with these numbers in the `RowOrder`, or only the slice `part` of them.

        `step` seeds the choice of masked tokens.
        """
        starts = [
            row * self._length + _shift(seed, epoch, self._length)
            for epoch, row in self._order.rows(seed, row_numbers[part])
        ]
        indices = np.add.outer(np.array(starts, int), np.arange(-1, self._length))
        window = self._tokens[indices % len(self._tokens)].astype(np.int32)
        scored, window, tokenizer = window[:, 1:] >= 0, unmasked(window), self._tokenizer
        if tokenizer and not self._opening:
            window, is_spare = without_start_tokens(window, tokenizer)
            scored &= ~is_spare[:, 1:]
        before, text = window[:, :-1], window[:, 1:]
        opens = before == (tokenizer.end_id if tokenizer else -1)
        batch = {"segment_ids": opens.cumsum(1, np.int32) + ~opens[:, :1]}
        if self._mask_rate:
            uniform = np.random.RandomState([seed, step, 1]).random_sample(
                (3, len(row_numbers), self._length)
            )
            return batch | self._mask_tokens(text, scored, self._mask_rate, uniform[:, part])
        tokens = np.where(opens, tokenizer.start_id, before) if tokenizer else before
        return batch | {"tokens": tokens, "targets": text, "weights": scored.astype(np.float32)}

    def _mask_tokens(
        self, text: np.ndarray, scored: np.ndarray, rate: float, uniform: np.ndarray
    ) -> Batch:
        """Masks as BERT does: 80% of the chosen tokens become [MASK], 10% random, and 10% stay.

        Each row chooses equally many tokens, and lists their indices as "places", so that only
        those need logits. `uniform` holds three random numbers for each position: to choose the
        tokens, their fates and their replacements.
        """
        assert self._tokenizer
        is_special = np.isin(text, [*self._opening, self._tokenizer.end_id]) | ~scored
        rows = np.arange(len(text))[:, None]
        count = max(1, round(rate * self._length))
        indices = (uniform[0] + is_special).argsort(1)[:, :count].astype(np.int32)
        targets, fate = text[rows, indices], uniform[1, :, :count]
        places = (uniform[2, :, :count] * len(self._tokens)).astype(int)
        others = unmasked(self._tokens[places].astype(np.int32))
        shown = np.select([fate < 0.8, fate < 0.9], [self._tokenizer.mask_id or 0, others], targets)
        tokens, scored = text.copy(), ~is_special[rows, indices]
        tokens[rows, indices] = np.where(scored, shown, targets)
        weights = scored.astype(np.float32)
        at_places = {"places": indices, "targets": targets, "weights": weights}
        return {"tokens": tokens, "unmasked": text} | at_places


@functools.lru_cache(maxsize=64)
def _shift(seed: int, epoch: int, length: int) -> int:
    """The offset by which an epoch moves all the cuts between rows."""
    return int(np.random.RandomState([seed, epoch, 0]).randint(length))


def _build(
    corpus: Corpus, tokenizer: Tokenizer | None, opening: list[int], folder: Path, write: Write
) -> dict:
    """Tokenizes and writes each document, between `opening` and the end token, and counts them."""
    assert tokenizer
    documents = empty = tokens = 0
    for chunk in in_chunks(corpus.examples()):
        texts = [example[0] for example in chunk if is_complete(example)]
        documents, empty = documents + len(texts), empty + len(chunk) - len(texts)
        for parts in in_chunks((part,) for text in texts for part in in_parts([text])):
            encoded = tokenizer.encode_batch([part for (part,) in parts])
            write([*opening, *ids, tokenizer.end_id] for ids in encoded)
            tokens += sum(map(len, encoded))
    if not tokens:
        raise InputError(f"no text of {corpus.name} is left to train on")
    return {"documents": documents, "empty": empty}


def _build_ids(
    corpus: Corpus, tokenizer: Tokenizer | None, opening: list[int], folder: Path, write: Write
) -> dict:
    """Writes each row of a column of token ids as a document, and counts them."""
    counts = {"documents": 0, "empty": 0}
    for ids in row_ids(corpus, tokenizer, opening):
        write([ids])
        counts["documents" if ids else "empty"] += 1
    if not counts["documents"]:
        raise InputError(f"no row of {corpus.name} is left to train on")
    return counts
