"""Subword regularisation: training reads some of a batch's tokens as two shorter ones.

It does what BPE-dropout does, which `tokenizers` cannot seed. It works on the packed ids, so the
token cache serves as it is, and a batch is still a function of the seed and the step.
"""

import numpy as np

from tformer.config.sections import TrainConfig
from tformer.data.batches import Batch
from tformer.data.tokenizer import Tokenizer
from tformer.errors import ConfigError


class Splitter:
    """Splits the share `train.split_rate` of each row's tokens, and so lengthens the rows."""

    def __init__(self, tokenizer: Tokenizer, train: TrainConfig) -> None:
        found = sorted(_splits(tokenizer))
        if not found:
            raise ConfigError("train.split_rate needs subwords, and no token here can be split")
        table = np.array(found)
        self._train, self._halves = train, table[:, 1:]
        self._counts = np.bincount(table[:, 0], minlength=tokenizer.vocab_size)
        self._starts = self._counts.cumsum() - self._counts

    def __call__(self, batch: Batch, step: int, count: int, part: slice) -> Batch:
        """`batch` is the slice `part` of the step's `count` rows, and is split as in the whole."""
        generator, batch = np.random.default_rng([self._train.seed, step]), dict(batch)
        for side, segments in (("tokens", "segment_ids"), ("source", "source_segment_ids")):
            if side in batch:
                draws = generator.random((2, count, batch[side].shape[1]))[:, part]
                batch |= self._split(batch, side, segments, draws)
        return batch

    def _split(self, batch: Batch, side: str, segments: str, draws: np.ndarray) -> Batch:
        """One side's longer arrays. `draws` choose the tokens, and how each is split."""
        ids, is_predicted = batch[side], side == "tokens"
        quotas = np.round(self._train.split_rate * (batch[segments] > 0).sum(1, keepdims=True))
        can_split = (self._counts[ids] > 0) & (batch[segments] > 0)
        if is_predicted:  # Nothing before a text's first token could predict its halves.
            can_split &= np.diff(batch[segments], prepend=0) == 0
        ranks = np.where(can_split, draws[0], np.inf).argsort().argsort()
        is_split = can_split & (ranks < quotas)
        places = np.arange(ids.shape[1]) + is_split.cumsum(1)  # Of a split token, its second half.

        names = [side, segments, *["targets", "weights"] * is_predicted]
        shape = len(ids), self._train.lengthened(ids.shape[1])
        longer = {x: np.zeros(shape, batch[x].dtype) for x in names}
        for name, array in longer.items():
            np.put_along_axis(array, places, batch[name], 1)
        rows, at, whole = is_split.nonzero()[0], places[is_split], ids[is_split]
        which = (draws[1][is_split] * self._counts[whole]).astype(int)
        first, second = self._halves[self._starts[whole] + which].T
        longer[side][rows, at - 1], longer[side][rows, at] = first, second
        longer[segments][rows, at - 1] = longer[segments][rows, at]
        if is_predicted:
            longer["targets"][rows, at - 2], longer["targets"][rows, at - 1] = first, second
            longer["weights"][rows, at - 1] = longer["weights"][rows, at - 2]
        return longer


def _splits(tokenizer: Tokenizer) -> list[tuple[int, int, int]]:
    """Each token, with each pair of tokens that spells the same text."""
    ids = {text: x for text, x in tokenizer.vocabulary().items() if x not in tokenizer.added_ids}
    return [
        (token, *halves)
        for text, token in ids.items()
        for at in range(1, len(text))
        if text[:at] in ids and text[at:] in ids
        for halves in [(ids[text[:at]], ids[text[at:]])]
        if tokenizer.decode(halves) == tokenizer.decode([token])
    ]
