"""Training batches cut from all documents laid end to end, so that there is no padding."""

import functools
from pathlib import Path

import numpy as np

from tformer.data.batches import Batch
from tformer.data.corpus import Corpus, is_complete
from tformer.data.documents import in_parts
from tformer.data.token_cache import Write, in_chunks, shuffled_rows, token_cache
from tformer.data.tokenizer import Tokenizer
from tformer.errors import InputError


class PackedDocuments:
    """Each document closes with the end token, and sees no other. Each epoch cuts elsewhere.

    A row predicts each next token or, given a `mask_rate`, that share of its tokens.
    """

    def __init__(
        self, corpus: Corpus, tokenizer: Tokenizer, max_length: int, mask_rate: float | None = None
    ) -> None:
        self._opening = tokenizer.roles.before_source if mask_rate else []
        build = functools.partial(_build, corpus, tokenizer, self._opening)
        layout = "documents", self._opening
        self._tokens, cached = token_cache(corpus, tokenizer, layout, build)
        _, self._summary, self.digest = cached
        self._tokenizer, self._length, self._mask_rate = tokenizer, max_length, mask_rate
        self.dropped = {"empty": self._summary["empty"]}

    def __len__(self) -> int:
        return -(-len(self._tokens) // self._length)

    def describe(self) -> str:
        """One line for the log."""
        return (
            "{0:,} tokens of {documents:,} documents in rows of {1}; dropped {empty:,} empty ones"
        ).format(len(self._tokens), self._length, **self._summary)

    def batch(self, seed: int, step: int, rows: int, part: slice = slice(None)) -> Batch:
        """The rows of step 1, 2, …, or a part of them."""
        starts = [
            row * self._length + _shift(seed, epoch, self._length)
            for epoch, row in shuffled_rows(len(self), seed, step, rows, part)
        ]
        places = np.add.outer(np.array(starts, int), np.arange(-1, self._length))
        window = self._tokens[places % len(self._tokens)].astype(np.int32)
        before, text = window[:, :-1], window[:, 1:]
        opens = before == self._tokenizer.end_id
        batch = {"segment_ids": opens.cumsum(1, np.int32) + ~opens[:, :1]}
        if self._mask_rate:
            dice = np.random.RandomState([seed, step, 1]).random_sample((3, rows, self._length))
            return batch | self._hide(text, self._mask_rate, dice[:, part])
        tokens = np.where(opens, self._tokenizer.start_id, before)
        return batch | {
            "tokens": tokens,
            "targets": text,
            "weights": np.ones_like(text, np.float32),
        }

    def _hide(self, text: np.ndarray, rate: float, dice: np.ndarray) -> Batch:
        """As BERT: of the chosen tokens 80% are masked, 10% swapped for another, and 10% kept.

        Each row chooses equally many `places`, so that only those need logits.
        """
        is_frame = np.isin(text, [*self._opening, self._tokenizer.end_id])
        rows = np.arange(len(text))[:, None]
        count = max(1, round(rate * self._length))
        places = (dice[0] + is_frame).argsort(1)[:, :count].astype(np.int32)
        targets, fate = text[rows, places], dice[1, :, :count]
        others = self._tokens[(dice[2, :, :count] * len(self._tokens)).astype(int)]
        shown = np.select([fate < 0.8, fate < 0.9], [self._tokenizer.mask_id or 0, others], targets)
        tokens, scored = text.copy(), ~is_frame[rows, places]
        tokens[rows, places] = np.where(scored, shown, targets)
        weights = scored.astype(np.float32)
        return {"tokens": tokens, "places": places, "targets": targets, "weights": weights}


@functools.lru_cache(maxsize=2)
def _shift(seed: int, epoch: int, length: int) -> int:
    return int(np.random.RandomState([seed, epoch, 0]).randint(length))


def _build(
    corpus: Corpus, tokenizer: Tokenizer, opening: list[int], folder: Path, write: Write
) -> dict:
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
