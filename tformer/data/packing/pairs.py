"""Training batches of pairs, each whole in its row: translations, or prompts with completions."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from tformer.config.experiment import Experiment
from tformer.data.batches import Encoded, continuation, translation
from tformer.data.corpus import Corpus
from tformer.data.lengths import Lengths
from tformer.data.packing.examples import PackedExamples, Stored
from tformer.data.readers.columns import Example
from tformer.data.tokenizer import Tokenizer


class PackedPairs(PackedExamples):
    """Packed pairs of texts. The cache keeps only the two texts' ids, from which the rest follows.

    With `source_rows`, sources have rows of their own, for an encoder; otherwise they are prompts.
    """

    _PARTS = 2
    _ARRAYS = ("starts", "members", "row_starts")

    def __init__(
        self,
        corpus: Corpus,
        tokenizer: Tokenizer,
        max_length: int,
        source_rows: bool,
        prefix: str = "",
    ) -> None:
        def encode(pairs: list[Example]) -> Iterable[tuple[list[int], list[int]]]:
            of_targets = tokenizer.of_targets if source_rows else tokenizer.mid_text
            sources = tokenizer.encode_starts([prefix + source for source, _ in pairs], max_length)
            targets = of_targets.encode_starts([target for _, target in pairs], max_length)
            return zip(sources, targets, strict=True)

        self._source_rows = source_rows
        self._as_example = functools.partial(
            translation if source_rows else continuation, tokenizer=tokenizer
        )
        self._blank = self._as_example([], [])  # It has only the special tokens.
        super().__init__(corpus, tokenizer, max_length, encode, ("pairs", source_rows, prefix))

    def lengths(self, sources: Sequence[str]) -> Lengths:
        """The limits on lengths that suit these translations. `sources` is a sample of texts."""
        own, targets = np.diff(self._arrays["starts"]).reshape(-1, 2).T
        blank = self._blank
        return Lengths.of_pairs(own + len(blank.source), targets + len(blank.tokens), sources)

    def _stored(self, pair: tuple[list[int], list[int]]) -> Stored:
        source, target = pair
        positions = (
            len(self._blank.tokens) + len(target) + (0 if self._source_rows else len(source))
        )
        return self._as_example(source, target), pair, positions

    def _example(self, index: int) -> Encoded:
        return self._as_example(*self._parts(index))


def pack_pairs(
    experiment: Experiment, corpus: Corpus, tokenizer: Tokenizer, *, source_rows: bool
) -> PackedPairs:
    """The corpus's pairs, in rows of the experiment's length and with its prefix."""
    length = experiment.data.max_length
    return PackedPairs(corpus, tokenizer, length, source_rows, experiment.data.prefix)
