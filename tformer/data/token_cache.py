"""A corpus tokenized and packed once, then read from memory-mapped files."""

import functools
import itertools
import json
import logging
import shutil
from pathlib import Path

import filelock
import numpy as np

from tformer.data.corpus import Corpus, fingerprint
from tformer.data.files import cache_folder
from tformer.data.packing import Batch, lay_out, pack
from tformer.data.tokenizer import Tokenizer
from tformer.errors import InputError

_LAYOUT_VERSION = 1  # Part of the cache's key: raise it when `_build` or `pack` changes.
_FILES = ("summary.json", "tokens.bin", "starts.npy", "members.npy", "row_starts.npy")
_PAIRS_AT_ONCE = 10_000
_log = logging.getLogger(__name__)


class PackedCorpus:
    """Rows of sentence pairs, each side closed by the end token, in an order that a seed sets."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, max_length: int) -> None:
        key = fingerprint(_LAYOUT_VERSION, corpus.fingerprint, tokenizer.to_json(), max_length)
        folder = cache_folder("tokens") / key
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not all((folder / name).exists() for name in _FILES):
                draft = folder.with_suffix(".draft")
                for remains in (folder, draft):
                    shutil.rmtree(remains, ignore_errors=True)
                draft.mkdir()
                _build(draft, corpus, tokenizer, max_length)
                draft.rename(folder)
        self.summary = json.loads((folder / "summary.json").read_text())
        self.room: tuple[int, int] = tuple(self.summary["room"])
        self._tokens = np.asarray(np.memmap(folder / "tokens.bin", _dtype(tokenizer), "r"))
        self._starts, self._members, self._row_starts = (
            np.asarray(np.load(folder / name, mmap_mode="r")) for name in _FILES[2:]
        )

    def __len__(self) -> int:
        return len(self._row_starts) - 1

    def describe(self) -> str:
        """One line for the log."""
        return (
            "{pairs:,} pairs in rows of {room[0]} + {room[1]} tokens, with {padding[0]:.1%} + "
            "{padding[1]:.1%} padding; dropped {empty:,} with an empty side, {too_long:,} too long"
        ).format(**self.summary)

    def batch(self, seed: int, step: int, rows: int) -> Batch:
        """The rows of step 1, 2, …: each epoch visits every row once, in an order of its own."""
        places = (divmod(place, len(self)) for place in range((step - 1) * rows, step * rows))
        chosen = (_epoch_order(len(self), seed, epoch)[place] for epoch, place in places)
        return lay_out(map(self._row, chosen), rows, self.room)

    def _row(self, row: int) -> list:
        pairs = self._members[self._row_starts[row] : self._row_starts[row + 1]]
        bounds = (self._starts[2 * pair : 2 * pair + 3].tolist() for pair in pairs.tolist())
        return [(self._tokens[a:b], self._tokens[b:c]) for a, b, c in bounds]


@functools.lru_cache(maxsize=2)
def _epoch_order(rows: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy keeps RandomState's sequence the same in every version, unlike default_rng's.
    return np.random.RandomState([seed, epoch]).permutation(rows)


def _dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.vocab_size)


def _build(folder: Path, corpus: Corpus, tokenizer: Tokenizer, max_length: int) -> None:
    _log.info("Tokenizing and packing %s", corpus.name)
    lengths, empty, too_long = _write_tokens(folder / "tokens.bin", corpus, tokenizer, max_length)
    if not len(lengths):
        raise InputError(
            f"no pair of {corpus.name} is left: {empty} have an empty side, and {too_long} are "
            f"longer than --data.max_length={max_length}"
        )
    # Source rows are as much longer or shorter as the sources are, so both sides fill together.
    totals = lengths.sum(0)
    room = (max(int(lengths[:, 0].max()), round(max_length * totals[0] / totals[1])), max_length)
    rows = pack(lengths, room)
    np.save(folder / "starts.npy", np.concatenate([[0], lengths.cumsum()]))
    np.save(folder / "members.npy", np.fromiter(itertools.chain.from_iterable(rows), np.int64))
    np.save(folder / "row_starts.npy", np.cumsum([0, *map(len, rows)]))
    padding = 1 - totals / (len(rows) * np.array(room))
    summary = {"pairs": len(lengths), "empty": empty, "too_long": too_long, "room": room}
    (folder / "summary.json").write_text(json.dumps(summary | {"padding": padding.tolist()}))


def _write_tokens(
    path: Path, corpus: Corpus, tokenizer: Tokenizer, max_length: int
) -> tuple[np.ndarray, int, int]:
    """Writes source, target, source, …. Returns the pairs' lengths, and the counts dropped."""
    lengths, empty, too_long = [np.zeros(0, np.int64)], 0, 0
    stream = iter(corpus.pairs())
    with path.open("wb") as file:
        while chunk := list(itertools.islice(stream, _PAIRS_AT_ONCE)):
            texts = [text for pair in chunk if all(map(str.strip, pair)) for text in pair]
            ids = [[*each, tokenizer.end_id] for each in tokenizer.encode_batch(texts)]
            pairs = zip(ids[::2], ids[1::2], strict=True)
            kept = [side for pair in pairs if max(map(len, pair)) <= max_length for side in pair]
            empty += len(chunk) - len(texts) // 2
            too_long += (len(ids) - len(kept)) // 2
            lengths.append(np.fromiter(map(len, kept), np.int64))
            file.write(np.fromiter(itertools.chain.from_iterable(kept), _dtype(tokenizer)).data)
    return np.concatenate(lengths).reshape(-1, 2), empty, too_long
